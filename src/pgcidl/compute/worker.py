"""Reading a slide's tiles and running the encoder forward or backward, in one process."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pgcidl._console import Advance, quietly
from pgcidl._errors import SlideError
from pgcidl.compute.devices import activation_budget
from pgcidl.compute.pipeline import Encoded, Pipeline
from pgcidl.compute.two_pass import PLAIN, View, first_pass, fitting_chunk, second_pass
from pgcidl.encoders.cells import CellLayout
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
EncodeSlides = Callable[
    [Iterable[Tiles], Advance, CellLayout | None], Generator[Encoded | SlideError, None, None]
]


class Worker:
    """Runs both passes over a slide. Its `threads` read tiles ahead while the encoder computes."""

    processes = 1

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._chunks: dict[object, int] = {}

    def pipeline(
        self, encoder: Encoder, devices: Sequence[torch.device], precision: str
    ) -> EncodeSlides:
        """A function that encodes whole slides with a frozen encoder, as `Pipeline.encode` does."""
        return Pipeline(encoder, devices, precision, self.threads).encode

    def encode(
        self, encoder: Encoder, tiles: AnyTiles, view: View = PLAIN, advance: Advance = quietly
    ) -> Tensor:
        """The tiles' features (N, D), without a graph. `advance` gets each batch's size."""

        def batches() -> Iterator[Pixels]:
            for batch in self._batches(tiles, encoder.batch_size):
                yield batch
                advance(len(batch))

        return first_pass(encoder, batches(), tiles.coords, view)

    def backpropagate(
        self, encoder: Encoder, tiles: AnyTiles, view: View, gradients: Tensor
    ) -> None:
        """Backpropagate these tiles' ∂L/∂z (N, D), adding to the encoder's gradients."""
        batches = self._batches(tiles, self._chunk(encoder, view))
        second_pass(encoder, batches, tiles.coords, view, gradients)

    def read(self, parts: Sequence[Tiles]) -> HeldTiles:
        """Read a few tiles of each of several slides into memory, so that they make one batch."""
        with ThreadPoolExecutor(self.threads) as pool:
            pixels = np.concatenate(list(pool.map(_pixels_of, parts)))
        numbers = np.arange(len(pixels))
        return HeldTiles(pixels, np.stack([numbers, numbers], 1))

    def seconds_a_tile(
        self, encoder: Encoder, tiles: Tiles, one_pass: Callable[[Tiles], object], batches: int
    ) -> float:
        """Time a pass of the encoder over some batches of these tiles."""
        one_pass(tiles[: self.processes])  # a first call loads kernels and fits the chunk
        trial = tiles[: batches * encoder.batch_size * self.processes]
        started = time.perf_counter()
        one_pass(trial)
        if encoder.device.type == "cuda":
            torch.cuda.synchronize(encoder.device)
        return (time.perf_counter() - started) / len(trial)

    def weights_changed(self) -> None:
        """Call this after changing an encoder in place, so that other ranks get its weights."""

    def _chunk(self, encoder: Encoder, view: View) -> int:
        """The batch size of the backward pass: how many tiles' activations fit in memory."""
        kind = encoder.spec.name, encoder.tile_px, len(encoder.trainable()), view.bfloat16
        if kind not in self._chunks:
            self._chunks[kind] = fitting_chunk(encoder, view, activation_budget(encoder.device))
        return self._chunks[kind]

    def _batches(self, tiles: AnyTiles, size: int) -> Iterator[Pixels]:
        if isinstance(tiles, HeldTiles):
            return (tiles.pixels[start : start + size] for start in range(0, len(tiles), size))
        return tile_batches(tiles, size, self.threads)


def _pixels_of(tiles: Tiles) -> Pixels:
    with batch_reader(tiles) as read:
        return read(slice(None))
