"""How `pgcidl-v1` and `pgcidl-v2` decide whether to smooth their evidence."""

import itertools
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor

from pgcidl.models.bag import Bag, project
from pgcidl.models.contract import LabelledBags, SlideModel, Task
from pgcidl.models.pgcidl.smoothing import gain_from_layout, lesions_lie_together


class SmoothingModel(SlideModel):
    """A model with rows of linear evidence, and the option `smoothing`: on, off or auto."""

    smooths: Tensor

    def __init__(self, task: Task, options: Any) -> None:
        super().__init__(task, options)
        self.register_buffer("smooths", torch.tensor(options.smoothing != "off"))
        self._choosing = options.smoothing == "auto"

    @abstractmethod
    def _mark_rows(self) -> Tensor:
        """The rows (K, D) that give a tile's evidence for each thing that the map shows."""

    @abstractmethod
    def _start(self) -> None:
        """Forget the rows."""

    @abstractmethod
    def _marks_of(self, label: int) -> Tensor:
        """Which of those things a slide with this label has: (K,)."""

    @property
    def uses_cells(self) -> bool:
        return bool(self.smooths)

    def _stop_smoothing_if_unplaced(self, bag: Bag) -> None:
        """All training slides must be scored alike, so one without positions decides."""
        if bag.cells is None and bag.tiles > 1:
            self.smooths.fill_(False)
            self._choosing = False

    @torch.no_grad()
    def begin_next_stage(self, training: LabelledBags, validation: LabelledBags) -> bool:
        """Train again without smoothing, unless the lesions found with it are contiguous.

        The validation loss cannot decide this, because smoothing also changes the logits' size.
        """
        choosing, self._choosing = self._choosing, False
        gains = self._gains(itertools.chain(training, validation))
        if not choosing or lesions_lie_together(gains):
            return False
        self._start()
        self.smooths.fill_(False)
        return True

    def inherit(self, validated: Self) -> None:
        self.smooths.copy_(validated.smooths)
        self._choosing = False

    def _gains(self, slides: LabelledBags) -> Iterable[tuple[float, bool]]:
        rows = self._mark_rows()
        for bag, label in slides:
            if bag.cells is not None:
                gains = gain_from_layout(project([bag], rows), bag.cells).tolist()
                yield from zip(gains, self._marks_of(label).tolist(), strict=True)
