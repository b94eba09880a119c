"""Scoring an output folder's maps against outlines, and drawing the outlines into its pictures."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import shapely
from shapely.geometry.base import BaseGeometry

from pgcidl import formats
from pgcidl._console import Warnings, progress
from pgcidl._errors import PgcidlError
from pgcidl._names import some_of
from pgcidl._options import as_names, as_path
from pgcidl._units import Geometry
from pgcidl.evaluation.maps import measure_overlap, summarise_maps
from pgcidl.evaluation.predictions import OK, Prediction
from pgcidl.outlines.files import find_outlines, read_shapes
from pgcidl.outlines.lesions import lesions_of
from pgcidl.reporting.finish import score_and_report
from pgcidl.reporting.overview import write_overview
from pgcidl.runs.evaluated import write_outline
from pgcidl.runs.folder import Run
from pgcidl.runs.layout import slide_folder
from pgcidl.runs.slide import SlideResult
from pgcidl.settings import OutlineSettings
from pgcidl.targets.base import Target

_DIGEST = "outlines_sha256"


@dataclass(frozen=True)
class Annotations:
    """A folder of outlines, and the classes in them that mean tumour."""

    folder: Path
    tumour_classes: list[str] | None

    @classmethod
    def given(cls, settings: OutlineSettings) -> "Annotations | None":
        folder, tumour_classes = settings.annotations, settings.tumour_classes
        if tumour_classes and not folder:
            raise PgcidlError("--tumour-classes names classes of outlines. Give --annotations too.")
        return cls(as_path(folder), as_names(tumour_classes)) if folder else None

    def lesions(
        self, origins: Mapping[str, tuple[int, int]], warnings: Warnings
    ) -> dict[str, BaseGeometry]:
        """The tumour of each slide that has a file. `origins` has the scanned areas' corners."""
        files = find_outlines(self.folder, origins)
        shapes = {name: read_shapes(path, origins[name]) for name, path in files.items()}
        return lesions_of(shapes, self.tumour_classes, warnings)

    def lesion_of(self, slide: SlideResult) -> BaseGeometry | None:
        """One slide's tumour, for a picture. Call it once all files are known to be sound."""
        try:
            found = self.lesions({slide.slide_id: slide.bounds_origin}, Warnings(shown=False))
        except PgcidlError:  # this slide has no file, or no tumour in it
            return None
        return found[slide.slide_id]

    def digest(self, predictions: Sequence[Prediction]) -> str:
        files = find_outlines(self.folder, (row.slide_id for row in predictions))
        hashes = {
            name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in files.items()
        }
        return formats.digest(hashes, self.tumour_classes)

    def score_once(self, run: Run) -> None:
        """Score a finished run, unless its metrics are from these very outlines."""
        predictions, warnings = run.predictions(), Warnings()
        if run.metrics().get(_DIGEST) != self.digest(predictions):
            scores = score_maps(run, predictions, self, warnings)
            score_and_report(run, predictions, warnings, scores)


def score_maps(
    run: Run, predictions: Sequence[Prediction], annotations: Annotations, warnings: Warnings
) -> dict[str, Any]:
    """Return the map scores for `metrics.json`, and draw the outlines into the pictures."""
    rows = {row.slide_id: row for row in predictions if row.status == OK}
    slides = {slide_id: run.slide(slide_id) for slide_id in rows}
    if unplaced := [name for name, s in slides.items() if s.geometry is None or s.in_microns]:
        raise PgcidlError(
            f"Outlines cannot be compared with tiles whose positions in pixels are unknown: "
            f"{some_of(unplaced)}. Predict again, with the slides beside the feature files."
        )
    drawn = annotations.lesions({name: s.bounds_origin for name, s in slides.items()}, warnings)
    outlines = _agreeing(drawn, rows, run.target, warnings)
    overlaps = []
    for slide_id, outline in outlines.items():
        slide = slides[slide_id].with_table(slide_folder(run.folder, slide_id))
        patient, factors = rows[slide_id].patient, slide.tile_factors
        geometry, tumour = slide.map_geometry, None if factors is None else factors == 0
        inside = _on_the_slide(outline, slide_id, geometry)
        overlaps.append(
            measure_overlap(patient, geometry, slide.coords, tumour, slide.scores, inside)
        )
    if not any(overlap.lesion_area for overlap in overlaps):
        warnings.add("No slide has a tumour outline, so there is no Dice.")
    with progress("Drawing outlines", len(drawn)) as advance:
        for slide_id in drawn:
            folder, outline = slide_folder(run.folder, slide_id), outlines.get(slide_id)
            slide = slides[slide_id].with_table(folder)
            write_overview(folder, slide, run.target, rows[slide_id].label, outline)
            write_outline(folder, outline)
            advance(1)
    return summarise_maps(overlaps) | {_DIGEST: annotations.digest(predictions)}


def _agreeing(
    lesions: dict[str, BaseGeometry],
    rows: dict[str, Prediction],
    target: Target,
    warnings: Warnings,
) -> dict[str, BaseGeometry]:
    """The slides whose outline agrees with their label. A normal slide needs no file."""
    agreeing = {}
    unoutlined: list[str] = []
    contradicted: list[str] = []
    for slide_id, row in rows.items():
        lesion = lesions.get(slide_id, shapely.Polygon())
        is_normal = target.means_no_lesion(row.label)
        if is_normal == lesion.is_empty:
            agreeing[slide_id] = lesion
        else:
            (contradicted if is_normal else unoutlined).append(slide_id)
    fate = "are left out of the map scores"
    warnings.about(
        unoutlined, f"Slides that have no tumour outline and are not labelled normal {fate}"
    )
    warnings.about(
        contradicted, f"Slides that are labelled normal but have a tumour outline {fate}"
    )
    return agreeing


def _on_the_slide(outline: BaseGeometry, slide_id: str, slide: Geometry) -> BaseGeometry:
    inside = outline.intersection(shapely.box(0, 0, slide.width_px, slide.height_px))
    if inside.area < outline.area / 2:
        raise PgcidlError(
            f"The outline of {slide_id} lies mostly outside its {slide.width_px} × "
            f"{slide.height_px} pixels. Check that it is this slide's, in full-resolution pixels."
        )
    return inside
