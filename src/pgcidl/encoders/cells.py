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

from pgcidl._units import TilePx
from pgcidl.encoders.encoder import Encoder, exact_float32
from pgcidl.encoders.tokens import StageMeans, TokenReader, token_readers

_SMALLEST_CELL_PX = 8  # as the encoder sees it
_LARGEST_CELL_PX = 16
_FEWEST_JOINED_CELLS = 8  # along a tile
# Large tokens are few and come from deep layers, so smoothing leaves much of their noise. At full
# contrast, ResNet-18's cells map tumour worse than its tiles when there are no outlines.
_LARGE_TOKENS_CONTRAST = 0.5
# A network whose last layers cannot take a lone token says so by any of these.
_TRIAL_ERRORS = RuntimeError, AssertionError, AttributeError, IndexError, TypeError, ValueError


class CellLayout(NamedTuple):
    """A tile's cells along a side, and how to read its tokens. `StageMeans` needs no reader.

    Cells are stored in fewer `places` along a side, of which `side` is a multiple.
    """

    side: int
    places: int
    read: TokenReader | None
    contrast: float = 1.0


class TileCells(NamedTuple):
    """Tiles' `vectors` (B, D), their `places` (B, m, m, D) and their cells' `paleness` (B, n, n).

    Only the places' differences from their tile's mean count. Paleness is from 0 to 1.
    """

    vectors: Tensor
    places: Tensor
    paleness: Tensor

    def as_rows(self) -> Tensor:
        """One row for each tile, as processes exchange them."""
        return torch.cat([part.flatten(1) for part in self], 1)

    @classmethod
    def of_rows(cls, rows: Tensor, layout: CellLayout, width: int) -> "TileCells":
        vectors, places, paleness = rows.tensor_split([width, -(layout.side**2)], 1)
        return cls(
            vectors,
            places.unflatten(1, (layout.places, layout.places, width)),
            paleness.unflatten(1, (layout.side, layout.side)),
        )


_LAYOUTS: WeakKeyDictionary[Encoder, CellLayout | None] = WeakKeyDictionary()


def cells_a_side(encoder: Encoder) -> int | None:
    """The number of cells along a tile's side, or None if the encoder has no cells."""
    layout = cell_layout(encoder)
    return layout.side if layout else None


def cell_vectors(encoder: Encoder, pixels: Tensor) -> Tensor:
    """Each cell's vector, of which the tile's is the mean: (B, 3, P, P) in [0, 1] -> (B, D, n, n).

    It is differentiable. Under autocast, the result still has the pixels' type.
    """
    layout = cell_layout(encoder)
    assert layout
    with exact_float32():
        vectors, grids = _tokens(encoder.network, layout, encoder.normalised(pixels))
    cells = torch.cat([_on_cells(grid.to(pixels.dtype), layout.side) for grid in grids], 1)
    if layout.read is None:  # the vector is the mean already
        return cells
    return cells + (vectors.to(pixels.dtype) - cells.mean((2, 3)))[:, :, None, None]


def tile_cells(
    network: nn.Module, layout: CellLayout, pixels: Tensor, normalised: Tensor
) -> TileCells:
    """Run an encoder's `network` once on tiles (B, 3, P, P), whose `pixels` are in [0, 1]."""
    dtype = pixels.dtype  # also under autocast
    vectors, grids = _tokens(network, layout, normalised)
    places = [_on_cells(grid.to(dtype), layout.places).movedim(1, 3) for grid in grids]
    paleness = _averaged(pixels, layout.side).amin(1)
    return TileCells(vectors.to(dtype), torch.cat(places, 3), paleness)


def cell_layout(encoder: Encoder) -> CellLayout | None:
    """How the encoder's tiles divide into cells, or None if they do not."""
    if isinstance(encoder.network, StageMeans):
        side = encoder.tile_px // _SMALLEST_CELL_PX
        return CellLayout(side, _places(side), None)
    if encoder not in _LAYOUTS:
        readers = token_readers(encoder.network, encoder.spec.is_module)
        layouts = (_tried(encoder, read) for read in readers)
        _LAYOUTS[encoder] = next(filter(None, layouts), None)
    return _LAYOUTS[encoder]


@torch.no_grad()
def _tried(encoder: Encoder, read: TokenReader) -> CellLayout | None:
    """The layout, if this reader gives a square of tokens and the network's own vector."""
    shape = 2, 3, encoder.tile_px, encoder.tile_px  # broadcasting could hide a fault with one tile
    tiles = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(encoder.mean)
    with exact_float32(), torch.autocast(encoder.device.type, enabled=False):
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
    contrast = _LARGE_TOKENS_CONTRAST if side > tokens else 1.0
    return CellLayout(side, min(tokens, _places(side)), read, contrast)


def _side(tokens: int, tile_px: TilePx) -> int:
    """A cell is a token, but a large token is split, so that gaps in the tissue can be told."""
    token_px = tile_px // tokens
    if token_px < _SMALLEST_CELL_PX:
        return tile_px // _SMALLEST_CELL_PX
    return tokens * math.ceil(token_px / _LARGEST_CELL_PX)


def _places(side: int) -> int:
    """Maps are smoothed over two cells, so storing the mean of 2 × 2 loses next to nothing."""
    if side % 2 or side < _FEWEST_JOINED_CELLS:
        return side
    return side // 2


def _tokens(network: nn.Module, layout: CellLayout, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The vectors of normalised pixels, and grids of tokens whose widths add up to theirs."""
    if layout.read is None:
        assert isinstance(network, StageMeans)
        return network.with_grids(pixels)
    vectors, grid = layout.read(network, pixels)
    return vectors, [layout.contrast * grid]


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
