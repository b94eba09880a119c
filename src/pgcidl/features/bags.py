"""One slide's features, whichever tool stored them."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pgcidl._errors import SlideError
from pgcidl._units import OTHER_TOOLS_TILING
from pgcidl.compute.memory import Memory
from pgcidl.encoders.spec import EncoderIdentity
from pgcidl.features.arrays import reporting_damage
from pgcidl.features.file import FeatureHeader, is_own, read_bag, read_header
from pgcidl.features.foreign import Foreign, read_foreign
from pgcidl.features.mapping import Block, state_of
from pgcidl.features.placing import Placed, place_tiles

_OWN = "features"
_BLOCK_BYTES = 500
_FOR_WHOLE_BAGS = 0.9  # of the memory. The rest is for the positions of bags that are mapped.


@dataclass(frozen=True)
class BagArrays:
    """Features (N, D) and, where positions are known, corners and grid cells (N, 2)."""

    features: NDArray[np.float32 | np.float16]
    coords: NDArray[np.int64] | None = None
    cells: NDArray[np.int64] | None = None

    @classmethod
    def of(cls, bag: Foreign, placed: Placed | None) -> "BagArrays":
        return cls(bag.features, *([placed.coords, placed.cells] if placed else []))


@dataclass(frozen=True)
class BagFile:
    """A checked feature file, ours or another tool's.

    `fingerprint` is its slide's hash, or where that is unknown a hash of its features. `mpp` is
    the scale that another tool's positions are converted by.
    """

    path: Path
    header: FeatureHeader
    fingerprint: str
    tool: str = _OWN
    mpp: float | None = None
    is_moved: bool = False
    state: tuple[int, ...] = field(default=(), compare=False)  # of the file, when it was checked

    @classmethod
    def own(cls, path: Path) -> "BagFile":
        state, header = _state(path), read_header(path)
        return cls(path, header, header.slide_sha256, state=state)

    @classmethod
    def checked(cls, path: Path, mpp: float | None, memory: Memory | None = None) -> "BagFile":
        """Open any feature file and check its values, so that a bad one is found early.

        The bag is offered to `memory`. Without one, it will not be used, so our own file is taken
        by its header: its values were checked before they were written.
        """
        if is_own(path):
            found = cls.own(path)
            if memory:
                found.keep(memory)
            return found
        state, bag = _state(path), read_foreign(path)
        placed, (tiles, width) = place_tiles(bag, mpp), bag.features.shape
        header = FeatureHeader(
            encoder=EncoderIdentity.of_other_tool(bag.made_with, width),
            precision="",
            tiling=OTHER_TOOLS_TILING,
            geometry=placed.geometry if placed else None,
            tiles=tiles,
            slide_sha256="",
            source=str(path.absolute()),
            tiles_sha256=hashlib.sha256(placed.coords.tobytes()).hexdigest() if placed else "",
        )
        is_moved = bool(placed and placed.is_moved)
        fingerprint = hashlib.sha256(np.ascontiguousarray(bag.features).data).hexdigest()
        found = cls(path, header, fingerprint, bag.tool, mpp, is_moved, state)
        if memory:
            found._offer(memory, BagArrays.of(bag, placed))
        return found

    @property
    def is_own(self) -> bool:
        return self.tool == _OWN

    def keep(self, memory: Memory) -> BagArrays:
        """Read the arrays, and leave them in `memory` if they fit."""
        self._offer(memory, arrays := self.read(memory))
        return arrays

    def _offer(self, memory: Memory, arrays: BagArrays) -> None:
        """Keep the whole bag or, failing that, its positions and where its features lie."""
        key, positions = (self.path, self.mpp), (arrays.coords, arrays.cells)
        if memory.get(key):
            return
        size = sum(own.nbytes for own in positions if own is not None)
        whole = size + arrays.features.nbytes
        is_kept = memory.offer(key, (arrays.features, *positions), whole, _FOR_WHOLE_BAGS)
        if not is_kept and (block := Block.find(self.path)):
            memory.offer(key, (block, *positions), size + _BLOCK_BYTES)

    def read(self, memory: Memory | None = None) -> BagArrays:
        """The arrays, from `memory` or else from the file. They must not be changed."""
        if kept := memory and memory.get((self.path, self.mpp)):
            features, *positions = kept
            features = features.mapped() if isinstance(features, Block) else features
            if features is not None:
                return BagArrays(features, *positions)
        self._check_unchanged()
        if self.is_own:
            (features, coords), geometry = read_bag(self.path), self.header.geometry
            return BagArrays(features, *([coords, coords // geometry.side_px] if geometry else []))
        bag = read_foreign(self.path)
        return BagArrays.of(bag, place_tiles(bag, self.mpp))

    @property
    def _content(self) -> tuple[object, ...]:
        """All that decides the features' values."""
        header = self.header
        pixels = header.tiles_sha256, header.tiling.tile_px, header.tiling.icc, header.stain
        return self.fingerprint, pixels, header.encoder, header.precision

    def _check_unchanged(self) -> None:
        if _state(self.path) == self.state:
            return
        if BagFile.checked(self.path, self.mpp)._content != self._content:
            cause = f"{self.path.name} was replaced while the command ran."
            raise SlideError("changed", f"{cause} Run it again once the files are final.")


def _state(path: Path) -> tuple[int, ...]:
    with reporting_damage(path):
        return state_of(path.stat())


def precision_of(files: Iterable[BagFile]) -> str:
    """The precisions that these files were made in. Another tool's files state none."""
    return " and ".join(sorted({file.header.precision for file in files}))
