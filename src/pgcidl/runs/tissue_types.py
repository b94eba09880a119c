"""What a folder stores of its tissue types: their names, their gallery, and each slide's shares."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pgcidl import formats
from pgcidl._atomic import write_bytes
from pgcidl._csv import as_written, read_csv, write_csv
from pgcidl._errors import PgcidlError
from pgcidl.results.answers import Prediction
from pgcidl.results.slide import SlideResult
from pgcidl.runs import layout

_GALLERY_FILE = "gallery.json"


@dataclass(frozen=True)
class Gallery:
    """The slide of each tile in each type's picture. A type without pixels has none."""

    slides: list[list[str]]


def gallery_picture(folder: Path, number: int) -> Path:
    return folder / layout.TYPES_FOLDER / f"{number}.jpg"


def write_gallery_index(folder: Path, gallery: Gallery) -> None:
    formats.TISSUE_TYPES.write(folder / layout.TYPES_FOLDER / _GALLERY_FILE, vars(gallery))


def read_gallery(folder: Path) -> Gallery | None:
    """The gallery, which a folder has exactly if it has tissue types."""
    path = folder / layout.TYPES_FOLDER / _GALLERY_FILE
    return formats.TISSUE_TYPES.read(path, Gallery) if path.is_file() else None


def read_names(folder: Path) -> list[str]:
    """Each type's name, or "" where users have given none. They may edit it in a spreadsheet."""
    gallery = read_gallery(folder)
    names = dict.fromkeys(map(str, range(1, len(gallery.slides) + 1 if gallery else 0)), "")
    path = folder / layout.TYPE_NAMES_FILE
    if not (names and path.is_file()):
        return list(names.values())
    try:
        rows = read_csv(path, is_edited=True)
        given = [(row["type"].strip(), row["name"]) for row in rows if any(row.values())]
    except (PgcidlError, KeyError):
        given = []
    numbers = [number for number, _ in given]
    if not numbers or len(set(numbers)) < len(numbers) or not names.keys() >= set(numbers):
        raise PgcidlError(
            f"{path} must be a UTF-8 CSV file with the columns type and name, and at most one row "
            f"for each type from 1 to {len(names)}. Mend it, or delete it."
        )
    return [" ".join(name.split()) for name in (names | dict(given)).values()]


def write_names(folder: Path, names: Sequence[str]) -> None:
    write_csv(folder / layout.TYPE_NAMES_FILE, ("type", "name"), enumerate(names, 1))


def start_names(folder: Path, like: Path | None = None) -> None:
    """Give a folder its file of names, with those of the run that its types are `like`."""
    if not (folder / layout.TYPE_NAMES_FILE).exists():
        write_names(folder, (like and read_names(like)) or read_names(folder))


def type_columns(count: int) -> list[str]:
    return [f"type_{number}" for number in range(1, count + 1)]


def write_shares(folder: Path, slides: Mapping[tuple[str, str, str], Sequence[int]]) -> None:
    """Write the shares, from the count of each type's tiles by slide, patient and site."""
    rows = [(*ids, sum(n), *(np.divide(n, sum(n)).tolist())) for ids, n in slides.items()]
    columns = ["slide_id", "patient_id", "site", "tiles", *type_columns(len(rows[0]) - 4)]
    write_csv(folder / layout.TYPE_SHARES_FILE, columns, rows)


def write_type_tables(
    folder: Path, rows: Sequence[Prediction], records: Mapping[str, SlideResult]
) -> None:
    """Write a run's shares and, for a model whose tiles add up, the types' contributions."""
    counts = {}
    added = []
    for row in rows:
        slide = records[row.slide_id] if row.answer else None
        if not (slide and slide.tissue_types):
            continue
        counts[row.slide_id, row.patient_id, row.site] = slide.tissue_types.tiles
        for output, by_type in (slide.tissue_types.contributions or {}).items():
            bias = (slide.bias or {})[output]
            added.append((row.slide_id, output, slide.answer.logits[output], bias, *by_type))
    if counts:
        write_shares(folder, counts)
    if added:
        columns = ["slide_id", "output", "logit", "bias", *type_columns(len(added[0]) - 4)]
        write_csv(folder / layout.TYPE_CONTRIBUTIONS_FILE, columns, added)


def write_vectors(slide_folder: Path, vectors: NDArray[np.float32]) -> None:
    """Store the tiles (N, E) as the types see them. Near ones look alike."""
    limit = np.finfo(np.float16).max
    np.save(content := io.BytesIO(), vectors.clip(-limit, limit).astype(np.float16))
    write_bytes(slide_folder / layout.VECTORS_FILE, content.getbuffer())


def read_vectors(slide_folder: Path) -> NDArray[np.float16]:
    path = slide_folder / layout.VECTORS_FILE
    with as_written(path):
        vectors: NDArray[np.float16] = np.load(path, allow_pickle=False)
    return vectors
