"""A tile's vector, cell by cell. It is the mean of its cells', so linear evidence splits exactly.

A cell's vector is the tile's, plus its token's difference from the tile's mean token. Where the
tile's vector is that mean, a cell's is simply its token. Large tokens count at half contrast.
"""

import math
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.encoders.encoder import Encoder, exact_convolutions
from pgcidl.encoders.stages import StageMeans
from pgcidl.encoders.tokens import TokenReader, token_readers

_SMALLEST_CELL_PX, _LARGEST_CELL_PX = 8, 16  # as the encoder sees them
# Large tokens are few and come from deep layers, so smoothing leaves much of their noise. At full
# contrast, ResNet-18's cells map tumour worse than its tiles when there are no outlines.
_LARGE_TOKENS_CONTRAST = 0.5
# A network whose last layers cannot take a lone token says so by any of these.
_TRIAL_ERRORS = RuntimeError, AssertionError, AttributeError, IndexError, TypeError, ValueError


class _Layout(NamedTuple):
    """A tile's cells along a side, and how to read its tokens. `StageMeans` needs no reader."""

    side: int
    read: TokenReader | None
    contrast: float = 1.0


_LAYOUTS: WeakKeyDictionary[Encoder, _Layout | None] = WeakKeyDictionary()


def cells_a_side(encoder: Encoder) -> int | None:
    """The number of cells along a tile's side, or None if the encoder has no cells."""
    layout = _layout(encoder)
    return layout.side if layout else None


def cell_vectors(encoder: Encoder, pixels: Tensor) -> Tensor:
    """Each cell's vector, of which the tile's is the mean: (B, 3, P, P) in [0, 1] -> (B, D, n, n).

    It is differentiable. Under autocast, the result still has the pixels' type.
    """
    layout = _layout(encoder)
    assert layout
    normalised = (pixels - encoder.mean) / encoder.std
    with exact_convolutions():
        if layout.read is None:
            assert isinstance(encoder.network, StageMeans)
            stages = encoder.network.tokens(normalised)
            return torch.cat([_on_cells(own.to(pixels.dtype), layout.side) for own in stages], 1)
        vectors, grid = layout.read(encoder.network, normalised)
    cells = _on_cells(grid.to(pixels.dtype), layout.side)
    return _around(vectors.to(pixels.dtype), layout.contrast * cells)


class CellEvidence(nn.Module):
    """A network that gives a tile's vector, and after it R + 1 planes of its n × n cells.

    The planes are the cells' products with `rows` (R, D), and their darkest colour from 0 to 1.
    """

    rows: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, encoder: Encoder, rows: Tensor) -> None:
        super().__init__()
        layout = _layout(encoder)
        assert layout
        self.network = encoder.network
        self.side, self._read, self._contrast = layout
        for name, tensor in {"rows": rows, "mean": encoder.mean, "std": encoder.std}.items():
            self.register_buffer(name, tensor.to(encoder.mean))

    def forward(self, pixels: Tensor) -> Tensor:
        vectors, evidence = self._of_tokens(pixels) if self._read else self._of_stages(pixels)
        with torch.autocast(pixels.device.type, enabled=False):
            colours = _averaged(pixels * self.std + self.mean, self.side)
            return torch.cat([vectors, evidence.flatten(1), colours.amin(1).flatten(1)], 1)

    def _of_stages(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        assert isinstance(self.network, StageMeans)
        stages = self.network.tokens(pixels)
        with torch.autocast(pixels.device.type, enabled=False):
            means = [tokens.mean((1, 2), dtype=pixels.dtype) for tokens in stages]
            parts = zip(stages, self.rows.split([mean.shape[1] for mean in means], 1), strict=True)
            planes = [_on_cells(own.to(rows.dtype) @ rows.T, self.side) for own, rows in parts]
            return torch.cat(means, 1), torch.stack(planes).sum(0)

    def _of_tokens(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        assert self._read
        vectors, grid = (part.to(pixels.dtype) for part in self._read(self.network, pixels))
        with torch.autocast(pixels.device.type, enabled=False):
            planes = _on_cells(grid @ self.rows.T, self.side)
            return vectors, _around(vectors @ self.rows.T, self._contrast * planes)


def _layout(encoder: Encoder) -> _Layout | None:
    if isinstance(encoder.network, StageMeans):
        return _Layout(encoder.tile_px // _SMALLEST_CELL_PX, None)
    if encoder not in _LAYOUTS:
        readers = token_readers(encoder.network, encoder.spec.is_module)
        _LAYOUTS[encoder] = next(filter(None, (_tried(encoder, read) for read in readers)), None)
    return _LAYOUTS[encoder]


@torch.no_grad()
def _tried(encoder: Encoder, read: TokenReader) -> _Layout | None:
    """The layout, if this reader gives a square of tokens and the network's own vector."""
    shape = 2, 3, encoder.tile_px, encoder.tile_px  # broadcasting could hide a fault with one tile
    tiles = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(encoder.mean)
    with exact_convolutions(), torch.autocast(encoder.device.type, enabled=False):
        wanted = encoder.network(tiles)
        try:
            vectors, grid = read(encoder.network, tiles)
        except _TRIAL_ERRORS:
            return None
    tokens = grid.shape[1]
    if tokens < 2 or grid.shape != (len(tiles), tokens, tokens, encoder.width):
        return None
    if vectors.shape != wanted.shape or not torch.allclose(vectors, wanted, 1e-3, 1e-4):
        return None
    side = _side(tokens, encoder.tile_px)
    return _Layout(side, read, _LARGE_TOKENS_CONTRAST if side > tokens else 1.0)


def _side(tokens: int, tile_px: int) -> int:
    """A cell is a token, but a large token is split, so that gaps in the tissue can be told."""
    token_px = tile_px // tokens
    if token_px < _SMALLEST_CELL_PX:
        return tile_px // _SMALLEST_CELL_PX
    return tokens * math.ceil(token_px / _LARGEST_CELL_PX)


def _around(centres: Tensor, cells: Tensor) -> Tensor:
    """Shift each tile's `cells` (B, K, n, n) so that their mean is its `centres` (B, K)."""
    return cells + (centres - cells.mean((2, 3)))[:, :, None, None]


def _on_cells(tokens: Tensor, side: int) -> Tensor:
    """Average smaller tokens and repeat larger ones: (B, h, w, K) -> (B, K, side, side)."""
    planes = tokens.permute(0, 3, 1, 2)
    if planes.shape[-1] >= side:
        return _averaged(planes, side)
    return functional.interpolate(planes, side)


def _averaged(planes: Tensor, side: int) -> Tensor:
    if planes.shape[-1] % side:
        return functional.adaptive_avg_pool2d(planes, side)
    return functional.avg_pool2d(planes, planes.shape[-1] // side)
