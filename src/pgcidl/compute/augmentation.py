"""Random augmentation and dropout for end-to-end training.

Each tile draws from a generator of its own, so it gets the same draws in any batch or process.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

# Optical densities of haematoxylin, eosin and DAB (Ruifrok and Johnston, 2001).
_STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
_UNMIX = np.linalg.inv(_STAINS)
LOG_GAIN = 0.4
HUE = 0.08
SHIFT = 0.05
BLUR = 0.7
Generators = Sequence[np.random.Generator]


def random_turns(generators: Generators) -> Tensor:
    """Three coin tosses for each tile (B, 3), which reach each of the square's eight symmetries."""
    return torch.tensor(np.stack([rng.random(3) < 0.5 for rng in generators]))


def turned(planes: Tensor, turns: Tensor) -> Tensor:
    """Flip and turn each tile: (B, C, P, P) -> the same."""
    across, down, diagonal = turns.to(planes.device).T[..., None, None, None]
    planes = torch.where(across, planes.flip(3), planes)
    planes = torch.where(down, planes.flip(2), planes)
    return torch.where(diagonal, planes.transpose(2, 3), planes)


def turned_back(planes: Tensor, turns: Tensor) -> Tensor:
    """Undo `turned`."""
    # After a transposition, flipping across is flipping down.
    return turned(planes, torch.where(turns[:, 2:], turns[:, [1, 0, 2]], turns))


def jittered(pixels: Tensor, generators: Generators) -> Tensor:
    """Restain each tile, and blur or sharpen it: (B, 3, P, P) in [0, 1] -> the same."""
    pixels = _restained(pixels, generators)
    amounts = pixels.new_tensor([rng.uniform(-BLUR, BLUR) for rng in generators])
    blurred = functional.avg_pool2d(pixels, 3, 1, 1, count_include_pad=False)
    return pixels.lerp(blurred, amounts[:, None, None, None]).clamp(0, 1)


def _restained(pixels: Tensor, generators: Generators) -> Tensor:
    """Change each stain's amount (Tellez et al., IEEE TMI 2018), and its hue."""
    draws = np.stack([rng.uniform(-1, 1, (5, 3)) for rng in generators])
    gains = np.exp(LOG_GAIN * draws[:, 0, :, None])
    mixing = pixels.new_tensor(_UNMIX @ (gains * (_STAINS + HUE * draws[:, 2:])))
    offset = pixels.new_tensor(SHIFT * draws[:, 1] @ _STAINS)
    density = -pixels.clamp(min=1 / 255).log()
    density = torch.einsum("bchw,bcd->bdhw", density, mixing) + offset[..., None, None]
    return (-density).exp()


@contextmanager
def layer_noise(network: nn.Module, generators: Generators) -> Iterator[None]:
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
