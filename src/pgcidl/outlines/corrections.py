"""A reader's corrections of one slide's map: strokes in GeoJSON, with a mark that says so."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from pgcidl.formats import CORRECTIONS

_MARK = "pgcidl_corrections"
_CLASSES = {"tumour": "Tumor", "microenvironment": "Microenvironment", "background": "Other tissue"}

# Rounded, so that a stroke is read back equal, whatever origin it was stored from.
_Position = Annotated[float, Field(gt=-1e8, lt=1e8), AfterValidator(lambda px: round(px, 3))]


@dataclass(frozen=True)
class Stroke:
    """A painted region. `ring` is x, y, x, y and so on, in level-0 pixels."""

    factor: Literal["tumour", "microenvironment", "background"]
    ring: Annotated[list[_Position], Field(min_length=6, max_length=100_000)]

    @property
    def points(self) -> list[tuple[float, float]]:
        return list(zip(self.ring[::2], self.ring[1::2], strict=False))

    @property
    def factor_index(self) -> int:
        return list(_CLASSES).index(self.factor)


def is_corrections(path: Path) -> bool:
    """Whether a file came from the viewer, so that its slide is no longer held out."""
    with path.open("rb") as file:
        return _MARK.encode() in file.read(256)


def write_strokes(path: Path, strokes: Sequence[Stroke], origin: tuple[int, int]) -> None:
    """Store them in their order. As in QuPath, positions count from the scanned area's `origin`."""
    features = []
    for stroke in strokes:
        ring = [(x - origin[0], y - origin[1]) for x, y in (*stroke.points, stroke.points[0])]
        classification = {"name": _CLASSES[stroke.factor]}
        properties = {"objectType": "annotation", "classification": classification}
        geometry = {"type": "Polygon", "coordinates": [ring]}
        features.append({"type": "Feature", "geometry": geometry, "properties": properties})
    CORRECTIONS.write(path, {_MARK: True, "type": "FeatureCollection", "features": features})


def read_strokes(path: Path, origin: tuple[int, int]) -> list[Stroke]:
    factors = {name: factor for factor, name in _CLASSES.items()}

    def stroke_of(feature: dict[str, Any]) -> dict[str, Any]:
        ring = []
        for x, y in feature["geometry"]["coordinates"][0][:-1]:
            ring += [x + origin[0], y + origin[1]]
        return {"factor": factors[feature["properties"]["classification"]["name"]], "ring": ring}

    def arrange(content: dict[str, Any]) -> dict[str, Any]:
        return {"strokes": [*map(stroke_of, content["features"])]}

    return CORRECTIONS.read(path, dict[str, list[Stroke]], arrange)["strokes"]
