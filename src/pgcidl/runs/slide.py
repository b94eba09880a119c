"""One slide's result: the record that is stored as `slide.json` and `tiles.csv`."""

import json
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import ConfigDict, SkipValidation

from pgcidl import formats
from pgcidl._atomic import write_text
from pgcidl._csv import as_written
from pgcidl._errors import PgcidlError
from pgcidl._units import Geometry, SlidePx
from pgcidl.evaluation.predictions import Answer
from pgcidl.fine.map import FineMap
from pgcidl.fine.measurements import Measurements
from pgcidl.models.maps import RemovalCurves
from pgcidl.runs.layout import SLIDE_FILE, TILES_FILE
from pgcidl.runs.tile_file import read_tiles, write_tiles
from pgcidl.slides.left_out import LeftOut
from pgcidl.slides.stain import StainMap
from pgcidl.targets.base import Target

HIGHEST, LOWEST = "highest", "lowest"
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


@dataclass(frozen=True, kw_only=True)
class SlideResult:
    """All that a model says of one slide. docs/outputs.md explains the fields.

    `bag` has the slides that were predicted together, and `models` counts the folds that did so.
    `by_fold` has each one's own answer, where folds are scored apart.
    `table` has the columns of `tiles.csv`. It and the `fine` map are empty after `read`, until
    `with_table` is called.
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
    score_limit: float | None
    score_threshold: float | None
    faithfulness: float | None
    removal_curves: RemovalCurves | None
    factors: dict[str, Factor] | None
    examples: tuple[Example, ...]
    vector: list[float]
    by_fold: dict[int, Answer] | None = None
    measurements: Measurements | None = None
    left_out: dict[str, LeftOut] = field(default_factory=dict)
    fine_px: float | None = None
    fine_score_name: str | None = None
    fine: SkipValidation[FineMap | None] = field(default=None, compare=False)
    table: pd.DataFrame = field(default_factory=lambda: _NO_TABLE, compare=False)

    @property
    def is_unlike(self) -> bool | None:
        """Whether its features lie outside those of the training slides. None if unknown."""
        return None if self.unlikeness is None else self.unlikeness > 1

    @property
    def scores_are_evidence(self) -> bool:
        """Whether a high score argues for its class. Attention does not, even if it has a sign."""
        return self.scores_are_signed and not self.score_name.startswith("Attention")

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
            raise self._no_map()
        return self.geometry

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
    def measures(self) -> dict[str, list[float]]:
        """The columns of scores and contributions that this model fills."""
        return {name: self.table[name].astype(float).tolist() for name in self._measure_names}

    @property
    def _measure_names(self) -> list[str]:
        kinds = ("score", "contribution") if self.bias else ("score",)
        return ["score", *(f"{kind}_{output}" for kind in kinds for output in self.answer.logits)]

    def write(self, folder: Path) -> None:
        """Write `slide.json`, in which the answer's entries stand beside the others."""
        content = _entries(self)
        del content["table"], content["fine"]
        if not self.by_fold:
            del content["by_fold"]
        content = {"format": formats.SLIDE.version} | _entries(content.pop("answer")) | content
        # An entry a line. Python's `indent` is ten times as slow, and gives each number a line.
        encode = json.JSONEncoder(allow_nan=False, default=_entries).encode
        lines = ",\n".join(f'  "{name}": {encode(value)}' for name, value in content.items())
        write_text(folder / SLIDE_FILE, f"{{\n{lines}\n}}\n")

    def write_table(self, folder: Path) -> None:
        write_tiles(folder / TILES_FILE, self.table)

    @classmethod
    def read(cls, folder: Path, target: Target) -> "SlideResult":
        def arrange(content: dict[str, Any]) -> dict[str, Any]:
            for factor in dict(content["factors"] or {}).values():
                if factor["without"]:
                    factor["without"] = formats.as_record(factor["without"], target.answer_type)
            by_fold = dict(content.get("by_fold") or {}).items()
            own = {fold: formats.as_record(answer, target.answer_type) for fold, answer in by_fold}
            content |= {"by_fold": own or None}
            return content | {"answer": formats.as_record(content, target.answer_type)}

        return formats.SLIDE.read(folder / SLIDE_FILE, cls, arrange)

    def with_table(self, folder: Path) -> "SlideResult":
        """The result with its tiles, read from the slide's folder."""
        if not (path := folder / TILES_FILE).is_file() or self.geometry is None:
            raise self._no_map()
        fine = FineMap.read(folder) if self.fine_px else None
        with as_written(path):
            result = replace(self, table=read_tiles(path, self.tiles), fine=fine)
            _ = result.coords, result.tile_factors  # these raise if a column is missing or wrong
            if not np.isfinite([result.table[name] for name in self._measure_names]).all():
                raise ValueError("cells are missing")
        return result

    def _no_map(self) -> PgcidlError:
        return PgcidlError(f"{self.slide_id} has no map. Predict again with --maps all.")


def _entries(record: Any) -> dict[str, Any]:
    """A dataclass's values by name. Unlike `asdict`, it copies nothing."""
    return {own.name: getattr(record, own.name) for own in fields(record)}
