"""Fine maps and measurements of predicted slides."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pgcidl._errors import PgcidlError, SlideError
from pgcidl._units import Geometry
from pgcidl.compute.runtime import Runtime
from pgcidl.dataset.check import encode
from pgcidl.dataset.cohort import Cohort, SlideInput
from pgcidl.encoders.cells import cells_a_side
from pgcidl.encoders.encoder import Encoder, load_pretrained
from pgcidl.features.cells import CellExtractor
from pgcidl.features.extractor import Extractor
from pgcidl.features.space import FeatureSpace, StoredEncoder
from pgcidl.fine.map import OTHER
from pgcidl.fine.measurements import Measurements
from pgcidl.fine.raster import Plane
from pgcidl.fine.tile_raster import raster_of
from pgcidl.models import registry
from pgcidl.models.abilities import Linear
from pgcidl.models.classifier import Classifier
from pgcidl.models.ensemble import mean_cell_rows
from pgcidl.runs.layout import SLIDE_FILE, slide_folder
from pgcidl.runs.model import ModelCard

MAX_CELLS = 60_000_000  # twice those of a whole glass slide
_PLANES = ".cells-{}.npy"  # kept in a slide's folder until its map is made
_MEASURED_PX = 4000
_MEASURED_PARTS = 8  # the most along a tile's side


def check_fine(cohort: Cohort, model: str | None, is_number: bool) -> None:
    """Refuse inputs and a model that cannot give a fine map."""
    if not are_whole_slides(cohort):
        raise PgcidlError(
            "--fine needs the slides themselves: feature files and tile folders have lost the "
            "places within a tile. Give the slides, or leave out --fine."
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


def predicts_finely(
    is_asked: bool, card: ModelCard, cohort: Cohort, stored: StoredEncoder, space: FeatureSpace
) -> bool:
    """Whether `predict` draws fine maps. If they are asked for and cannot be drawn, it refuses."""
    if not (is_asked or maps_finely(card, cohort)):
        return False
    if space.extractor:
        encoder = space.extractor.encoder
    else:  # each fold has trained its own, and all have one architecture
        encoder = load_pretrained(stored.spec(0), space.tiling.tile_px)
    if is_asked:
        check_cells(encoder)
    return cells_a_side(encoder) is not None


def maps_finely(card: ModelCard, cohort: Cohort) -> bool:
    """Whether a model has fine tiles, and can split them for these inputs if its encoder can."""
    is_linear = issubclass(registry.model_class(card.model, card.target.is_number), Linear)
    return card.tiling.fine and is_linear and are_whole_slides(cohort)


def are_whole_slides(cohort: Cohort) -> bool:
    return not cohort.are_features and not any(slide.is_tile_folder for slide in cohort.slides)


def _within_cell_limit(cohort: Cohort, side: int) -> Cohort:
    def fault(slide: SlideInput) -> SlideError | None:
        assert slide.tileset and slide.tileset.geometry
        if (cells := math.prod(slide.tileset.geometry.grid_shape) * side**2) <= MAX_CELLS:
            return None
        cause = f"{slide.path.name} spans {cells:,} cells, and --fine takes {MAX_CELLS:,}."
        return SlideError("too_large", f"{cause} Check its scale, or leave out --fine.")

    return cohort.failing(fault)


def encode_with_cells(
    out: Path,
    cohort: Cohort,
    extractor: Extractor,
    classifiers: Mapping[int, Classifier],
    runtime: Runtime,
) -> Cohort:
    """Encode the slides, and keep their cells' evidence for these folds until each is predicted."""
    folders = {slide.path: slide_folder(out, slide.slide_id) for slide in cohort.usable}
    name = _PLANES.format(min(classifiers))
    patients = {
        s.row.patient for s in cohort.usable if not (folders[s.path] / SLIDE_FILE).is_file()
    }
    wanted = {s.path: folders[s.path] / name for s in cohort.usable if s.row.patient in patients}
    rows = mean_cell_rows([*classifiers.values()]).rows
    with_cells = CellExtractor(extractor, rows, wanted)
    return encode(_within_cell_limit(cohort, with_cells.side), with_cells, runtime)


def by_folds(slides_by_fold: Sequence[Collection[str]]) -> dict[tuple[int, ...], list[str]]:
    """Group the slides by the folds that predict them."""
    folds_of, groups = defaultdict(list), defaultdict(list)
    for fold_index, slide_ids in enumerate(slides_by_fold):
        for slide_id in slide_ids:
            folds_of[slide_id].append(fold_index)
    for slide_id, folds in folds_of.items():
        groups[tuple(folds)].append(slide_id)
    return groups


def plane_files(out: Path, slide_id: str) -> list[Path]:
    return sorted(slide_folder(out, slide_id).glob(_PLANES.format("*")))


def mean_planes(files: Iterable[Path]) -> Plane:
    """Folds that trained their own encoders each have a file."""
    planes = [np.load(file, "r") for file in files]
    return planes[0] if len(planes) == 1 else sum(planes[1:], planes[0]) / len(planes)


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
    side, longest = geometry.side_px, max(geometry.width_px, geometry.height_px)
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
