"""The record of `pgcidl explore`: `explore.json`."""

from dataclasses import dataclass
from pathlib import Path

from pgcidl import formats
from pgcidl._notices import Notice
from pgcidl._units import Geometry
from pgcidl.dataset.survey import Survey
from pgcidl.runs.layout import EXPLORE_FILE


@dataclass(frozen=True)
class ExploredSlide:
    """A slide with the count of each type's `tiles`. It has a map if it has a `geometry`."""

    patient_id: str
    site: str
    label: str
    geometry: Geometry | None
    tiles: list[int]


@dataclass(frozen=True, kw_only=True)
class Explored:
    """`digest` covers the inputs and their features. `failed` has a message for each such slide."""

    digest: str
    features: str
    version: str
    slides: dict[str, ExploredSlide]
    failed: dict[str, str]
    survey: Survey
    notices: tuple[Notice, ...]

    @staticmethod
    def read(folder: Path) -> "Explored | None":
        path = folder / EXPLORE_FILE
        return formats.EXPLORE.read(path, Explored) if path.is_file() else None

    def write(self, folder: Path) -> None:
        formats.EXPLORE.write(folder / EXPLORE_FILE, formats.entries(self))
