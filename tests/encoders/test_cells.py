"""The networks here have random weights."""

import numpy as np
import pytest
import torch

from pgcidl.encoders.cells import CellEvidence, cell_vectors
from pgcidl.encoders.encoder import Encoder
from pgcidl.encoders.registry import PRESETS

TILE_PX, CELL_PX = 96, 8
SIDE = TILE_PX // CELL_PX
TILES = np.random.default_rng(0).integers(0, 256, (2, TILE_PX, TILE_PX, 3), np.uint8)


@pytest.fixture(scope="module", params=["convnext-tiny-mid", "swin-tiny-short"])
def encoder(request):
    spec = PRESETS[request.param]
    return Encoder(spec, spec.build(TILE_PX), TILE_PX).eval()


def test_the_mean_of_the_cells_is_the_tiles_vector(encoder):
    cells = cell_vectors(encoder, encoder.pixels(TILES))
    assert cells.shape == (2, encoder.width, SIDE, SIDE)
    torch.testing.assert_close(cells.mean((2, 3)), encoder.encode([TILES]), atol=1e-4, rtol=1e-4)


def test_a_change_shows_most_in_the_cell_where_it_is(encoder):
    changed = TILES.copy()
    changed[:, CELL_PX : 2 * CELL_PX, 4 * CELL_PX : 5 * CELL_PX] = 0
    before, after = (cell_vectors(encoder, encoder.pixels(tiles)) for tiles in (TILES, changed))
    moved = (after - before).norm(dim=1).mean(0)
    assert np.unravel_index(int(moved.argmax()), moved.shape) == (1, 4)


@torch.no_grad()
def test_the_planes_of_evidence_are_the_cells_products_with_the_rows(encoder):
    rows = torch.randn(2, encoder.width)
    pixels = encoder.pixels(TILES)
    output = CellEvidence(encoder, rows)((pixels - encoder.mean) / encoder.std)
    vectors, planes = output.tensor_split([encoder.width], 1)
    cells = cell_vectors(encoder, pixels)
    wanted = torch.einsum("rd,bdyx->bryx", rows, cells)
    torch.testing.assert_close(planes.view(2, 3, SIDE, SIDE)[:, :2], wanted, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(vectors, cells.mean((2, 3)), atol=1e-4, rtol=1e-4)
