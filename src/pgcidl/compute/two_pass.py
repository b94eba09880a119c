"""Encoder gradients for a slide of any size, with the activations of one chunk in memory.

The first pass encodes every tile without a graph. Once the head has given ∂L/∂z, the second pass
encodes all tiles again, or a sample of them, and backpropagates their rows chunk by chunk.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pgcidl.compute.augmentation import jittered, layer_noise, random_turns, turned, turned_back
from pgcidl.encoders.cells import cell_layout, cell_vectors, row_parts, tile_cells
from pgcidl.encoders.encoder import Encoder, exact_convolutions

Batches = Iterable[NDArray[np.uint8]]


@dataclass(frozen=True)
class View:
    """The augmentation, dropout and precision with which one training step encodes one slide.

    A tile's random draws depend only on `seed` and its coordinates, so both passes see it alike.
    With `cells`, a tile gives its cells' vectors (n, n, D), as they lie on the slide. With
    `for_coding`, it gives its row of `TileCells`.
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
    normalised = (pixels - encoder.mean) / encoder.std
    with exact_convolutions():
        return tile_cells(encoder.network, layout, pixels, normalised).as_rows()


def _shape_of_tile(encoder: Encoder, view: View) -> list[int]:
    """The shape of what one tile gives in this view."""
    layout = cell_layout(encoder) if view.cells or view.for_coding else None
    if layout is None:
        return [encoder.width]
    if view.cells:
        return [layout.side, layout.side, encoder.width]
    return [sum(row_parts(layout, encoder.width))]


@torch.no_grad()
def first_pass(encoder: Encoder, batches: Batches, coords: NDArray[np.int64], view: View) -> Tensor:
    """Encode all tiles without a graph, giving (N, ..., D).

    The result is allocated once: many small results between large activations would pin the heap.
    """
    features = encoder.mean.new_empty(len(coords), *_shape_of_tile(encoder, view))
    start = 0
    for tiles in batches:
        rows = slice(start, start := start + len(tiles))
        features[rows] = vectors(encoder, tiles, coords[rows], view)
    return features


def second_pass(
    encoder: Encoder, batches: Batches, coords: NDArray[np.int64], view: View, gradients: Tensor
) -> None:
    """Backpropagate `gradients`, these tiles' ∂L/∂z (N, D), adding to the encoder's gradients."""
    start = 0
    for tiles in batches:
        rows = slice(start, start := start + len(tiles))
        vectors(encoder, tiles, coords[rows], view).backward(gradients[rows])
