"""Encoder gradients for a slide of any size, with the activations of one chunk in memory.

The first pass encodes every tile without a graph. Once the head has given ∂L/∂z, the second pass
encodes all tiles again, or a sample of them, and backpropagates their rows chunk by chunk.
Each tile draws its augmentation and dropout from its own generator, so it gets the same draws in
both passes, and in any batch or process.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.encoders.cells import cell_layout, cell_vectors, tile_cells
from pgcidl.encoders.encoder import Encoder, exact_float32

Batches = Iterable[NDArray[np.uint8]]
Generators = Sequence[np.random.Generator]

# Optical densities of haematoxylin, eosin and DAB (Ruifrok and Johnston, 2001).
_STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
_UNMIX = np.linalg.inv(_STAINS)
_LOG_GAIN = 0.4
_HUE = 0.08
_SHIFT = 0.05
_BLUR = 0.7
_MIN_DRAWS = 32
_TILES_A_DRAW = 100


@dataclass(frozen=True)
class View:
    """The augmentation, dropout and precision with which one training step encodes one slide.

    A tile's generator is seeded with `seed` and its coordinates. With `cells`, a tile gives its
    cells' vectors (n, n, D) as they lie on the slide, and with `for_coding` its row of `TileCells`.
    """

    seed: int = 0
    augment: bool = False
    noisy_layers: bool = False
    bfloat16: bool = False
    cells: bool = False
    for_coding: bool = False


PLAIN = View()


def vectors(
    encoder: Encoder, tiles: NDArray[np.uint8], coords: NDArray[np.int64], view: View
) -> Tensor:
    """Encode one batch as `view` says: tiles (B, P, P, 3) and coords (B, 2) -> (B, ..., D)."""
    if view == PLAIN:
        return encoder(tiles)
    generators = [np.random.default_rng([view.seed, x, y]) for x, y in coords.tolist()]
    pixels = encoder.pixels(tiles)
    turns = torch.zeros(len(tiles), 3, dtype=torch.bool)
    if view.augment:
        turns = random_turns(generators)
        pixels = jittered(turned(pixels, turns), generators)
    with (
        layer_noise(encoder, generators) if view.noisy_layers else nullcontext(),
        torch.autocast(encoder.device.type, torch.bfloat16, enabled=view.bfloat16),
    ):
        if view.cells:
            return turned_back(cell_vectors(encoder, pixels), turns).movedim(1, 3)
        if view.for_coding:
            return _rows_for_coding(encoder, pixels)
        return encoder.embed(pixels).to(pixels.dtype)


def _rows_for_coding(encoder: Encoder, pixels: Tensor) -> Tensor:
    layout = cell_layout(encoder)
    assert layout
    normalised = encoder.normalised(pixels)
    with exact_float32():
        return tile_cells(encoder.network, layout, pixels, normalised).as_rows()


@torch.no_grad()
def first_pass(encoder: Encoder, batches: Batches, coords: NDArray[np.int64], view: View) -> Tensor:
    """Encode all tiles without a graph, giving (N, ..., D).

    The result is allocated once: many small results between large activations would pin the heap.
    """
    features = encoder.mean.new_empty(0)  # a rank's share may have no tiles
    start = 0
    for tiles in batches:
        rows = slice(start, start + len(tiles))
        found = vectors(encoder, tiles, coords[rows], view)
        if not start:
            features = features.new_empty(len(coords), *found.shape[1:])
        features[rows] = found
        start = rows.stop
    return features


@exact_float32()
def second_pass(
    encoder: Encoder, batches: Batches, coords: NDArray[np.int64], view: View, gradients: Tensor
) -> None:
    """Backpropagate `gradients`, these tiles' ∂L/∂z (N, D), adding to the encoder's gradients."""
    start = 0
    for tiles in batches:
        rows = slice(start, start + len(tiles))
        vectors(encoder, tiles, coords[rows], view).backward(gradients[rows])
        start = rows.stop


def fitting_chunk(encoder: Encoder, view: View, budget: int) -> int:
    """The most tiles, as a power of two, whose graph fits in `budget` bytes."""

    def bytes_for(count: int) -> int:
        tiles = np.zeros((count, encoder.tile_px, encoder.tile_px, 3), np.uint8)
        return graph_bytes(lambda: vectors(encoder, tiles, np.zeros((count, 2), np.int64), view))

    tile_bytes = bytes_for(2) - bytes_for(1)
    tiles = min(encoder.batch_size, max(1, budget // max(1, tile_bytes)))
    return 2 ** int(math.log2(tiles))


def graph_bytes(job: Callable[[], object]) -> int:
    """The bytes of the tensors that autograd saves for a backward pass while `job` runs."""
    storages = {}

    def note(tensor: Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda packed: packed):
        job()
    return sum(storage.nbytes() for storage in storages.values())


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
    amounts = pixels.new_tensor([rng.uniform(-_BLUR, _BLUR) for rng in generators])
    blurred = functional.avg_pool2d(pixels, 3, 1, 1, count_include_pad=False)
    return pixels.lerp(blurred, amounts[:, None, None, None]).clamp(0, 1)


def _restained(pixels: Tensor, generators: Generators) -> Tensor:
    """Change each stain's amount (Tellez et al., IEEE TMI 2018), and its hue."""
    draws = np.stack([rng.uniform(-1, 1, (5, 3)) for rng in generators])
    gains = np.exp(_LOG_GAIN * draws[:, 0, :, None])
    mixing = pixels.new_tensor(_UNMIX @ (gains * (_STAINS + _HUE * draws[:, 2:])))
    offset = pixels.new_tensor(_SHIFT * draws[:, 1] @ _STAINS)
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


def draws_for(tiles: int) -> int:
    """How many tiles to sample. A large slide gets more, as its first pass costs far more."""
    return min(tiles, max(_MIN_DRAWS, tiles // _TILES_A_DRAW))


def sample_rows(
    gradients: Tensor, draws: int, rng: np.random.Generator
) -> tuple[NDArray[np.int64], Tensor]:
    """Sample at most `draws` rows of ∂L/∂z (N, D), and return their indices and scaled values.

    Each is divided by its probability, so the sum is unbiased. With as many draws as tiles this is
    exact.
    """
    rows, chances = draw_rows(gradients.norm(dim=1), draws, rng)
    return rows, gradients[rows] / chances[:, None]


def draw_rows(
    sizes: Tensor, draws: int, rng: np.random.Generator
) -> tuple[NDArray[np.int64], Tensor]:
    """Draw at most `draws` rows in proportion to `sizes` (N,). Return them and their probabilities.

    Evenly spaced points on the running total of the probabilities take no tile twice, and spread
    the draws over the slide.
    """
    chances = _chances(sizes.cpu().double().numpy(), draws)
    points_passed = np.floor(np.cumsum(chances) + rng.random())
    rows = np.flatnonzero(np.diff(points_passed, prepend=0))
    return rows, sizes.new_tensor(chances[rows])


def _chances(sizes: NDArray[np.float64], draws: int) -> NDArray[np.float64]:
    """Each row's probability: in proportion to `sizes` but at most 1, with a sum of `draws`."""
    if np.count_nonzero(sizes) <= draws:
        return (sizes > 0).astype(np.float64)
    falling = np.sort(sizes)[::-1]
    # Entry k is the factor that is left for the others if the k largest are taken for certain.
    factors = (draws - np.arange(draws)) / np.cumsum(falling[::-1])[::-1][:draws]
    return np.minimum(1, sizes * factors.max())
