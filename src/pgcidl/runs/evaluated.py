"""The labels and outlines that `evaluate` was last given, kept for the viewer."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import shapely
from shapely.geometry.base import BaseGeometry

from pgcidl._atomic import write_text
from pgcidl.evaluation.predictions import Prediction
from pgcidl.formats import EVALUATED

_LABELS_FILE, _OUTLINE_FILE = "evaluated.json", "outline.json"


def write_labels(out: Path, predictions: Sequence[Prediction]) -> None:
    labels = {row.slide_id: row.label for row in predictions}
    EVALUATED.write(out / _LABELS_FILE, {"labels": labels})


def with_last_labels(out: Path, predictions: Sequence[Prediction]) -> list[Prediction]:
    labels = _read(out / _LABELS_FILE).get("labels", {})
    return [dataclasses.replace(p, label=labels.get(p.slide_id, p.label)) for p in predictions]


def write_outline(folder: Path, outline: BaseGeometry | None) -> None:
    """Store an outline in level-0 pixels, as each ring's x, y, x, y and so on."""
    rings = shapely.get_rings(shapely.get_parts(outline))
    flat = [shapely.get_coordinates(ring).round(1).ravel().tolist() for ring in rings]
    write_text(folder / _OUTLINE_FILE, EVALUATED.dumps({"rings": flat}, separators=(",", ":")))


def read_outline(folder: Path) -> list[list[float]]:
    return _read(folder / _OUTLINE_FILE).get("rings", [])


def _read(path: Path) -> dict[str, Any]:
    return EVALUATED.read(path, dict[str, Any]) if path.is_file() else {}
