import os
import shutil

import h5py
import numpy as np
import pytest
from support import LESION, SIDE, scene, tiny_spec, write_slide

from pgcidl._units import Tiling
from pgcidl.compute.runtime import running_on
from pgcidl.encoders.encoder import load_pretrained
from pgcidl.features.extractor import Extractor
from pgcidl.features.file import read_bag
from pgcidl.settings import ComputeSettings
from pgcidl.slides.reader import SlideReader
from pgcidl.slides.tiling import tile_slide


@pytest.fixture
def slide(tmp_path):
    return write_slide(tmp_path / "a.tiff", scene(0, LESION))


@pytest.fixture
def features_of(tmp_path):
    def extract(path, weights=0, mpp=1.0, tile_um=SIDE, tile_px=SIDE):
        with SlideReader(path) as reader:
            tiled = tile_slide(reader, mpp, Tiling(tile_um, tile_px))
        encoder = load_pretrained(tiny_spec(weights), tile_px)
        with running_on(
            ComputeSettings(device="cpu", workers=1, cache=tmp_path / "cache")
        ) as runtime:
            (file,) = Extractor(encoder, runtime).files([tiled], runtime)
        return file.path

    return extract


def test_each_row_is_the_encoders_vector_of_the_tile_at_its_coords(slide, features_of):
    with h5py.File(features_of(slide)) as file:
        features, coords = file["features"][()], file["coords"][()]
    image = scene(0, LESION)
    tiles = np.stack([image[y : y + SIDE, x : x + SIDE] for x, y in coords])
    wanted = load_pretrained(tiny_spec(), SIDE).encode([tiles])
    np.testing.assert_allclose(features, wanted, atol=1e-6)


def test_the_same_content_is_encoded_once_under_any_name(slide, features_of, encoded_tiles):
    first = features_of(slide)
    assert features_of(slide) == first
    assert features_of(shutil.copy(slide, slide.with_name("b.tiff"))) == first
    assert sum(encoded_tiles) == 48


@pytest.mark.parametrize("change", [{"weights": 1}, {"mpp": 0.5}, {"tile_um": 64}, {"tile_px": 16}])
def test_other_weights_or_tiles_are_encoded_again(slide, features_of, change):
    assert features_of(slide, **change) != features_of(slide)


def test_a_changed_slide_is_encoded_again_even_with_its_old_date(slide, features_of):
    before, stat = read_bag(features_of(slide))[0], slide.stat()
    write_slide(slide, scene(1))
    os.utime(slide, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert not np.allclose(read_bag(features_of(slide))[0], before)


def test_a_cut_off_cache_file_is_made_again(slide, features_of):
    path = features_of(slide)
    wanted = read_bag(path)[0]
    path.write_bytes(path.read_bytes()[:3000])
    np.testing.assert_array_equal(read_bag(features_of(slide))[0], wanted)
