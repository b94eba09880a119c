"""Exact encoder gradients for a slide of any size, with the activations of one batch in memory.

The first pass encodes every tile without a graph. Once the head has given ∂L/∂z, the second pass
encodes each batch again and backpropagates that batch's rows.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from pgcidl.encoders.encoder import Encoder


class TwoPass:
    """`features` (N, D) is a leaf: run `backward` on a loss of it, then call `second_pass`."""

    def __init__(
        self, encoder: Encoder, batches: Callable[[], Iterable[NDArray[np.uint8]]]
    ) -> None:
        self._encoder, self._batches = encoder, batches
        self._seed = int(torch.randint(2**62, ()))
        with seeded(self._seed, encoder.device):
            self.features = encoder.encode(batches()).requires_grad_()

    def second_pass(self) -> None:
        """Add the slide's share to the encoder's gradients."""
        if self.features.grad is None:
            return
        start = 0
        # The same seed and the same batches replay the first pass's stochastic depth.
        with seeded(self._seed, self._encoder.device):
            for tiles in self._batches():
                self._encoder(tiles).backward(self.features.grad[start : start + len(tiles)])
                start += len(tiles)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Draw PyTorch's random numbers from `seed`, and leave the caller's stream as it was."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield
