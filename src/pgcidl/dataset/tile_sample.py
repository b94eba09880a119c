"""A sample of a cohort's tiles, of a size that does not grow with the cohort."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pgcidl.compute.memory import Memory
from pgcidl.dataset.cohort import SlideInput
from pgcidl.features.tissue_types import TissueTypes
from pgcidl.models.training_set import sampled_rows

_MOST_SLIDES = 1000
_MOST_TILES = 16_000
_MOST_VALUES = 8_000_000


@dataclass(frozen=True)
class TileSample:
    """Tiles' `features` (N, D). Each is of one of the `slides`, and has its row in that slide."""

    slides: Sequence[SlideInput]
    slide_of: NDArray[np.int64]
    rows: NDArray[np.int64]
    features: NDArray[np.float32]

    @classmethod
    def of(cls, slides: Sequence[SlideInput], memory: Memory) -> "TileSample":
        """As many tiles of each encoded slide, from all over it."""
        slides = sorted(slides, key=lambda slide: slide.slide_id)
        slides = [slides[index] for index in sampled_rows(len(slides), _MOST_SLIDES)]
        features = []
        rows = []
        for slide in slides:
            assert slide.features
            sampled = slide.features.sample(memory)
            total = min(_MOST_TILES, _MOST_VALUES // sampled.shape[1])
            taken = sampled_rows(len(sampled), max(2, total // len(slides)))
            features.append(sampled[taken])
            rows.append(sampled_rows(slide.features.header.tiles)[taken])
        slide_of = np.repeat(np.arange(len(slides)), [len(part) for part in rows])
        return cls(slides, slide_of, np.concatenate(rows), np.concatenate(features, dtype="f4"))

    def numbered(self, column: str) -> NDArray[np.int64]:
        """The number of each tile's patient or site."""
        names = [getattr(slide.row, column) for slide in self.slides]
        return np.unique(names, return_inverse=True)[1][self.slide_of]

    def tissue_types(self) -> TissueTypes | None:
        """The types of its tiles. A file with one vector for a whole slide has none."""
        if len(self.rows) == len(self.slides):
            return None
        return TissueTypes.fit(self.features, self.numbered("patient"))
