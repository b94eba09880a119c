"""One slide's result: the record that is stored as `slide.json` and `tiles.csv`."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import ConfigDict, SkipValidation

from pgcidl._errors import PgcidlError
from pgcidl._notices import Notice, gravest_first
from pgcidl._units import Geometry, SlidePx
from pgcidl.fine.map import FineMap
from pgcidl.fine.measurements import Measurements
from pgcidl.models.maps import RemovalCurves
from pgcidl.outlines.regions import Region
from pgcidl.results.answers import Answer
from pgcidl.slides.colour import StainMap
from pgcidl.slides.tileset import LeftOut

HIGHEST = "highest"
LOWEST = "lowest"
UNLIKE = Notice(
    "unlike_training",
    "The tissue is unlike the training data, as with another stain or organ.",
    "Such predictions are unreliable.",
    "grave",
)
_NO_TABLE = pd.DataFrame()  # shared, because making one takes as long as reading a record


@dataclass(frozen=True)
class Factor:
    """One group of tiles, with the answer for the slide `without` it, if any tile is left.

    `agreement` is the mean share of the predicting folds that put one of its tiles in it.
    """

    tiles: int
    area_mm2: float | None
    effect: float
    weight: float
    without: Answer | None
    agreement: float | None = None


@dataclass(frozen=True)
class Example:
    """A tile to show. `role` is `HIGHEST`, `LOWEST` or a factor, and `tile` its row, from 0."""

    role: str
    tile: int


@dataclass(frozen=True)
class TypeSums:
    """For each tissue type, the count of a slide's `tiles`, and by output their contributions."""

    tiles: list[int]
    contributions: dict[str, list[float]] | None


@dataclass(frozen=True, kw_only=True)
class SlideResult:
    """All that a model says of one slide. docs/outputs.md explains the fields.

    `bag` has the slides that were predicted together, and `models` counts the folds that did so.
    `by_fold` has each one's own answer, where folds are scored apart.
    `caveats` are the notices on this answer that its other fields do not imply. `table` has the
    columns of `tiles.csv`. It, the `tile_vectors` of the tissue types and the `fine` map are
    empty in a record that was read without them.
    """

    __pydantic_config__ = ConfigDict(arbitrary_types_allowed=True)

    slide_id: str
    source: str
    width: SlidePx | None
    height: SlidePx | None
    mpp: float | None
    tile_size: SlidePx | None
    in_microns: bool
    has_partial_tiles: bool
    bounds_origin: tuple[int, int]
    tile_um: float | None
    tile_px: int | None
    tiles: int
    damaged_tiles: int
    stain: StainMap | None
    unlikeness: float | None
    bag: tuple[str, ...]
    models: int
    answer: Answer
    bias: dict[str, float] | None
    score_class: str
    score_name: str
    scores_are_signed: bool
    scores_are_evidence: bool  # a high one argues for its class, as attention does not
    score_limit: float | None
    score_threshold: float | None
    faithfulness: float | None
    removal_curves: RemovalCurves | None
    factors: dict[str, Factor] | None
    examples: tuple[Example, ...]
    vector: list[float]
    caveats: tuple[Notice, ...] = ()
    by_fold: dict[int, Answer] | None = None
    measurements: Measurements | None = None
    left_out: dict[str, LeftOut] = field(default_factory=dict)
    region: Region | None = None
    fine_px: float | None = None
    fine_score_name: str | None = None
    tissue_types: TypeSums | None = None
    tile_vectors: SkipValidation[NDArray[np.float32] | None] = field(default=None, compare=False)
    fine: SkipValidation[FineMap | None] = field(default=None, compare=False)
    table: pd.DataFrame = field(default_factory=lambda: _NO_TABLE, compare=False)

    def without_map(self) -> "SlideResult":
        """The answer alone, for a model that says nothing of any tile."""
        return replace(
            self, tile_size=None, bias=None, factors=None, examples=(), measurements=None
        )

    @property
    def is_unlike(self) -> bool | None:
        """Whether its features lie outside those of the training slides. None if unknown."""
        return None if self.unlikeness is None else self.unlikeness > 1

    @property
    def notices(self) -> list[Notice]:
        """All that a reader should know of this answer, the gravest first."""
        return gravest_first([UNLIKE, *self.caveats] if self.is_unlike else self.caveats)

    @property
    def geometry(self) -> Geometry | None:
        if not (self.width and self.height and self.tile_size):
            return None
        return Geometry(
            self.width,
            self.height,
            self.mpp,
            self.tile_size,
            self.in_microns,
            self.has_partial_tiles,
        )

    @property
    def map_geometry(self) -> Geometry:
        """The geometry of a slide that must have one."""
        if self.geometry is None:
            raise PgcidlError(f"{self.slide_id} has no positions, so it has no map.")
        return self.geometry

    def cropped(self) -> "SlideResult":
        """The result for a picture. A region's is as if its window were the whole slide."""
        if not self.region:
            return self
        left, top, right, bottom = self.region.window(self.map_geometry)
        fine = self.fine
        if fine and self.fine_px:
            near = np.rint(np.divide((top, left), self.fine_px)).astype(int)
            far = near + np.ceil(np.divide((bottom - top, right - left), self.fine_px)).astype(int)
            cells = tuple(map(slice, near, far))
            fine = FineMap(fine.factors[cells], fine.scores[cells])
        return replace(
            self,
            width=SlidePx(right - left),
            height=SlidePx(bottom - top),
            table=self.table.assign(x=self.table["x"] - left, y=self.table["y"] - top),
            fine=fine,
            left_out={},
        )

    @cached_property
    def coords(self) -> NDArray[np.int64]:
        return np.stack([self.table[axis].to_numpy(np.int64) for axis in "xy"], 1)

    @property
    def scores(self) -> NDArray[np.float64]:
        return self.table["score"].to_numpy(np.float64)

    @cached_property
    def tile_factors(self) -> NDArray[np.int64] | None:
        """Each tile's index among the `factors`, if the model groups its tiles."""
        if not self.factors:
            return None
        index = list(self.factors).index
        return np.fromiter(map(index, self.table["factor"].tolist()), np.int64)

    @property
    def measure_names(self) -> list[str]:
        """The columns of scores and contributions that this model fills."""
        kinds = ("score", "contribution") if self.bias else ("score",)
        return ["score", *(f"{kind}_{output}" for kind in kinds for output in self.answer.logits)]

    @property
    def measures(self) -> dict[str, list[float]]:
        return {name: self.table[name].astype(float).tolist() for name in self.measure_names}
