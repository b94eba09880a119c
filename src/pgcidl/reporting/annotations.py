"""Scoring an output folder's maps against outlines, and drawing the outlines into its pictures."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import shapely
from shapely.geometry.base import BaseGeometry

from pgcidl import formats
from pgcidl._console import Warnings, progress
from pgcidl._errors import PgcidlError
from pgcidl._names import some_of, spelling_key
from pgcidl._options import as_names, as_path
from pgcidl._units import Geometry
from pgcidl.evaluation.maps import measure_overlap, summarise_maps
from pgcidl.evaluation.pixels import measure_pixels, summarise_pixels
from pgcidl.evaluation.predictions import OK, Prediction
from pgcidl.models.factors import FACTORS
from pgcidl.outlines import masks
from pgcidl.outlines.corrections import is_corrections
from pgcidl.outlines.files import SUFFIXES, find_by_slide, read_shapes
from pgcidl.outlines.lesions import lesions_of
from pgcidl.outlines.marks import (
    DrawnMarks,
    Marks,
    Meanings,
    is_mask,
    meaning_of,
    parse_meanings,
    read_mask,
)
from pgcidl.outlines.shapes import Shape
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
    """A folder of outlines or masks, with what their classes and values mean."""

    folder: Path
    tumour_classes: list[str] | None
    meanings: Meanings

    @classmethod
    def given(cls, settings: OutlineSettings) -> "Annotations | None":
        folder, tumour_classes = settings.annotations, as_names(settings.tumour_classes)
        if (tumour_classes or settings.mask_values) and not folder:
            flag = (
                "--tumour-classes names classes" if tumour_classes else "--mask-values names values"
            )
            raise PgcidlError(f"{flag} of outlines. Give --annotations too.")
        meanings = parse_meanings(as_names(settings.mask_values))
        return cls(as_path(folder), tumour_classes, meanings) if folder else None

    def files(self, slide_ids: Collection[str]) -> dict[str, Path]:
        """Images count only if they may be masks: the folder may also hold the slides."""
        has_drawn = any(path.suffix.lower() in SUFFIXES for path in self.folder.rglob("*"))
        has_masks = any(map(str.isdecimal, self.meanings)) or not has_drawn
        suffixes = (*SUFFIXES, *masks.SUFFIXES * has_masks)
        return find_by_slide(self.folder, slide_ids, suffixes, "--annotations", "outline")

    def lesions(
        self, slides: Mapping[str, SlideResult | None], warnings: Warnings
    ) -> dict[str, BaseGeometry]:
        """The tumour of each slide that has a file. Without its result, a mask is not read."""
        files, shapes, from_masks = self.files(slides), {}, {}
        corrected = [name for name, path in files.items() if is_corrections(path)]
        warnings.about(corrected, "Corrections of a map cannot score it, and are left out")
        for name, path in files.items():
            if not is_mask(path) and name not in corrected:
                shapes[name] = self._shapes(path, slides[name])
            elif is_mask(path) and (slide := slides[name]):
                from_masks[name] = read_mask(path, slide.map_geometry, self.meanings).tumour
        return (lesions_of(shapes, self.tumour_classes, warnings) if shapes else {}) | from_masks

    def marks(self, path: Path | None, slide: SlideResult, lesion: BaseGeometry) -> Marks:
        """All that a slide's file marks. `lesion` is from `lesions`."""
        if path and is_mask(path):
            return read_mask(path, slide.map_geometry, self.meanings)
        shapes = self._shapes(path, slide) if path else []
        around = [(shape.area, 1) for shape in shapes if meaning_of(shape, {}) == 1]
        return DrawnMarks([own for own in (*around, (lesion, 0)) if not own[0].is_empty])

    def _shapes(self, path: Path, slide: SlideResult | None) -> list[Shape]:
        """A file's shapes, under the names of the factors that `--mask-values` gives them."""
        names = {key: FACTORS[factor] for key, factor in self.meanings.items()}
        shapes = (
            read_shapes(path, slide.bounds_origin, Path(slide.source))
            if slide
            else read_shapes(path)
        )
        return [Shape(names.get(spelling_key(s.class_name), s.class_name), s.area) for s in shapes]

    def lesion_of(self, slide: SlideResult) -> BaseGeometry | None:
        """One slide's tumour, for a picture. Call it once all files are known to be sound."""
        try:
            return self.lesions({slide.slide_id: slide}, Warnings(shown=False)).get(slide.slide_id)
        except PgcidlError:  # this slide has no file, or no tumour in it
            return None

    def digest(self, predictions: Sequence[Prediction]) -> str:
        files = self.files([row.slide_id for row in predictions])
        hashes = {
            name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in files.items()
        }
        return formats.digest(hashes, self.tumour_classes, *filter(None, [dict(self.meanings)]))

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
    drawn = annotations.lesions(slides, warnings)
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
    pixels = _score_pixels(run, rows, annotations, drawn, outlines) if run.has_fine_maps else {}
    return summarise_maps(overlaps) | pixels | {_DIGEST: annotations.digest(predictions)}


def _score_pixels(
    run: Run,
    rows: Mapping[str, Prediction],
    annotations: Annotations,
    drawn: Collection[str],
    agreeing: Mapping[str, BaseGeometry],
) -> dict[str, Any]:
    """A mask says which pixels it leaves open. Around outlines, the rest is other tissue."""
    files, overlaps, has_factors = annotations.files(rows), [], False
    for name, row in rows.items():
        path = files[name] if name in drawn else None
        if not (has_mask := bool(path and is_mask(path))) and name not in agreeing:
            continue
        if (slide := run.slide_with_map(name)).fine and slide.fine_px:
            marks = annotations.marks(path, slide, agreeing.get(name, shapely.Polygon()))
            found = slide.fine.factors, slide.fine.scores, slide.fine_px
            overlaps.append(measure_pixels(row.patient, *found, marks, rest_is_other=not has_mask))
            has_factors = bool(slide.factors) and not run.target.is_number
    return summarise_pixels(overlaps, has_factors)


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
