"""Which inputs and models can give fine maps, and measuring a map that is not fine."""

import math

import numpy as np
from numpy.typing import NDArray

from pgcidl._errors import PgcidlError, SlideError
from pgcidl._units import Geometry
from pgcidl.dataset.cohort import Cohort, SlideInput
from pgcidl.encoders.cell_code import CodeShape
from pgcidl.encoders.cells import CellLayout, cells_a_side
from pgcidl.encoders.encoder import Encoder, load_pretrained
from pgcidl.features.extractor import Extractor
from pgcidl.features.space import FeatureSpace, StoredEncoder
from pgcidl.fine.map import OTHER
from pgcidl.fine.measurements import Measurements
from pgcidl.fine.raster import raster_of
from pgcidl.models import registry
from pgcidl.models.abilities import Linear
from pgcidl.runs.card import ModelCard
from pgcidl.runs.model import ModelFolder

MAX_CELLS = 60_000_000  # twice those of a whole glass slide
_MEASURED_PX = 4000
_MEASURED_PARTS = 8  # the most along a tile's side


def wants_fine_maps(model: ModelFolder, is_asked: bool = False) -> bool:
    """Whether a model draws fine maps of inputs that have cells. It does if it had fine tiles."""
    return issubclass(model.kind, Linear) and (is_asked or model.card.tiling.fine)


def check_fine(cohort: Cohort, model: str | None, is_number: bool) -> None:
    """Refuse tile folders, and a model that cannot give a fine map."""
    if any(slide.is_tile_folder for slide in cohort.slides):
        raise PgcidlError(
            "--fine needs to know where each tile lies, and tile folders do not say. Give the "
            "slides, or leave out --fine."
        )
    if model and not issubclass(registry.model_class(model, is_number), Linear):
        able = [name for name, kind in registry.MODELS.items() if issubclass(kind, Linear)]
        raise PgcidlError(
            f"--fine needs a model whose evidence is linear, and {model} is not one. Use "
            f"{', '.join(able)}, or leave out --fine."
        )


def check_cells(encoder: Encoder) -> None:
    """Refuse an encoder that cannot give a fine map."""
    if cells_a_side(encoder):
        return
    remedy = "Choose a preset or larger tiles"
    if encoder.spec.is_module:
        remedy = "Give it `forward_features` and `forward_head` as in timm, or AdaptiveAvgPool2d(1)"
    raise PgcidlError(
        f"--fine needs an encoder that pools a grid of tokens, and none was found in "
        f"{encoder.spec.name} on tiles of {encoder.tile_px} px. {remedy}, or leave out --fine."
    )


def check_fine_prediction(
    card: ModelCard, cohort: Cohort, stored: StoredEncoder, space: FeatureSpace
) -> None:
    """Refuse `predict --fine` where the model cannot draw fine maps of this kind of input."""
    check_fine(cohort, card.model, card.target.is_number)
    if space.extractor:
        check_cells(space.extractor.encoder)
    elif stored.trained:  # each fold has its own, and all have one architecture
        check_cells(load_pretrained(stored.spec(0), space.tiling.tile_px))
    elif not card.tiling.fine:
        raise PgcidlError(
            "The model was trained without --fine, so the feature files that it takes have no "
            "cells. Give the slides, or leave out --fine."
        )


def within_cell_limit(cohort: Cohort, extractor: Extractor | None) -> Cohort:
    """Fail the slides whose fine map would be too large, before the `extractor` encodes them."""

    def cells_of(slide: SlideInput) -> int:
        if extractor and slide.tileset:
            return _cells_spanned(slide.tileset.geometry, extractor.layout_for(slide.tileset))
        if slide.features:
            return _cells_spanned(slide.features.header.geometry, slide.features.header.cells)
        return 0

    def fault(slide: SlideInput) -> SlideError | None:
        cells = cells_of(slide)
        if cells <= MAX_CELLS:
            return None
        cause = f"{slide.path.name} spans {cells:,} cells, and --fine takes {MAX_CELLS:,}."
        return SlideError("too_large", f"{cause} Check its scale, or leave out --fine.")

    return cohort.failing(fault)


def _cells_spanned(geometry: Geometry | None, cells: CellLayout | CodeShape | None) -> int:
    return math.prod(geometry.grid_shape) * cells.side**2 if geometry and cells else 0


def measure_tiles(
    geometry: Geometry | None,
    coords: NDArray[np.int64] | None,
    factors: NDArray[np.int64] | None,
    tiles: int,
) -> Measurements:
    """Measure a map of whole tiles. A model without factors has only other tissue."""
    labels = np.full(tiles, OTHER) if factors is None else factors + 1
    if geometry is None or coords is None:
        tumour, microenvironment, other = np.bincount(labels, minlength=4)[1:].tolist()
        return Measurements((tumour, microenvironment, other), False)
    side = geometry.side_px
    longest = max(geometry.width_px, geometry.height_px)
    is_whole = (
        not (coords % side).any()
        and (coords + side <= (geometry.width_px, geometry.height_px)).all()
    )
    # Other tools' tiles may overlap, and the last ones may overhang the slide's edge.
    parts = 1 if is_whole else max(1, min(side, _MEASURED_PARTS, _MEASURED_PX * side // longest))
    width, height = (
        max(1, round(n * parts / side)) for n in (geometry.width_px, geometry.height_px)
    )
    numbers = raster_of(coords * parts / side, coords * parts / side + parts, (width, height))
    cell_um = geometry.mpp and geometry.mpp * side / parts
    return Measurements.of_map(np.append(labels, 0).astype(np.uint8)[numbers], cell_um, parts**2)
