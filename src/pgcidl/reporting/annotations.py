"""Scoring an output folder's maps against outlines, and drawing the outlines into its pictures."""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import shapely
from shapely.geometry.base import BaseGeometry

from pgcidl import formats
from pgcidl._console import Warnings, progress
from pgcidl._errors import PgcidlError
from pgcidl._names import some_of, spelling_key
from pgcidl._options import as_names, as_path
from pgcidl._units import Geometry
from pgcidl.evaluation.maps import Overlap, measure_overlap, summarise_maps
from pgcidl.evaluation.pixels import PixelOverlap, measure_pixels, summarise_pixels
from pgcidl.evaluation.predictions import OK, Prediction
from pgcidl.models.maps import FACTORS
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
from pgcidl.reporting.overview import write_overview
from pgcidl.reporting.report import write_report
from pgcidl.reporting.scores import write_metrics
from pgcidl.reporting.threads import in_threads
from pgcidl.runs.evaluated import read_outline, write_outline
from pgcidl.runs.folder import Run
from pgcidl.runs.layout import slide_folder
from pgcidl.runs.records import SlideRecords
from pgcidl.runs.slide import SlideResult
from pgcidl.settings import OutlineSettings

T = TypeVar("T")
R = TypeVar("R")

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
        """The tumour of each slide that has drawn outlines. Masks are left to `read_mask`."""
        files = self.files(slides)
        corrected = [name for name, path in files.items() if is_corrections(path)]
        warnings.about(corrected, "Corrections of a map cannot score it, and are left out")
        shapes = {
            name: self._shapes(path, slides[name])
            for name, path in files.items()
            if not is_mask(path) and name not in corrected
        }
        return lesions_of(shapes, self.tumour_classes, warnings) if shapes else {}

    def drawn_marks(self, path: Path | None, slide: SlideResult, lesion: BaseGeometry) -> Marks:
        """All that a slide's outlines mark. `lesion` is from `lesions`."""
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
            if is_mask(path := self.files([slide.slide_id])[slide.slide_id]):
                return read_mask(path, slide.map_geometry, self.meanings).tumour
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
            records = SlideRecords(run)
            scores = score_maps(run, records, predictions, self, warnings)
            metrics = write_metrics(run, records, predictions, warnings, scores)
            write_report(run, metrics, predictions, run.scoring, records)


@dataclass(frozen=True)
class _Compared:
    """One slide against its file. It has an `overlap` if its `lesion` agrees with its label."""

    row: Prediction
    has_file: bool
    lesion: BaseGeometry
    overlap: Overlap | None
    pixels: PixelOverlap | None


def score_maps(
    run: Run,
    records: SlideRecords,
    predictions: Sequence[Prediction],
    annotations: Annotations,
    warnings: Warnings,
) -> dict[str, Any]:
    """Return the map scores for `metrics.json`, and draw the outlines into the pictures."""
    rows = [row for row in predictions if row.status == OK]
    slides = {row.slide_id: records[row.slide_id] for row in rows}
    if unplaced := [name for name, s in slides.items() if s.geometry is None or s.in_microns]:
        raise PgcidlError(
            f"Outlines cannot be compared with tiles whose positions in pixels are unknown: "
            f"{some_of(unplaced)}. Predict again, with the slides beside the feature files."
        )
    drawn = annotations.lesions(slides, warnings)
    files = {
        n: path for n, path in annotations.files(slides).items() if n in drawn or is_mask(path)
    }

    def compare(row: Prediction) -> _Compared:
        name = row.slide_id
        return _compare(run, row, slides[name], annotations, files.get(name), drawn.get(name))

    compared = _for_each("Scoring maps", compare, rows)
    _warn_of_disagreement(compared, warnings)
    overlaps = [own.overlap for own in compared if own.overlap]
    if not any(overlap.lesion_area for overlap in overlaps):
        warnings.add("No slide has a tumour outline, so there is no Dice.")
    # Only now, so that a faulty file leaves the folder as it was.
    outlined = [own for own in compared if own.has_file]
    _for_each("Drawing outlines", lambda own: _draw(run, slides[own.row.slide_id], own), outlined)
    has_factors = any(slide.factors for slide in slides.values()) and not run.target.is_number
    pixels = summarise_pixels([own.pixels for own in compared if own.pixels], has_factors)
    return summarise_maps(overlaps) | pixels | {_DIGEST: annotations.digest(predictions)}


def _for_each(description: str, job: Callable[[T], R], items: Sequence[T]) -> list[R]:
    results = []
    with progress(description, len(items)) as advance:
        for result in in_threads(job, items):
            results.append(result)
            advance(1)
    return results


def _compare(
    run: Run,
    row: Prediction,
    slide: SlideResult,
    annotations: Annotations,
    path: Path | None,
    drawn: BaseGeometry | None,
) -> _Compared:
    """Measure one slide against its mask, or its `drawn` tumour. A normal slide needs no file.

    A mask says which pixels it leaves open. Around outlines, the rest is other tissue.
    """
    geometry = slide.map_geometry
    mask = read_mask(path, geometry, annotations.meanings) if path and is_mask(path) else None
    lesion = mask.tumour if mask else drawn or shapely.Polygon()
    agrees = run.target.means_no_lesion(row.label) == lesion.is_empty
    overlap = pixels = None
    if agrees or mask:
        slide = slide.with_table(slide_folder(run.folder, row.slide_id))
    if agrees:
        tumour = None if slide.tile_factors is None else slide.tile_factors == 0
        inside = lesion if mask else _on_the_slide(lesion, row.slide_id, geometry)
        overlap = measure_overlap(row.patient, geometry, slide.coords, tumour, slide.scores, inside)
    if slide.fine and slide.fine_px:
        marks = mask or annotations.drawn_marks(path, slide, lesion)
        found = slide.fine.factors, slide.fine.scores, slide.fine_px
        pixels = measure_pixels(row.patient, *found, marks, rest_is_other=not mask)
    return _Compared(row, path is not None, lesion, overlap, pixels)


def _warn_of_disagreement(compared: Sequence[_Compared], warnings: Warnings) -> None:
    left_out = [own for own in compared if not own.overlap]
    fate = "are left out of the map scores"
    warnings.about(
        [own.row.slide_id for own in left_out if own.lesion.is_empty],
        f"Slides that have no tumour outline and are not labelled normal {fate}",
    )
    warnings.about(
        [own.row.slide_id for own in left_out if not own.lesion.is_empty],
        f"Slides that are labelled normal but have a tumour outline {fate}",
    )


def _draw(run: Run, slide: SlideResult, compared: _Compared) -> None:
    """Store the outline that was scored, and draw it, unless there neither is nor was one."""
    folder = slide_folder(run.folder, slide.slide_id)
    outline = compared.lesion if compared.overlap else shapely.Polygon()
    if not outline.is_empty or read_outline(folder):
        write_overview(folder, slide.with_table(folder), run.target, compared.row.label, outline)
        write_outline(folder, outline)


def _on_the_slide(outline: BaseGeometry, slide_id: str, slide: Geometry) -> BaseGeometry:
    inside = outline.intersection(shapely.box(0, 0, slide.width_px, slide.height_px))
    if inside.area < outline.area / 2:
        raise PgcidlError(
            f"The outline of {slide_id} lies mostly outside its {slide.width_px} × "
            f"{slide.height_px} pixels. Check that it is this slide's, in full-resolution pixels."
        )
    return inside
