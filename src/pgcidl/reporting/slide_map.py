"""A slide's map, read back from its files. So the picture and the scores are of what was stored."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgcidl._errors import PgcidlError
from pgcidl._records import as_record, read_record
from pgcidl._spreadsheet import read_csv
from pgcidl._units import Geometry, SlidePx
from pgcidl.models.contract import FACTORS
from pgcidl.models.faithfulness import RemovalCurves
from pgcidl.reporting.examples import Example
from pgcidl.reporting.layout import SLIDE_FILE, TILES_FILE
from pgcidl.reporting.slide_files import FORMAT
from pgcidl.slides.stain import StainMap


@dataclass(frozen=True)
class Decision:
    prediction: str
    probabilities: dict[str, float]


@dataclass(frozen=True)
class StoredFactor:
    tiles: int
    area_mm2: float | None
    effect: float
    weight: float
    without: Decision | None


@dataclass(frozen=True)
class StoredSlide:
    """The part of `slide.json` that is read again."""

    slide_id: str
    source: str
    width: SlidePx | None
    height: SlidePx | None
    mpp: float | None
    tile_size: SlidePx | None
    bounds_origin: tuple[int, int]
    tiles: int
    models: int
    prediction: str
    probabilities: dict[str, float]
    logits: dict[str, float]
    uncertain: bool | None
    score_class: str
    score_name: str
    scores_are_signed: bool
    factors: dict[str, StoredFactor] | None
    removal_curves: RemovalCurves
    vector: list[float]
    conformal_set: list[str] | None = None
    threshold_call: str | None = None
    in_microns: bool = False
    unlikeness: float | None = None
    bag: tuple[str, ...] = ()
    examples: tuple[Example, ...] = ()
    stain: StainMap | None = None

    @property
    def geometry(self) -> Geometry | None:
        if not (self.width and self.height and self.tile_size):
            return None
        return Geometry(self.width, self.height, self.mpp, self.tile_size, self.in_microns)


@dataclass(frozen=True)
class SlideMap:
    """Each tile's corner (N, 2) and, where the model has one, index into `FACTORS` (N,).

    `measures` has the filled columns of scores and contributions, by their names in `tiles.csv`.
    """

    slide: StoredSlide
    geometry: Geometry
    coords: NDArray[np.int64]
    measures: dict[str, NDArray[np.float64]]
    factors: NDArray[np.int64] | None

    @property
    def scores(self) -> NDArray[np.float64]:
        return self.measures["score"]


def read_slide(folder: Path) -> StoredSlide:
    return read_record(folder / SLIDE_FILE, StoredSlide, FORMAT)


def stored_slide(record: dict[str, Any]) -> StoredSlide:
    """As `read_slide` will give it, once the record is written."""
    return as_record(record, StoredSlide)


def read_slide_map(folder: Path, slide: StoredSlide | None = None) -> SlideMap:
    slide, path = slide or read_slide(folder), folder / TILES_FILE
    if not path.is_file() or slide.geometry is None:
        raise PgcidlError(f"{slide.slide_id} has no map. Predict again with --maps all.")
    try:
        rows = read_csv(path)
        by_class = (f"{kind}_{c}" for kind in ("score", "contribution") for c in slide.logits)
        names = ["score", *(name for name in by_class if rows[0].get(name))]
        return SlideMap(
            slide,
            slide.geometry,
            np.array([(int(row["x"]), int(row["y"])) for row in rows]),
            {name: np.array([float(row[name]) for row in rows]) for name in names},
            np.array([FACTORS.index(row["factor"]) for row in rows]) if slide.factors else None,
        )
    except (LookupError, ValueError) as error:
        raise PgcidlError(
            f"{path} is not as pgcidl wrote it ({error}). Restore it, or predict again."
        ) from error
