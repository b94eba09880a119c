"""A slide's result for a notebook: its maps as arrays, and its tiles as AnnData."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pgcidl._errors import PgcidlError
from pgcidl.features.arrays import spacing
from pgcidl.fine.map import NOT_ANALYSED, Labels
from pgcidl.fine.raster import CellRaster, Plane
from pgcidl.results.slide import SlideResult

_NOT_ANALYSED_NAME = "not analysed"
_MOST_STEPS = 8  # along a tile, however much the tiles overlap


@dataclass(frozen=True, eq=False)
class MapArrays:
    """A slide's map as arrays of rows and columns. A cell is a tile, or a part of one.

    Attributes
    ----------
    factors
        Each cell's index in `factor_names`, where 0 is not analysed. None if the model has none.
    factor_names
        Such as ("not analysed", "tumour", "microenvironment", "background").
    scores
        The heatmap, with NaN where there is no tile.
    contributions
        For each class, or for the number or risk, what each cell adds to its logit. None if the
        model has none.
    cell_px
        A cell's side in level-0 pixels. None for positions in µm on a slide of unknown scale.
    cell_um
        A cell's side in µm. None if the slide's scale is unknown.
    origin
        The first cell's top-left corner (x, y), in the unit of the tiles' positions. It is (0, 0)
        unless another tool's tiles lie on a grid of their own.
    """

    factors: Labels | None = field(repr=False)
    factor_names: tuple[str, ...]
    scores: Plane = field(repr=False)
    contributions: dict[str, Plane] | None = field(repr=False)
    cell_px: float | None
    cell_um: float | None
    origin: tuple[float, float]


def tile_arrays(slide: SlideResult) -> MapArrays:
    """The map of tiles, each in the cell that has its centre.

    Other tools' tiles may overlap or lie on no one grid. Where several share a cell, it has the
    sum of their contributions, their mean score, and the first of their factors.
    """
    geometry = slide.map_geometry
    side = geometry.side_px
    step = float(np.clip(spacing(slide.coords.astype(float)) or side, side / _MOST_STEPS, side))
    centres = slide.coords + side / 2
    first = centres.min(0) - step / 2
    origin = np.minimum(first, first % step)
    columns, rows = ((centres - origin) // step).astype(int).T
    width, height = np.ceil(([geometry.width_px, geometry.height_px] - origin) / step).astype(int)
    shape = max(height, rows.max() + 1), max(width, columns.max() + 1)

    def summed(values: Any) -> Plane:
        plane = np.zeros(shape, np.float32)
        np.add.at(plane, (rows, columns), np.asarray(values, np.float32))
        return plane

    counts = summed(1)
    scores = summed(slide.scores)
    scores /= np.where(counts > 0, counts, np.nan)
    factors = None
    if slide.tile_factors is not None:
        factors = np.where(counts > 0, 255, NOT_ANALYSED).astype(np.uint8)
        np.minimum.at(factors, (rows, columns), (slide.tile_factors + 1).astype(np.uint8))
    planes = None
    if slide.bias:
        planes = [summed(slide.table[f"contribution_{name}"]) for name in slide.answer.logits]
    return _with_scale(slide, factors, scores, planes, step, origin)


def fine_arrays(slide: SlideResult) -> MapArrays:
    """The fine map, which must have its contributions."""
    geometry = slide.map_geometry
    fine = slide.fine
    if not (fine and slide.fine_px):
        raise PgcidlError(
            f"{slide.slide_id} has only a map of tiles. For a fine map, train or predict with "
            "fine=True, on slides or on feature files that were extracted with it."
        )
    assert fine.contributions is not None
    raster = CellRaster(geometry, slide.coords, round(geometry.side_px / slide.fine_px))
    scores = np.where(raster.analysed, fine.scores, np.float32("nan"))
    planes = list(fine.contributions.copy())
    return _with_scale(slide, fine.factors.copy(), scores, planes, slide.fine_px, np.zeros(2))


def _with_scale(
    slide: SlideResult,
    factors: Labels | None,
    scores: Plane,
    contributions: list[Plane] | None,
    cell: float,
    origin: NDArray[np.float64],
) -> MapArrays:
    outputs = slide.answer.logits
    return MapArrays(
        factors=factors,
        factor_names=(_NOT_ANALYSED_NAME, *slide.factors) if slide.factors else (),
        scores=scores,
        contributions=dict(zip(outputs, contributions, strict=True)) if contributions else None,
        cell_px=None if slide.in_microns else cell,
        cell_um=cell * slide.mpp if slide.mpp else None,
        origin=(float(origin[0]), float(origin[1])),
    )


def as_anndata(slides: Sequence[SlideResult], features: Sequence[NDArray[Any]]) -> Any:
    """The tiles of some slides, one below the other. `features` has each slide's."""
    try:
        from anndata import AnnData
    except ImportError:
        raise PgcidlError(
            "AnnData is not installed. Install it with: pip install 'pgcidl[anndata]'"
        ) from None
    tables = [slide.table.assign(slide_id=slide.slide_id) for slide in slides]
    table = pd.concat(tables, ignore_index=True)
    # AnnData can write neither None nor, in all its releases, the text type of pandas 3.
    unfilled = table.columns[table.dtypes == "object"].difference(["factor", "slide_id"])
    table = table.astype(dict.fromkeys(unfilled, float))
    table["factor"] = _categories(table["factor"], list(slides[0].factors or ()))
    table["slide_id"] = _categories(table["slide_id"], [slide.slide_id for slide in slides])
    names = [f"{slide.slide_id}:{row}" for slide in slides for row in range(slide.tiles)]
    table.index = pd.Index(names, dtype=object)
    values = np.concatenate(features, dtype=np.float32)
    columns = pd.Index(list(map(str, range(values.shape[1]))), dtype=object)
    tiles = AnnData(values, obs=table, var=pd.DataFrame(index=columns))
    if any(slide.geometry for slide in slides):
        tiles.obsm["spatial"] = table[["x", "y"]].to_numpy() + table[["size"]].to_numpy() / 2
    return tiles


def _categories(values: "pd.Series[Any]", names: list[str]) -> pd.Categorical:
    return pd.Categorical(values.astype(object), pd.Index(names, dtype=object))
