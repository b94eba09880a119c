"""One folder's tissue types in the viewer: their legend, their names, and tiles that look alike."""

import functools
import threading
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from pgcidl._errors import PgcidlError
from pgcidl._names import counted, some_of
from pgcidl.reporting.style import TYPE_COLOURS
from pgcidl.results.answers import OK
from pgcidl.runs.tissue_types import read_gallery, read_names, write_names
from pgcidl.viewer.catalogue import Viewed
from pgcidl.viewer.similar import SimilarTiles

_NEIGHBOURHOOD_TILES = 2
_REMEMBERED_SLIDES = 16  # those of one search


@dataclass(frozen=True)
class NameChange:
    name: Annotated[str, Field(max_length=200)]


class ViewedTypes:
    """The types of a run or an exploration. `count` is 0 if it has none."""

    def __init__(self, viewed: Viewed) -> None:
        self._viewed = viewed
        gallery = read_gallery(viewed.folder)
        self.count = len(gallery.slides) if gallery else 0
        patients = {name: row.patient for name, row in viewed.rows.items() if row.status == OK}
        self.similar = SimilarTiles(viewed.folder, patients)
        self.squares = functools.lru_cache(_REMEMBERED_SLIDES)(self._read_squares)
        self._naming = threading.Lock()

    def legend(self) -> dict[str, Any] | None:
        """The types' colours and present names. A damaged file of names costs only the names."""
        if not self.count:
            return None
        colours = TYPE_COLOURS[: self.count]
        try:
            return {"colours": colours, "names": read_names(self._viewed.folder)}
        except (PgcidlError, OSError) as error:
            return {"colours": colours, "names": [""] * self.count, "problem": str(error)}

    def rename(self, number: int, name: str) -> None:
        """Store one type's name. The others stay as the file has them now."""
        if not 1 <= number <= self.count:
            raise LookupError
        with self._naming:
            names = read_names(self._viewed.folder)
            names[number - 1] = " ".join(name.split())
            write_names(self._viewed.folder, names)

    def like(self, slide_id: str, row: int) -> tuple[list[tuple[str, int]], str]:
        """The tiles most like this one, each as a slide's id and a row, and what was searched."""
        found = self.similar.like(slide_id, row, lambda: self._neighbours(slide_id, row))
        among = f"{found.searched_tiles:,} tiles of {counted(found.searched_slides, 'slide')}"
        note = f"Of other patients, nearest first, among {among}."
        if not self._viewed.rows[slide_id].patient_id:
            note = f"Of other slides, nearest first, among {among}."
        if found.is_same_patient:
            note = f"No other patient has a map, so these are this one's, among {among}."
        if found.damaged:
            note += f" The vectors of {some_of(found.damaged)} are damaged, and are passed over."
        return found.tiles, note

    def _neighbours(self, slide_id: str, row: int) -> NDArray[np.bool_]:
        squares = self.squares(slide_id)
        steps = np.abs(squares[:, :2] - squares[row, :2]).max(1) / squares[row, 2]
        return np.asarray(steps <= _NEIGHBOURHOOD_TILES)

    def _read_squares(self, slide_id: str) -> NDArray[np.int64]:
        """Each tile's x, y and side."""
        return self._viewed.tiles(slide_id)[["x", "y", "size"]].to_numpy()
