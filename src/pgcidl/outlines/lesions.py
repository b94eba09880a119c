"""Deciding which outline classes are tumour, and merging their shapes into areas."""

from collections.abc import Mapping, Sequence

from shapely.geometry.base import BaseGeometry

from pgcidl._errors import PgcidlError
from pgcidl._names import some_of, spelling_key
from pgcidl._notices import Notices
from pgcidl.outlines.shapes import Shape, joined

# `_0`, `_1` and `_2` are CAMELYON16's groups.
TUMOUR = {"tumor", "tumour", "malignant", "metastasis", "metastases", "_0", "_1"}
CUT_OUT = {"_2", "exclusion"}
_LEFT_OUT = {*CUT_OUT, "ignore*"}
_OUR_OTHERS = {"microenvironment", "other tissue", "other", "background"}
_NOT_TUMOUR = {"normal", "benign", "stroma", "immune cells", "region*", "ignore*", *_OUR_OTHERS}


def lesions_of(
    shapes: Mapping[str, Sequence[Shape]], tumour_classes: list[str] | None, notices: Notices
) -> dict[str, BaseGeometry]:
    """Merge each slide's tumour shapes into one area, less its exclusions. Both are by slide id."""
    everything = [shape for drawn in shapes.values() for shape in drawn]
    names = {spelling_key(s.class_name): s.class_name for s in everything if not s.area.is_empty}
    tumour = _chosen(tumour_classes, names) if tumour_classes else _recognised(names)
    if others := [name for key, name in names.items() if key not in tumour | CUT_OUT]:
        notices.note(
            "other_outline_classes",
            f"These outline classes are not counted as tumour: {some_of(others, 20)}.",
        )
    if open_marks := sum(area.is_empty for area in _areas(everything, tumour)):
        notices.note(
            "outlines_without_area",
            f"Tumour marks without an area, such as lines, are left out ({open_marks}).",
        )
    return {
        slide_id: joined(_areas(drawn, tumour), without=_areas(drawn, CUT_OUT - tumour))
        for slide_id, drawn in shapes.items()
    }


def all_that_is_drawn(shapes: Sequence[Shape]) -> BaseGeometry:
    """Merge shapes of every class into one area, less those marked as excluded or ignored."""
    classes = {spelling_key(shape.class_name) for shape in shapes}
    return joined(_areas(shapes, classes - _LEFT_OUT), without=_areas(shapes, _LEFT_OUT))


def lone_exclusions(shapes: Sequence[Shape]) -> BaseGeometry | None:
    """The excluded or ignored area, if no other area is drawn."""
    classes = {spelling_key(shape.class_name) for shape in shapes if not shape.area.is_empty}
    return joined(_areas(shapes, classes)) if classes and classes <= _LEFT_OUT else None


def _areas(shapes: Sequence[Shape], classes: set[str]) -> list[BaseGeometry]:
    return [shape.area for shape in shapes if spelling_key(shape.class_name) in classes]


def _chosen(wanted: list[str], names: dict[str, str]) -> set[str]:
    """The classes that the user named as tumour. Each must occur in some outline."""
    if absent := [name for name in wanted if spelling_key(name) not in names]:
        raise PgcidlError(
            f"--tumour-classes names {some_of(absent)}, which no outline has. "
            f"Choose from: {some_of(names.values(), 20)}."
        )
    return set(map(spelling_key, wanted))


def _recognised(names: dict[str, str]) -> set[str]:
    """The usual tumour classes. An unknown class is an error, because it might mean tumour."""
    if unknown := [n for key, n in names.items() if key not in TUMOUR | CUT_OUT | _NOT_TUMOUR]:
        raise PgcidlError(
            f"pgcidl does not know the outline classes {some_of(map(repr, unknown), 20)}. Which "
            f"classes mean tumour? List them with --tumour-classes, from: "
            f"{some_of(names.values(), 20)}."
        )
    return TUMOUR
