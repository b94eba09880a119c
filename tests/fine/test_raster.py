import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pgcidl._units import Geometry
from pgcidl.fine.raster import tile_raster


@given(st.integers(0, 10**6), st.integers(1, 30), st.sampled_from([1, 7, 30]))
def test_each_pixel_has_a_tile_that_covers_it_if_any_does(seed, side, step):
    coords = np.random.default_rng(seed).integers(0, (90, 60), (25, 2)) // step * step
    numbers = tile_raster(Geometry(90, 60, 1.0, side, False), coords, 90)
    offsets = np.stack(np.meshgrid(np.arange(90), np.arange(60)), -1)[:, :, None] - coords
    covers = ((offsets >= 0) & (offsets < side)).all(-1)
    assert ((numbers >= 0) == covers.any(-1)).all()
    assert np.take_along_axis(covers, numbers[..., None], -1)[numbers >= 0].all()


def test_a_tile_smaller_than_a_pixel_is_still_drawn():
    coords = np.array([[0, 0], [99_990, 49_990]])
    numbers = tile_raster(Geometry(100_000, 50_000, 1.0, 10, False), coords, 100)
    assert (numbers.shape, numbers[0, 0], numbers[-1, -1]) == ((50, 100), 0, 1)
    assert (numbers >= 0).sum() == 2
