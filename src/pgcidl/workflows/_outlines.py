"""Scoring an output folder's maps against outlines, and drawing the outlines into its pictures."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import shapely
from shapely.geometry.base import BaseGeometry

from pgcidl._console import Warnings, progress
from pgcidl._errors import PgcidlError
from pgcidl._names import some_of
from pgcidl._units import Geometry
from pgcidl.evaluation.maps import measure_overlap, summarise_maps
from pgcidl.evaluation.prediction_tables import read_predictions
from pgcidl.evaluation.predictions import OK, Prediction
from pgcidl.features.cache import digest_of
from pgcidl.outlines.files import find_outlines, read_shapes
from pgcidl.outlines.lesions import lesions_of
from pgcidl.reporting.given import write_outline
from pgcidl.reporting.layout import slide_folder
from pgcidl.reporting.overview import write_overview
from pgcidl.reporting.slide_map import StoredSlide, read_slide, read_slide_map
from pgcidl.workflows._arguments import PathLike, as_names, as_path
from pgcidl.workflows._run_folder import read_finished_run
from pgcidl.workflows._scoring import score_and_report

_DIGEST = "outlines_sha256"


@dataclass(frozen=True)
class Annotations:
    """A folder of outlines, and the classes in them that mean tumour."""

    folder: Path
    tumour_classes: list[str] | None

    @classmethod
    def given(
        cls, folder: PathLike | None, tumour_classes: str | Sequence[str] | None
    ) -> "Annotations | None":
        if tumour_classes and not folder:
            raise PgcidlError("--tumour-classes names classes of outlines. Give --annotations too.")
        return cls(as_path(folder), as_names(tumour_classes)) if folder else None

    def lesions(
        self, origins: Mapping[str, tuple[int, int]], warnings: Warnings
    ) -> dict[str, BaseGeometry]:
        """Of the slides that have a file. `origins` has each one's corner of the scanned area."""
        files = find_outlines(self.folder, origins)
        shapes = {name: read_shapes(path, origins[name]) for name, path in files.items()}
        return lesions_of(shapes, self.tumour_classes, warnings)

    def lesion_of(self, slide: StoredSlide) -> BaseGeometry | None:
        """For a picture, once all files are known to be sound."""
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
        return digest_of(hashes, self.tumour_classes)

    def score_once(self, out: Path, metrics: Mapping[str, Any]) -> None:
        """Score a finished run, unless its `metrics` are from these very outlines."""
        run, warnings = read_finished_run(out), Warnings()
        predictions = read_predictions(out, run.classes)
        if metrics.get(_DIGEST) != self.digest(predictions):
            scores = score_maps(out, predictions, run.normal_class, self, warnings)
            score_and_report(out, run, predictions, warnings, scores)


def score_maps(
    out: Path,
    predictions: Sequence[Prediction],
    normal_class: str | None,
    annotations: Annotations,
    warnings: Warnings,
) -> dict[str, Any]:
    rows = {row.slide_id: row for row in predictions if row.status == OK}
    slides = {slide_id: read_slide(slide_folder(out, slide_id)) for slide_id in rows}
    if unplaced := [name for name, s in slides.items() if s.geometry is None or s.in_microns]:
        raise PgcidlError(
            f"Outlines cannot be compared with tiles whose positions in pixels are unknown: "
            f"{some_of(unplaced)}. Predict again, with the slides beside the feature files."
        )
    drawn = annotations.lesions({name: s.bounds_origin for name, s in slides.items()}, warnings)
    outlines = _agreeing(drawn, rows, normal_class, warnings)
    overlaps = []
    for slide_id, outline in outlines.items():
        tiles = read_slide_map(slide_folder(out, slide_id))
        tumour = None if tiles.factors is None else tiles.factors == 0
        patient, geometry = rows[slide_id].patient, tiles.geometry
        inside = _on_the_slide(outline, slide_id, geometry)
        overlaps.append(
            measure_overlap(patient, geometry, tiles.coords, tumour, tiles.scores, inside)
        )
    if not any(overlap.lesion_area for overlap in overlaps):
        warnings.add("No slide has a tumour outline, so there is no Dice.")
    with progress("Drawing outlines", len(drawn)) as advance:
        for slide_id in drawn:
            folder, outline = slide_folder(out, slide_id), outlines.get(slide_id)
            write_overview(folder, read_slide_map(folder), rows[slide_id].label, outline)
            write_outline(folder, outline)
            advance(1)
    return summarise_maps(overlaps) | {_DIGEST: annotations.digest(predictions)}


def _agreeing(
    lesions: dict[str, BaseGeometry],
    rows: dict[str, Prediction],
    normal_class: str | None,
    warnings: Warnings,
) -> dict[str, BaseGeometry]:
    """The slides whose outline agrees with their label. A normal slide needs no file."""
    agreeing = {}
    unoutlined: list[str] = []
    contradicted: list[str] = []
    for slide_id, row in rows.items():
        lesion = lesions.get(slide_id, shapely.Polygon())
        is_normal = row.label == normal_class
        if is_normal == lesion.is_empty:
            agreeing[slide_id] = lesion
        else:
            (contradicted if is_normal else unoutlined).append(slide_id)
    for names, reason in (
        (unoutlined, "have no tumour outline and are not labelled normal"),
        (contradicted, "are labelled normal but have a tumour outline"),
    ):
        if names:
            warnings.add(
                f"Slides that {reason} are left out of the map scores ({len(names)}): "
                f"{some_of(names)}."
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
