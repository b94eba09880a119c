import weakref

import numpy as np
import pytest
import torch

from pgcidl.compute.cell_coder import CellCoder
from pgcidl.encoders.cells import CellLayout, TileCells

LAYOUT = CellLayout(side=6, places=3, read=None)
TILES, WIDTH, BATCH = 600, 200, 50


def coded(places, order=range(0, TILES, BATCH)):
    coder = CellCoder(LAYOUT, len(places), WIDTH, BATCH)
    for start in order:
        part = torch.tensor(places[start : start + BATCH], dtype=torch.float32)
        coder.add(start, TileCells(part.mean((1, 2)), part, torch.zeros(len(part), 6, 6)))
    return coder.code


def relative_error(places, rows):
    """The error of the cells' evidence, as a share of how much it varies within a tile."""
    wanted = np.einsum("nyxd,rd->nryx", places, rows).repeat(2, 2).repeat(2, 3)
    found = coded(places).evidence(places.mean((1, 2)), rows.astype(np.float32))
    np.testing.assert_allclose(found.mean((2, 3)), wanted.mean((2, 3)), atol=1e-4)
    return (found - wanted).std() / wanted.std((2, 3)).mean()


def tissue(rng, tiles, patterns):
    return rng.normal(size=(tiles, 3, 3, patterns)) @ rng.normal(size=(patterns, WIDTH))


def test_a_later_block_keeps_tissue_that_the_first_never_saw():
    rng = np.random.default_rng(0)
    places = np.concatenate([tissue(rng, 300, 50), tissue(rng, 300, 50)])
    assert relative_error(places, rng.normal(size=(3, WIDTH)) / 10) < 0.02


def test_channels_with_small_values_survive_beside_many_large_ones():
    rng = np.random.default_rng(0)
    places = tissue(rng, TILES, 4) / 1000
    places[..., :100] = rng.normal(size=(TILES, 3, 3, 100))
    places[..., -1] = 0
    rows = rng.normal(size=(3, WIDTH)) * (np.arange(WIDTH) >= 100)
    assert relative_error(places, rows) < 0.05


def test_the_vectors_of_some_tiles_are_close_to_those_that_were_coded():
    places = tissue(np.random.default_rng(0), TILES, 10).astype(np.float32)
    tiles = np.array([TILES - 1, 0, TILES // 2])
    found = coded(places).vectors(places.mean((1, 2)), tiles)
    wanted = places[tiles].transpose(0, 3, 1, 2).repeat(2, 2).repeat(2, 3)
    assert np.linalg.norm(found - wanted) < 0.02 * np.linalg.norm(wanted)


def test_the_order_of_the_batches_does_not_matter():
    rng = np.random.default_rng(0)
    places = rng.normal(size=(TILES, 3, 3, WIDTH))
    in_turn = coded(places)
    shuffled = coded(places, rng.permutation(range(0, TILES, BATCH)).tolist())
    np.testing.assert_array_equal(in_turn.amounts, shuffled.amounts)
    np.testing.assert_array_equal(in_turn.directions, shuffled.directions)


@pytest.mark.parametrize("tiles", [1, BATCH])
def test_blank_tiles_have_even_cells(tiles):
    code = coded(np.ones((tiles, 3, 3, WIDTH)), [0])
    planes = code.evidence(np.ones((tiles, WIDTH)), np.ones((1, WIDTH), np.float32))
    assert (planes == WIDTH).all()


def test_no_more_than_a_block_is_held_in_full():
    coder = CellCoder(LAYOUT, 2000, WIDTH, BATCH)
    given = []
    for start in range(0, 2000, BATCH):
        places = torch.randn(BATCH, 3, 3, WIDTH)
        given.append(weakref.ref(places))
        coder.add(start, TileCells(places[:, 0, 0], places, torch.zeros(BATCH, 6, 6)))
        assert BATCH * sum(held() is not None for held in given) <= coder.code.shape.block_tiles
