"""Random augmentation and dropout for end-to-end training.

Each tile draws from a generator of its own, so it gets the same draws in any batch or process.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

# Optical densities of haematoxylin, eosin and DAB (Ruifrok and Johnston, 2001).
_STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
_UNMIX = np.linalg.inv(_STAINS)
GAIN, SHIFT = 0.1, 0.02


def augmented(pixels: Tensor, generators: Sequence[np.random.Generator]) -> Tensor:
    """Flip, turn and stain-jitter each tile: (B, 3, P, P) in [0, 1] -> the same."""
    return _restained(_turned(pixels, generators), generators)


def _turned(pixels: Tensor, generators: Sequence[np.random.Generator]) -> Tensor:
    """Flip and turn each tile. Three coin tosses reach each of the square's eight symmetries."""
    tosses = torch.tensor(np.stack([rng.random(3) < 0.5 for rng in generators]))
    across, down, diagonal = tosses.to(pixels.device).T[..., None, None, None]
    pixels = torch.where(across, pixels.flip(3), pixels)
    pixels = torch.where(down, pixels.flip(2), pixels)
    return torch.where(diagonal, pixels.transpose(2, 3), pixels)


def _restained(pixels: Tensor, generators: Sequence[np.random.Generator]) -> Tensor:
    """Scale and shift the amount of each stain (Tellez et al., IEEE TMI 2018)."""
    gains, shifts = np.stack([rng.uniform(-1, 1, (2, 3)) for rng in generators], 1)
    mixing = pixels.new_tensor(_UNMIX @ ((1 + GAIN * gains)[:, :, None] * _STAINS))
    offset = pixels.new_tensor(SHIFT * shifts @ _STAINS)
    density = -pixels.clamp(min=1 / 255).log()
    density = torch.einsum("bchw,bcd->bdhw", density, mixing) + offset[..., None, None]
    return (-density).exp().clamp(max=1)


@contextmanager
def layer_noise(network: nn.Module, generators: Sequence[np.random.Generator]) -> Iterator[None]:
    """Apply stochastic depth and dropout to one batch, with a generator for each of its tiles.

    The network stays in evaluation mode. So batch-norm statistics are frozen, and no layer draws a
    random number that could not be drawn again.
    """
    from timm.layers import DropPath

    def drop(share: float, whole: bool, layer: nn.Module, _: object, output: Tensor) -> Tensor:
        by_tile = output.reshape(len(generators), -1)
        draws = np.stack([rng.random(1 if whole else by_tile.shape[1]) for rng in generators])
        return (by_tile * output.new_tensor((draws >= share) / (1 - share))).view(output.shape)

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
