"""Fine maps and measurements of predicted slides."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pgcidl._errors import PgcidlError, SlideError
from pgcidl._units import CELL_PX, Geometry
from pgcidl.compute.runtime import Runtime
from pgcidl.dataset.check import encode
from pgcidl.dataset.cohort import Cohort, SlideInput
from pgcidl.encoders.registry import PRESETS
from pgcidl.encoders.spec import TUNED
from pgcidl.features.cells import CellExtractor
from pgcidl.features.extractor import Extractor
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


def check_fine(cohort: Cohort, encoder: str, model: str | None, is_number: bool) -> None:
    """Refuse inputs, an encoder and a model that cannot give a fine map."""
    if not are_whole_slides(cohort):
        raise PgcidlError(
            "--fine needs the slides themselves: feature files and tile folders have lost the "
            "places within a tile. Give the slides, or leave out --fine."
        )
    with_cells = [name for name, spec in PRESETS.items() if spec.has_cells]
    if encoder.removesuffix(TUNED) not in with_cells:
        raise PgcidlError(
            f"--fine needs an encoder whose vector is a mean of its tokens, and {encoder} "
            f"is not one. Use {', '.join(with_cells)}, or leave out --fine."
        )
    if model and not issubclass(registry.model_class(model, is_number), Linear):
        able = [name for name, kind in registry.MODELS.items() if issubclass(kind, Linear)]
        raise PgcidlError(
            f"--fine needs a model whose evidence is linear, and {model} is not one. Use "
            f"{', '.join(able)}, or leave out --fine."
        )


def maps_finely(card: ModelCard, cohort: Cohort) -> bool:
    """Whether a model was trained with fine maps, and can draw them for these inputs."""
    preset = PRESETS.get(card.encoder.name.removesuffix(TUNED))
    is_linear = issubclass(registry.model_class(card.model, card.target.is_number), Linear)
    has_cells = preset is not None and preset.has_cells
    return card.tiling.fine and is_linear and has_cells and are_whole_slides(cohort)


def are_whole_slides(cohort: Cohort) -> bool:
    return not cohort.are_features and not any(slide.is_tile_folder for slide in cohort.slides)


def _within_cell_limit(cohort: Cohort) -> Cohort:
    def fault(slide: SlideInput) -> SlideError | None:
        assert slide.tileset and slide.tileset.geometry
        side = slide.tileset.tiling.tile_px // CELL_PX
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
    return encode(_within_cell_limit(cohort), CellExtractor(extractor, rows, wanted), runtime)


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
    parts = 1 if is_whole else max(1, min(side, CELL_PX, _MEASURED_PX * side // longest))
    width, height = (
        max(1, round(n * parts / side)) for n in (geometry.width_px, geometry.height_px)
    )
    numbers = raster_of(coords * parts / side, coords * parts / side + parts, (width, height))
    cell_um = geometry.mpp and geometry.mpp * side / parts
    return Measurements.of_map(np.append(labels, 0).astype(np.uint8)[numbers], cell_um, parts**2)
