"""Reading a slide's tiles and running the encoder forward or backward, in one process."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pgcidl._console import Advance
from pgcidl.compute.hardware import activation_budget, fitting_chunk
from pgcidl.compute.two_pass import PLAIN, View, first_pass, second_pass
from pgcidl.encoders.encoder import Encoder
from pgcidl.slides.pyramid import Pixels
from pgcidl.slides.stream import Tiles, batch_reader, tile_batches


@dataclass(frozen=True, eq=False)
class HeldTiles:
    """A few tiles' `pixels` (N, P, P, 3), of any slides. `coords` (N, 2) only tell them apart."""

    pixels: Pixels
    coords: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.coords)

    def __getitem__(self, rows: slice) -> "HeldTiles":
        return HeldTiles(self.pixels[rows], self.coords[rows])


AnyTiles = Tiles | HeldTiles


class Worker:
    """Runs both passes over a slide. Its `threads` read tiles ahead while the encoder computes."""

    processes = 1

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._chunks: dict[object, int] = {}

    def encode(
        self, encoder: Encoder, tiles: AnyTiles, view: View = PLAIN, advance: Advance | None = None
    ) -> Tensor:
        """The tiles' features (N, D), without a graph. `advance` gets each batch's size."""

        def batches() -> Iterator[Pixels]:
            for batch in self._batches(tiles, encoder.batch_size):
                yield batch
                if advance:
                    advance(len(batch))

        return first_pass(encoder, batches(), tiles.coords, view)

    def backpropagate(
        self, encoder: Encoder, tiles: AnyTiles, view: View, gradients: Tensor
    ) -> None:
        """Backpropagate these tiles' ∂L/∂z (N, D), adding to the encoder's gradients."""
        batches = self._batches(tiles, self.chunk(encoder, view))
        second_pass(encoder, batches, tiles.coords, view, gradients)

    def read(self, parts: Sequence[Tiles]) -> HeldTiles:
        """Read a few tiles of each of several slides into memory, so that they make one batch."""
        with ThreadPoolExecutor(self.threads) as pool:
            pixels = np.concatenate(list(pool.map(_pixels_of, parts)))
        numbers = np.arange(len(pixels))
        return HeldTiles(pixels, np.stack([numbers, numbers], 1))

    def chunk(self, encoder: Encoder, view: View) -> int:
        """The batch size of the backward pass: how many tiles' activations fit in memory."""
        kind = encoder.spec.name, encoder.tile_px, len(encoder.trainable()), view.bfloat16
        if kind not in self._chunks:
            self._chunks[kind] = fitting_chunk(encoder, view, activation_budget(encoder.device))
        return self._chunks[kind]

    def weights_changed(self) -> None:
        """Call this after changing an encoder in place, so that other ranks get its weights."""

    def _batches(self, tiles: AnyTiles, size: int) -> Iterator[Pixels]:
        if isinstance(tiles, HeldTiles):
            return (tiles.pixels[start : start + size] for start in range(0, len(tiles), size))
        return tile_batches(tiles, size, self.threads)


def _pixels_of(tiles: Tiles) -> Pixels:
    with batch_reader(tiles) as read:
        return read(slice(None))
