"""A stored model's answer for one bag, written to its slides' folders."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pgcidl._console import Advance
from pgcidl._errors import SlideError
from pgcidl.evaluation.calibration import Calibration
from pgcidl.evaluation.profile import moments, sampled_rows
from pgcidl.features.bags import BagArrays, BagFile
from pgcidl.models.ensemble import explain, logits_of_part
from pgcidl.models.faithfulness import removal_curves
from pgcidl.reporting.slide_result import SlideResult, score_class
from pgcidl.training.feeds import on_device
from pgcidl.training.model_folder import ModelFolder
from pgcidl.workflows._arguments import Maps
from pgcidl.workflows._cases import Case, usable
from pgcidl.workflows._runtime import Runtime
from pgcidl.workflows._slide_output import write_slide

Files = dict[int, BagFile]  # one slide's features, by member


class Judge:
    """A job for `Runtime.each`."""

    def __init__(self, model: ModelFolder, out: Path, maps: Maps) -> None:
        self._model, self._out, self._maps = model, out, maps
        self._calibrations: dict[tuple[int, ...], Calibration] = {}
        self.classifiers = [model.classifier(member) for member in range(model.card.members)]
        self._profiles = [model.profile(member) for member in range(model.card.members)]

    def calibration(self, members: tuple[int, ...]) -> Calibration:
        if members not in self._calibrations:
            self._calibrations[members] = self._model.calibration(members)
        return self._calibrations[members]

    def __call__(
        self, runtime: Runtime, item: tuple[list[Case], Mapping[str, Files]], advance: Advance
    ) -> list[SlideError | None]:
        """Each slide's failure, if any."""
        bag, files = item
        stored: dict[BagFile, BagArrays] = {}
        for case in bag:
            with case.keeping_failure():
                stored |= {file: file.read() for file in set(files[case.slide_id].values())}
        if usable(bag):
            self._predict_bag(usable(bag), files, stored, runtime)
        advance(1)
        return [case.error for case in bag]

    def _predict_bag(
        self,
        bag: list[Case],
        files: Mapping[str, Files],
        stored: Mapping[BagFile, BagArrays],
        runtime: Runtime,
    ) -> None:
        card, members = self._model.card, tuple(files[bag[0].slide_id])
        wanted = [tuple(files[case.slide_id][member] for case in bag) for member in members]
        joined = {w: on_device([stored[f] for f in w], runtime.device) for w in set(wanted)}
        classifiers, bags = (
            [self.classifiers[m].to(runtime.device) for m in members],
            [joined[w] for w in wanted],
        )
        calibration = self.calibration(members)
        whole = explain(classifiers, bags).shifted(calibration.shift)
        shown = score_class(whole.logits, card.classes, card.normal_class)

        def probability(kept: NDArray[np.bool_]) -> float:
            logits = logits_of_part(classifiers, bags, kept) + calibration.shift
            return float(calibration.probabilities(logits)[shown])

        curves, start = removal_curves(whole.scores[:, shown], probability), 0
        for case, file in zip(bag, wanted[0], strict=True):
            header = file.header
            if not case.is_feature_file:  # a cached file may have been made from a copy elsewhere
                header = dataclasses.replace(header, source=str(case.path.absolute()))
            result = SlideResult(
                slide_id=case.slide_id,
                header=header,
                coords=stored[file].coords,
                explanation=whole.of_tiles(slice(start, start := start + header.tiles)),
                classes=card.classes,
                normal_class=card.normal_class,
                models=len(members),
                calibration=calibration,
                bag=[case.slide_id for case in bag],
                unlikeness=self._unlikeness(files[case.slide_id], stored),
            )
            with case.keeping_failure():
                write_slide(self._out, case, file, result, curves, self._maps, runtime)

    def _unlikeness(self, files: Files, stored: Mapping[BagFile, BagArrays]) -> float | None:
        distances = [
            profile.unlikeness(moments(stored[file].features[sampled_rows(file.header.tiles)]))
            for member, file in files.items()
            if (profile := self._profiles[member])
        ]
        return float(np.mean(distances)) if distances else None
