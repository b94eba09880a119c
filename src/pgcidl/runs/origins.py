"""`origins.json`: where an output folder's model, slides and features lay when it was written."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pgcidl._errors import PgcidlError
from pgcidl.features.bags import BagFile
from pgcidl.formats import ORIGINS
from pgcidl.slides.opening import files_of

_ORIGINS_FILE = "origins.json"


@dataclass(frozen=True)
class SlideOrigin:
    """A slide's path and size in bytes, and its feature file for each fold that predicted it.

    `mpp` is the scale that another tool's positions were converted by.
    """

    path: str | None
    size: int | None
    features: dict[int, str]
    mpp: float | None

    @classmethod
    def of(cls, slide: Path | None, files: Mapping[int, BagFile]) -> "SlideOrigin":
        first = next(iter(files.values()))
        last_known = first.header.source if first.is_own else None
        return cls(
            path=str(slide.absolute()) if slide else last_known,
            size=size_of(slide) if slide else None,
            features={fold: str(file.path.absolute()) for fold, file in files.items()},
            mpp=first.mpp,
        )


@dataclass(frozen=True)
class Origins:
    """The model's path, relative to the output folder and then absolute, and each slide's."""

    model: list[str]
    slides: dict[str, SlideOrigin]


def size_of(slide: Path) -> int:
    return sum(file.stat().st_size for file in files_of(slide))


def write_origins(out: Path, model: Path, slides: dict[str, SlideOrigin]) -> None:
    places = [str(model := model.resolve())]
    if model.drive == out.resolve().drive:
        places.insert(0, os.path.relpath(model, out.resolve()))
    ORIGINS.write(out / _ORIGINS_FILE, dataclasses.asdict(Origins(places, slides)))


def read_origins(out: Path) -> Origins:
    if not (path := out / _ORIGINS_FILE).is_file():
        raise PgcidlError(f"{path} is missing. Copy the whole folder again, or predict again.")
    return ORIGINS.read(path, Origins)
