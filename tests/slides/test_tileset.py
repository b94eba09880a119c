import dataclasses
import hashlib
import pickle

import numpy as np
import pytest
from PIL import Image
from slides.helpers import (
    TISSUE,
    cells,
    marked,
    tiled,
)
from support import (
    scene,
    write_slide,
)

from pgcidl._units import FIRST_FILTERS, Tiling
from pgcidl.slides.tiling import tile_folder


@pytest.fixture
def slide(tmp_path):
    """7 × 9 whole tiles, which do not fill their last byte."""
    return tiled(write_slide(tmp_path / "a.tiff", scene()[:250, :300]))


def test_layers_counts_and_coords_agree(slide):
    assert {
        name: (layer.shape, layer.dtype) for name, layer in slide.layers.items()
    } == dict.fromkeys(["ink", "tissue", "damage", "kept"], ((7, 9), bool))
    assert marked(slide.layers["kept"]) == cells(1, 1, 9, 7)
    assert slide.coords.tolist() == TISSUE
    assert (len(slide), slide.count("tissue"), slide.count("mask"), slide.damaged) == (48, 48, 0, 0)


def test_the_digest_is_the_one_under_which_features_are_already_cached(slide):
    grid = b"Geometry(width_px=300, height_px=250, mpp=1.0, side_px=32, in_microns=False)32"
    kept = np.packbits(np.pad(np.ones((6, 8), bool), (1, 0))).tobytes()
    assert slide.sha256 == hashlib.sha256(grid + kept).hexdigest()
    assert {tiled(slide.path, mpp).sha256 for mpp in (1, np.float32(1))} == {slide.sha256}


def test_a_layer_costs_about_one_bit_a_tile(slide):
    fine = tiled(slide.path, tiling=Tiling(4.0, 8))
    assert len(pickle.dumps(fine)) - len(pickle.dumps(slide)) < len(fine.layers) * 62 * 75 / 7


def test_the_digest_depends_on_the_kept_tiles_and_on_no_other_layer(slide):
    for name in slide.bits:
        other = dataclasses.replace(slide, bits=slide.bits | {name: b"\x01" * 8})
        assert (other.sha256 != slide.sha256) == (name == "kept")


@pytest.mark.parametrize(
    ("mpp", "tiling", "ran"),
    [
        (1, Tiling(64, 32), {"ink"}),
        (1, Tiling(64, 32, keep_ink=True), set()),
        (1, Tiling(64, 32, keep_blur=True, keep_folds=True), {"ink"}),
        (1, Tiling(64, 32, filters=FIRST_FILTERS), {"ink"}),
    ],
)
def test_left_out_names_the_filters_that_ran_even_if_they_found_nothing(slide, mpp, tiling, ran):
    found = tiled(slide.path, mpp, tiling)
    assert found.left_out.keys() == ran
    assert all(found.left_out[name].runs == "" for name in ran)
    assert "mask" not in found.bits


def test_no_quality_filter_runs_on_a_masked_slide_or_a_tile_folder(slide, tmp_path):
    (tmp_path / "tiles").mkdir()
    mask = tmp_path / "tiles/white.png"
    Image.new("L", (300, 250), 255).save(mask)
    masked = tiled(slide.path, tiling=Tiling(64, 32), mask=mask)
    assert masked.left_out == {}
    assert "mask" in masked.bits
    assert tile_folder(mask.parent, Tiling(64, 32)).left_out == {}
