"""The tiles of a cohort that look most like a given one."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from pgcidl._csv import as_written
from pgcidl._errors import PgcidlError
from pgcidl.runs.layout import VECTORS_FILE, slide_folder
from pgcidl.runs.tissue_types import read_vectors

Vectors = NDArray[np.float16]

HELD_BYTES = 2**29  # four million tiles
_SHOWN = 12


@dataclass(frozen=True)
class Found:
    """The most similar `tiles`, nearest first, as a slide's id and a row of its `tiles.csv`.

    The rest tells what was searched. `damaged` has the slides whose vectors could not be used.
    """

    tiles: list[tuple[str, int]]
    searched_tiles: int
    searched_slides: int
    is_same_patient: bool
    damaged: list[str]


class SimilarTiles:
    """An exact search of a folder's tile vectors. `patients` has each slide's patient."""

    def __init__(self, folder: Path, patients: Mapping[str, str]) -> None:
        self._folder = folder
        self._patients = patients
        self._held: dict[str, Vectors] = {}

    def load_ahead(self, free_bytes: int) -> None:
        """Hold as many slides' vectors as fit. Each search reads the others anew."""
        for slide_id in self._patients:
            with suppress(PgcidlError, OSError):  # a search names it
                vectors = self._vectors(slide_id)
                free_bytes -= vectors.nbytes
                if free_bytes < 0:
                    return
                self._held[slide_id] = vectors

    def like(self, slide_id: str, row: int, neighbours: Callable[[], NDArray[np.bool_]]) -> Found:
        """Other patients' tiles, one of each as far as there are patients.

        Only if there is no other patient are they the same one's, without the tile's `neighbours`.
        """
        query = self._vectors(slide_id)[row].astype(np.float32)

        def distances(name: str) -> NDArray[np.float32]:
            found = _squared_distances(self._vectors(name), query)
            if name == slide_id:
                is_close = neighbours()
                with as_written(slide_folder(self._folder, name) / VECTORS_FILE):
                    found[is_close] = np.inf
            return found

        patient = self._patients[slide_id]
        others = [name for name, its in self._patients.items() if its != patient]
        nearest, tiles, damaged = self._scan(others, distances)
        is_same_patient = not nearest
        if is_same_patient:
            same = [name for name, its in self._patients.items() if its == patient]
            nearest, tiles, also_damaged = self._scan(same, distances)
            damaged += also_damaged
        slides = self._spread(nearest)
        candidates = []
        for place, name in enumerate(slides):
            found = distances(name)
            count = min(len(found), math.ceil((_SHOWN - place) / len(slides)))
            rows = np.argpartition(found, count - 1)[:count].tolist()
            candidates += [(found[at], name, at) for at in rows if np.isfinite(found[at])]
        best = [(name, at) for _, name, at in sorted(candidates)]
        return Found(best, tiles, len(nearest), is_same_patient, damaged)

    def _scan(
        self, slide_ids: list[str], distances: Callable[[str], NDArray[np.float32]]
    ) -> tuple[dict[str, float], int, list[str]]:
        """Each slide's least distance, the count of their tiles, and the damaged slides."""
        nearest = {}
        tiles = 0
        damaged = []
        for slide_id in slide_ids:
            try:
                found = distances(slide_id)
                least = float(found.min())
            except FileNotFoundError:  # it has no map
                continue
            except (PgcidlError, OSError, ValueError):
                least = math.nan
            if math.isnan(least):
                damaged.append(slide_id)
            else:
                nearest[slide_id] = least
                tiles += len(found)
        return nearest, tiles, damaged

    def _spread(self, nearest: Mapping[str, float]) -> list[str]:
        """The nearest slides. No patient has a second one before all have had their first."""
        taken: Counter[str] = Counter()
        turns = {}
        for slide_id in sorted(nearest, key=nearest.__getitem__):
            turns[slide_id] = taken[self._patients[slide_id]]
            taken[self._patients[slide_id]] += 1
        return sorted(turns, key=turns.__getitem__)[:_SHOWN]

    def _vectors(self, slide_id: str) -> Vectors:
        if slide_id in self._held:
            return self._held[slide_id]
        folder = slide_folder(self._folder, slide_id)
        vectors = read_vectors(folder)
        with as_written(folder / VECTORS_FILE):
            if vectors.ndim != 2 or vectors.dtype != np.float16:
                raise ValueError("it is no table of 16-bit floats")
        return vectors


def _squared_distances(vectors: Vectors, query: NDArray[np.float32]) -> NDArray[np.float32]:
    differences = torch.from_numpy(vectors).float().numpy()  # faster than NumPy's conversion
    differences -= query
    distances: NDArray[np.float32] = np.einsum("ij,ij->i", differences, differences)
    return distances
