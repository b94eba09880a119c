"""Reading a slide's tiles and running the encoder forward or backward, in one process."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from pgcidl._console import Advance
from pgcidl.compute.hardware import activation_budget, fitting_chunk
from pgcidl.compute.two_pass import PLAIN, View, first_pass, second_pass
from pgcidl.encoders.encoder import Encoder
from pgcidl.slides.pyramid import Pixels
from pgcidl.slides.stream import Tiles, tile_batches

_READ_AT_ONCE = 32


class Worker:
    """Runs both passes over a slide. Its `threads` read tiles ahead while the encoder computes."""

    processes = 1

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._chunks: dict[object, int] = {}

    def encode(
        self, encoder: Encoder, tiles: Tiles, view: View = PLAIN, advance: Advance | None = None
    ) -> Tensor:
        """The tiles' features (N, D), without a graph. `advance` gets each batch's size."""

        def batches() -> Iterator[Pixels]:
            for batch in tile_batches(tiles, encoder.batch_size, self.threads):
                yield batch
                if advance:
                    advance(len(batch))

        return first_pass(encoder, batches(), tiles.coords, view)

    def backpropagate(self, encoder: Encoder, tiles: Tiles, view: View, gradients: Tensor) -> None:
        """Backpropagate these tiles' ∂L/∂z (N, D), adding to the encoder's gradients."""
        batches = tile_batches(tiles, self.chunk(encoder, view), self.threads)
        second_pass(encoder, batches, tiles.coords, view, gradients)

    def read(self, tiles: Tiles) -> Pixels:
        """Read all the tiles' pixels into memory at once, (N, P, P, 3). Meant for a few tiles."""
        return np.concatenate(list(tile_batches(tiles, _READ_AT_ONCE, self.threads)))

    def chunk(self, encoder: Encoder, view: View) -> int:
        """The batch size of the backward pass: how many tiles' activations fit in memory."""
        kind = encoder.spec.name, encoder.tile_px, len(encoder.trainable()), view.bfloat16
        if kind not in self._chunks:
            self._chunks[kind] = fitting_chunk(encoder, view, activation_budget(encoder.device))
        return self._chunks[kind]

    def weights_changed(self) -> None:
        """Call this after changing an encoder in place, so that other ranks get its weights."""
