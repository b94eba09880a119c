"""What a run stores of each slide: its record, its tiles, its outline, and where its files lay."""

import csv
import dataclasses
import io
import json
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from pgcidl import formats
from pgcidl._atomic import write_text
from pgcidl._csv import as_written
from pgcidl._errors import PgcidlError
from pgcidl._units import Geometry
from pgcidl.features.bags import BagFile
from pgcidl.fine.map import FineMap
from pgcidl.formats import ORIGINS
from pgcidl.results.answers import Answer
from pgcidl.results.slide import SlideResult
from pgcidl.runs.layout import OUTLINE_FILE, SLIDE_FILE, TILES_FILE, slide_folder
from pgcidl.runs.run import FinishedRun, Run
from pgcidl.slides.opening import files_of

# The models compute in float32, which has seven digits. Rounding to them moves a column's sum by
# at most 5e-7 of the sum of its sizes, however many tiles there are.
_FLOAT = "{:.7}"
_NOT_FLOATS = dict.fromkeys(("x", "y", "size", "tissue_type"), "int64") | {"factor": "object"}
_ORIGINS_FILE = "origins.json"


class SlideRecords(dict[str, SlideResult]):
    """A run's `slide.json` files, each read when it is first wanted, without its large `vector`."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def __missing__(self, slide_id: str) -> SlideResult:
        self[slide_id] = replace(self.read(slide_id), vector=[])
        return self[slide_id]

    def folder(self, slide_id: str) -> Path:
        return slide_folder(self._run.folder, slide_id)

    def read(self, slide_id: str) -> SlideResult:
        """The whole record, read anew."""

        def answer(stored: Any) -> Answer | None:
            return formats.as_record(stored, self._run.target.answer_type) if stored else None

        def arrange(content: dict[str, Any]) -> dict[str, Any]:
            for factor in dict(content["factors"] or {}).values():
                factor["without"] = answer(factor["without"])
            by_fold = {n: answer(stored) for n, stored in (content.get("by_fold") or {}).items()}
            return content | {"answer": answer(content), "by_fold": by_fold or None}

        return formats.SLIDE.read(self.folder(slide_id) / SLIDE_FILE, SlideResult, arrange)

    def has_map(self, slide_id: str) -> bool:
        return bool(self[slide_id].geometry) and (self.folder(slide_id) / TILES_FILE).is_file()

    def with_tiles(self, slide_id: str) -> SlideResult:
        """As `with_map`, but the tiles need no positions."""
        slide = self[slide_id]
        path = self.folder(slide_id) / TILES_FILE
        if slide.geometry or not path.is_file():
            return self.with_map(slide_id, with_contributions=True)
        with as_written(path):
            return replace(slide, table=read_tiles(path, slide.tiles, has_positions=False))

    def with_map(self, slide_id: str, with_contributions: bool = False) -> SlideResult:
        """The record with its table of tiles, and any fine map."""
        if isinstance(self._run, FinishedRun) and self._run.model.why_no_map:
            raise PgcidlError(self._run.model.why_no_map)
        if not self.has_map(slide_id):
            raise PgcidlError(f"{slide_id} has no map. Predict again with --maps all.")
        slide = self[slide_id]
        fine = FineMap.read(self.folder(slide_id), with_contributions) if slide.fine_px else None
        path = self.folder(slide_id) / TILES_FILE
        with as_written(path):
            slide = replace(slide, table=read_tiles(path, slide.tiles), fine=fine)
            _ = slide.coords, slide.tile_factors  # these raise if a column is missing or wrong
            if not np.isfinite([slide.table[name] for name in slide.measure_names]).all():
                raise ValueError("cells are missing")
        return slide


def write_record(folder: Path, slide: SlideResult) -> None:
    """Write `slide.json`, in which the answer's entries stand beside the others."""
    content = formats.entries(slide)
    del content["table"], content["fine"], content["tile_vectors"], content["answer"]
    if not slide.by_fold:
        del content["by_fold"]
    if not slide.region:
        del content["region"]
    content = {"format": formats.SLIDE.version} | formats.entries(slide.answer) | content
    # An entry a line. Python's `indent` is ten times as slow, and gives each number a line.
    encode = json.JSONEncoder(allow_nan=False, default=formats.entries).encode
    lines = ",\n".join(f'  "{name}": {encode(value)}' for name, value in content.items())
    write_text(folder / SLIDE_FILE, f"{{\n{lines}\n}}\n")


def position_columns(coords: NDArray[np.int64] | None, geometry: Geometry | None) -> dict[str, Any]:
    """The first columns of `tiles.csv`. What is unknown is None."""
    return {
        "x": None if coords is None else coords[:, 0],
        "y": None if coords is None else coords[:, 1],
        "size": geometry and geometry.side_px,
    }


def write_tiles(path: Path, table: pd.DataFrame) -> None:
    """Write the table, which has no text of the user's below its header. None is an empty cell.

    One template for all rows is five times as fast as pandas' writer. It has the text of each
    column that is the same for all tiles, as half of them often are.
    """
    cells = []
    varying = []
    for _, column in table.items():
        values = column.tolist()
        cell = _FLOAT if isinstance(values[0], float) else "{}"
        if values[0] is None:
            cells.append("")
        elif values.count(values[0]) == len(values):
            cells.append(cell.format(values[0]))
        else:
            cells.append(cell)
            varying.append(values)
    template = ",".join(cells) + "\n"
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(table.columns)
    text.writelines(map(template.format, *varying) if varying else [template] * len(table))
    write_text(path, text.getvalue())


def read_tiles(path: Path, tiles: int, has_positions: bool = True) -> pd.DataFrame:
    """Read the table of this many tiles. Call it within `as_written`."""
    kinds: Any = defaultdict(
        lambda: "float64", _NOT_FLOATS if has_positions else {"factor": "object"}
    )
    table = pd.read_csv(path, dtype=kinds)
    # If all rows have a cell too many, pandas takes their first cells as the index.
    if not table.index.equals(pd.RangeIndex(tiles)):
        raise ValueError("it has too few or too many rows or cells")
    return table


def write_outline(folder: Path, outline: BaseGeometry) -> None:
    """Store the outline that was scored, in level-0 pixels: each ring's x, y, x, y and so on."""
    rings = shapely.get_rings(shapely.get_parts(outline))
    flat = [shapely.get_coordinates(ring).round(1).ravel().tolist() for ring in rings]
    text = formats.EVALUATED.dumps({"rings": flat}, separators=(",", ":"))
    write_text(folder / OUTLINE_FILE, text)


def read_outline(folder: Path) -> list[list[float]]:
    path = folder / OUTLINE_FILE
    return formats.EVALUATED.read(path, dict[str, Any])["rings"] if path.is_file() else []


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
    """The model's path, relative to the output folder and then absolute, and each slide's.

    `options` are those of `train`, from which the viewer gives the command that trains again.
    """

    model: list[str]
    slides: dict[str, SlideOrigin]
    options: dict[str, Any] = field(default_factory=dict)


def size_of(slide: Path) -> int:
    return sum(file.stat().st_size for file in files_of(slide))


def write_origins(
    out: Path, model: Path | None, slides: dict[str, SlideOrigin], options: dict[str, Any]
) -> None:
    places = [str(model.resolve())] if model else []
    if model and model.resolve().drive == out.resolve().drive:
        places.insert(0, os.path.relpath(model.resolve(), out.resolve()))
    ORIGINS.write(out / _ORIGINS_FILE, dataclasses.asdict(Origins(places, slides, options)))


def read_origins(out: Path) -> Origins:
    path = out / _ORIGINS_FILE
    if not path.is_file():
        raise PgcidlError(f"{path} is missing. Copy the whole folder again, or predict again.")
    return ORIGINS.read(path, Origins)
