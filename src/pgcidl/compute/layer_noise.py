"""Stochastic depth and dropout that belong to a tile, whatever batch or process it is in.

The network stays in evaluation mode. So batch-norm statistics are frozen, and no layer draws a
random number that could not be drawn again.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
from torch import Tensor, nn


@contextmanager
def layer_noise(network: nn.Module, generators: Sequence[np.random.Generator]) -> Iterator[None]:
    """For one batch, with a generator for each of its tiles."""
    from timm.layers import DropPath

    def drop(rate: float, whole: bool, layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
        by_tile = output.reshape(len(generators), -1)
        draws = np.stack([rng.random(1 if whole else by_tile.shape[1]) for rng in generators])
        return (by_tile * output.new_tensor((draws >= rate) / (1 - rate))).view(output.shape)

    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, DropPath) and layer.drop_prob:
                hook = partial(drop, layer.drop_prob, True)
            elif isinstance(layer, nn.Dropout) and layer.p:
                hook = partial(drop, layer.p, False)
            else:
                continue
            hooks.enter_context(layer.register_forward_hook(hook))
        yield
