"""Scoring a run's maps against a folder of outlines or masks."""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import shapely
from shapely.geometry.base import BaseGeometry

from pgcidl import formats
from pgcidl._errors import PgcidlError
from pgcidl._names import some_of, spelling_key
from pgcidl._notices import Notices
from pgcidl._options import as_names, as_path
from pgcidl._units import Geometry
from pgcidl.compute.threads import with_progress
from pgcidl.evaluation.maps import (
    TITLES,
    Overlap,
    PixelOverlap,
    measure_overlap,
    measure_pixels,
    summarise_maps,
    summarise_pixels,
)
from pgcidl.models.maps import FACTORS
from pgcidl.outlines.corrections import is_corrections
from pgcidl.outlines.files import SUFFIXES, find_by_slide, read_shapes
from pgcidl.outlines.lesions import lesions_of
from pgcidl.outlines.marks import (
    MASK_SUFFIXES,
    DrawnMarks,
    Marks,
    MarksWithin,
    Meanings,
    is_mask,
    meaning_of,
    parse_meanings,
    read_mask,
)
from pgcidl.outlines.shapes import Shape
from pgcidl.results.answers import Prediction
from pgcidl.results.slide import SlideResult
from pgcidl.settings import OutlineSettings

DIGEST = "outlines_sha256"
MAP_SCORES = (*TITLES, "n_with_lesion", "n_without_lesion", "lesions_found", DIGEST)


@dataclass(frozen=True)
class Annotations:
    """A folder of outlines or masks, with what their classes and values mean."""

    folder: Path
    tumour_classes: list[str] | None
    meanings: Meanings

    @classmethod
    def given(cls, settings: OutlineSettings) -> "Annotations | None":
        folder = settings.annotations
        tumour_classes = as_names(settings.tumour_classes)
        if tumour_classes and not folder:
            raise PgcidlError("--tumour-classes names classes of outlines. Give --annotations too.")
        if settings.mask_values and not folder:
            raise PgcidlError("--mask-values names values of outlines. Give --annotations too.")
        meanings = parse_meanings(as_names(settings.mask_values))
        return cls(as_path(folder), tumour_classes, meanings) if folder else None

    def files(self, slide_ids: Collection[str]) -> dict[str, Path]:
        """Images count only if they may be masks: the folder may also hold the slides."""
        has_drawn = any(path.suffix.lower() in SUFFIXES for path in self.folder.rglob("*"))
        has_masks = any(map(str.isdecimal, self.meanings)) or not has_drawn
        suffixes = (*SUFFIXES, *MASK_SUFFIXES) if has_masks else SUFFIXES
        return find_by_slide(self.folder, slide_ids, suffixes, "--annotations", "outline")

    def lesions(
        self, slides: Mapping[str, SlideResult | None], notices: Notices
    ) -> dict[str, BaseGeometry]:
        """The tumour of each slide that has drawn outlines. Masks are left to `read_mask`."""
        files = self.files(slides)
        corrected = [name for name, path in files.items() if is_corrections(path)]
        notices.about(
            "corrections", corrected, "Corrections of a map cannot score it, and are left out"
        )
        shapes = {
            name: self._shapes(path, slides[name])
            for name, path in files.items()
            if not is_mask(path) and name not in corrected
        }
        return lesions_of(shapes, self.tumour_classes, notices) if shapes else {}

    def drawn_marks(self, path: Path | None, slide: SlideResult, lesion: BaseGeometry) -> Marks:
        """All that a slide's outlines mark. `lesion` is from `lesions`."""
        shapes = self._shapes(path, slide) if path else []
        around = [(shape.area, 1) for shape in shapes if meaning_of(shape, {}) == 1]
        return DrawnMarks([mark for mark in (*around, (lesion, 0)) if not mark[0].is_empty])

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
            path = self.files([slide.slide_id])[slide.slide_id]
            if is_mask(path):
                return _in_region(read_mask(path, slide.map_geometry, self.meanings).tumour, slide)
            lesion = self.lesions({slide.slide_id: slide}, Notices(shown=False)).get(slide.slide_id)
            return lesion and _in_region(lesion, slide)
        except PgcidlError:  # this slide has no file, or no tumour in it
            return None

    def digest(self, predictions: Sequence[Prediction]) -> str:
        files = self.files([row.slide_id for row in predictions])
        hashes = {
            name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in files.items()
        }
        return formats.digest(hashes, self.tumour_classes, *filter(None, [dict(self.meanings)]))


@dataclass(frozen=True)
class _Compared:
    """One slide against its file. It has an `overlap` if its `lesion` agrees with its label."""

    slide_id: str
    lesion: BaseGeometry
    overlap: Overlap | None
    pixels: PixelOverlap | None


def score_maps(
    annotations: Annotations,
    predictions: Sequence[Prediction],
    slides: Mapping[str, SlideResult],
    with_map: Callable[[str], SlideResult],
    normal_class: str | None,
    notices: Notices,
) -> tuple[dict[str, Any], dict[str, BaseGeometry]]:
    """The map scores for `metrics.json`, and the outline that was scored for each slide's file.

    `slides` has the predictions' records, and `with_map` reads one's map.
    """
    unplaced = [name for name, slide in slides.items() if not slide.geometry or slide.in_microns]
    if unplaced:
        raise PgcidlError(
            f"Outlines cannot be compared with tiles whose positions in pixels are unknown: "
            f"{some_of(unplaced)}. Predict again, with the slides beside the feature files."
        )
    drawn = annotations.lesions(slides, notices)
    files = annotations.files(slides)
    files = {name: path for name, path in files.items() if name in drawn or is_mask(path)}

    def compare(row: Prediction) -> _Compared:
        """A normal slide needs no file. A mask says which pixels it leaves open."""
        slide = slides[row.slide_id]
        geometry = slide.map_geometry
        path = files.get(row.slide_id)
        mask = read_mask(path, geometry, annotations.meanings) if path and is_mask(path) else None
        lesion = mask.tumour if mask else drawn.get(row.slide_id) or shapely.Polygon()
        lesion = _in_region(lesion, slide)
        agrees = (row.label == normal_class) == lesion.is_empty
        overlap = pixels = None
        if agrees or mask:
            slide = with_map(row.slide_id)
        if agrees:
            red = None if slide.tile_factors is None else slide.tile_factors == 0
            inside = lesion if mask else _on_the_slide(lesion, row.slide_id, geometry)
            overlap = measure_overlap(
                row.patient, geometry, slide.coords, red, slide.scores, inside
            )
        if slide.fine and slide.fine_px:
            marks = mask or annotations.drawn_marks(path, slide, lesion)
            marks = MarksWithin(marks, slide.region.area) if slide.region else marks
            found = slide.fine.factors, slide.fine.scores, slide.fine_px
            pixels = measure_pixels(row.patient, *found, marks, rest_is_other=not mask)
        return _Compared(row.slide_id, lesion, overlap, pixels)

    compared = with_progress("Scoring maps", compare, predictions)
    _note_disagreement([slide for slide in compared if not slide.overlap], notices)
    overlaps = [slide.overlap for slide in compared if slide.overlap]
    if not any(overlap.lesion_area for overlap in overlaps):
        notices.note("no_outlined_tumour", "No slide has a tumour outline, so there is no Dice.")
    has_factors = any(FACTORS[0] in (slide.factors or ()) for slide in slides.values())
    pixels = summarise_pixels([slide.pixels for slide in compared if slide.pixels], has_factors)
    outlines = {
        slide.slide_id: slide.lesion if slide.overlap else shapely.Polygon()
        for slide in compared
        if slide.slide_id in files
    }
    return summarise_maps(overlaps) | pixels | {DIGEST: annotations.digest(predictions)}, outlines


def _note_disagreement(left_out: Sequence[_Compared], notices: Notices) -> None:
    fate = "are left out of the map scores"
    notices.about(
        "lesion_without_outline",
        [slide.slide_id for slide in left_out if slide.lesion.is_empty],
        f"Slides that have no tumour outline and are not labelled normal {fate}",
    )
    notices.about(
        "normal_with_outline",
        [slide.slide_id for slide in left_out if not slide.lesion.is_empty],
        f"Slides that are labelled normal but have a tumour outline {fate}",
    )


def _in_region(lesion: BaseGeometry, slide: SlideResult) -> BaseGeometry:
    """A region's part of its slide's lesion. One that only touches its outline is not in it."""
    return lesion.intersection(slide.region.area).buffer(0) if slide.region else lesion


def _on_the_slide(outline: BaseGeometry, slide_id: str, slide: Geometry) -> BaseGeometry:
    inside = outline.intersection(shapely.box(0, 0, slide.width_px, slide.height_px))
    if inside.area < outline.area / 2:
        raise PgcidlError(
            f"The outline of {slide_id} lies mostly outside its {slide.width_px} × "
            f"{slide.height_px} pixels. Check that it is this slide's, in full-resolution pixels."
        )
    return inside
