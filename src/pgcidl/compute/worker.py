"""Both passes over tiles that this process reads itself."""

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
    """Its `threads` read ahead while the encoder computes."""

    processes = 1

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._chunks: dict[object, int] = {}

    def encode(
        self, encoder: Encoder, tiles: Tiles, view: View = PLAIN, advance: Advance | None = None
    ) -> Tensor:
        """(N, D), without a graph. `advance` hears of the tiles as they are done."""

        def batches() -> Iterator[Pixels]:
            for batch in tile_batches(tiles, encoder.batch_size, self.threads):
                yield batch
                if advance:
                    advance(len(batch))

        return first_pass(encoder, batches(), tiles.coords, view)

    def backpropagate(self, encoder: Encoder, tiles: Tiles, view: View, gradients: Tensor) -> None:
        """Add these tiles' share to the encoder's gradients."""
        batches = tile_batches(tiles, self.chunk(encoder, view), self.threads)
        second_pass(encoder, batches, tiles.coords, view, gradients)

    def read(self, tiles: Tiles) -> Pixels:
        """All at once, (N, P, P, 3), so only for a few."""
        return np.concatenate(list(tile_batches(tiles, _READ_AT_ONCE, self.threads)))

    def chunk(self, encoder: Encoder, view: View) -> int:
        """How many tiles' activations fit in memory."""
        kind = encoder.spec.name, encoder.tile_px, len(encoder.trainable()), view.bfloat16
        if kind not in self._chunks:
            self._chunks[kind] = fitting_chunk(encoder, view, activation_budget(encoder.device))
        return self._chunks[kind]

    def weights_changed(self) -> None:
        """Call this after changing an encoder in place."""
