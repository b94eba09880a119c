"""What survival and regression share: the model gives one number, and tiles raise or lower it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pgcidl._errors import PgcidlError
from pgcidl.evaluation.calibration import LabelledLogits
from pgcidl.evaluation.metrics import Values
from pgcidl.settings import TargetSettings
from pgcidl.targets.base import Target, Validation

_FOR_CLASSES = ("classes", "normal_class", "ordinal", "class_weighting")


@dataclass(frozen=True)
class Numeric(Target):
    """A target with one output. `noun` names the kind in a message."""

    noun: ClassVar[str]
    is_number = True
    factors = ("raises", "lowers", "neutral")

    @classmethod
    def check_settings(cls, settings: TargetSettings) -> None:
        super().check_settings(settings)
        if given := [name for name in _FOR_CLASSES if getattr(settings, name)]:
            flag = given[0].replace("_", "-")
            raise PgcidlError(f"--{flag} is for classes, not for {cls.noun}. Leave it out.")

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("value",)

    def validate(self, slides: Sequence[LabelledLogits], criterion: Sequence[str]) -> Validation:
        """A model that chooses its epoch by any metric of classes goes by the main metric here."""
        import torch

        logits, truth = np.array([s.logits for s in slides]), np.array([s.label for s in slides])
        once, metric = np.ones((1, len(truth))), self.metrics[self.main_metric]
        merit = float(np.nan_to_num(metric(once, truth, logits)[0], nan=-1)) if criterion else 0.0
        loss = self.task(1).loss(torch.from_numpy(logits), torch.from_numpy(truth))
        return Validation(float(loss), None, merit)

    def check_sensitivity(self, sensitivity: float | None) -> None:
        if sensitivity is not None:
            raise PgcidlError(f"--sensitivity is for two classes, not {self.noun}. Leave it out.")

    def calibrated(self, logits: Values, calibration: Any) -> Values:
        return logits
