"""These download the real weights once."""

import copy

import numpy as np
import pytest
import timm
import torch

from pgcidl import PgcidlError
from pgcidl.encoders.encoder import load_pretrained
from pgcidl.encoders.registry import DEFAULT_ENCODER, find_encoder

CONVNEXT_TINY_MID = find_encoder("convnext-tiny-mid")
SWIN_TINY = find_encoder("swin-tiny")
SWIN_TINY_MID = find_encoder("swin-tiny-mid")
SWIN_TINY_SHORT = find_encoder("swin-tiny-short")
REPOSITORY = SWIN_TINY.repository


@pytest.fixture(scope="module")
def at_96():
    return load_pretrained(SWIN_TINY, 96)


@pytest.fixture(scope="module")
def at_224():
    return load_pretrained(SWIN_TINY, 224)


def test_converted_weights_give_what_transformers_gives(at_224):
    from transformers import AutoImageProcessor, SwinModel

    tiles = np.random.default_rng(0).integers(0, 256, (2, 28, 28, 3), np.uint8)
    tiles = tiles.repeat(8, 1).repeat(8, 2)
    pixels = AutoImageProcessor.from_pretrained(REPOSITORY)(list(tiles), return_tensors="pt")
    with torch.no_grad():
        wanted = SwinModel.from_pretrained(REPOSITORY).eval()(**pixels).pooler_output
    torch.testing.assert_close(at_224.encode([tiles]), wanted, atol=1e-4, rtol=1e-4)


def test_the_mid_preset_is_the_mean_of_each_of_the_first_three_stages(at_96):
    tiles = [np.random.default_rng(0).integers(0, 256, (2, 96, 96, 3), np.uint8)]
    pixels = (torch.from_numpy(tiles[0]).permute(0, 3, 1, 2) / 255 - at_96.mean) / at_96.std
    with torch.no_grad():
        stages = at_96.network.forward_intermediates(pixels, 4, intermediates_only=True)[:3]
    wanted = torch.cat([stage.mean((2, 3)) for stage in stages], 1)
    assert wanted.shape == (2, 672)
    torch.testing.assert_close(load_pretrained(SWIN_TINY_MID, 96).encode(tiles), wanted)


def test_the_short_preset_stops_after_the_second_block_of_the_third_stage(at_96):
    tiles = [np.random.default_rng(0).integers(0, 256, (2, 96, 96, 3), np.uint8)]
    whole, short = copy.deepcopy(at_96), load_pretrained(SWIN_TINY_SHORT, 96)
    first, second, third, _ = whole.network.layers
    means = []
    for layer in (first, second, third.blocks[1]):
        layer.register_forward_hook(lambda _, __, grid: means.append(grid.mean((1, 2))))
    with torch.no_grad():
        whole.network((whole.pixels(tiles[0]) - whole.mean) / whole.std)
    torch.testing.assert_close(short.encode(tiles), torch.cat(means, 1))


def test_the_papers_size(at_96):
    assert sum(parameter.numel() for parameter in at_96.parameters()) == 27_499_482
    assert at_96.width == 768
    assert {block.window_size for stage in at_96.network.layers for block in stage.blocks} == {
        (3, 3)
    }


def test_a_small_window_has_the_position_biases_of_a_corner_of_the_large_one(at_96, at_224):
    corner = [7 * row + column for row in range(3) for column in range(3)]
    for small, large in zip(at_96.network.layers, at_224.network.layers, strict=True):
        wanted = large.blocks[0].attn._get_rel_pos_bias()[..., corner, :][..., corner]
        assert torch.equal(small.blocks[0].attn._get_rel_pos_bias(), wanted)


@pytest.mark.parametrize("tile_px", [32, 100])
def test_a_size_that_swin_cannot_take_is_refused(tile_px):
    with pytest.raises(PgcidlError, match="multiple of 32"):
        load_pretrained(SWIN_TINY, tile_px)


def test_a_local_folder_with_missing_or_damaged_weights_is_named(tmp_path):
    with pytest.raises(PgcidlError, match=r"has no model\.safetensors"):
        load_pretrained(SWIN_TINY, 96, tmp_path)
    (tmp_path / "model.safetensors").write_text("junk")
    with pytest.raises(PgcidlError, match="Check the weights file"):
        load_pretrained(SWIN_TINY, 96, tmp_path)


@torch.no_grad()
def test_convnext_is_the_mean_of_each_of_timms_first_three_stages():
    network = timm.create_model("convnext_tiny.fb_in22k", pretrained=True).eval()
    mean, std = (torch.tensor(network.pretrained_cfg[name]) for name in ("mean", "std"))
    tiles = np.random.default_rng(0).integers(0, 256, (2, 96, 96, 3), np.uint8)
    pixels = ((torch.from_numpy(tiles) / 255 - mean) / std).permute(0, 3, 1, 2)
    stages = network.forward_intermediates(pixels, [0, 1, 2], intermediates_only=True)
    wanted = torch.cat([stage.mean((2, 3)) for stage in stages], 1)
    assert wanted.shape == (2, 672)
    found = load_pretrained(CONVNEXT_TINY_MID, 96).encode([tiles])
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_convnext_is_the_default_encoder():
    assert find_encoder(DEFAULT_ENCODER).repository == CONVNEXT_TINY_MID.repository


@pytest.mark.parametrize("tile_px", [8, 100, 104])
def test_a_size_whose_edges_convnext_would_cut_off_is_refused(tile_px):
    with pytest.raises(PgcidlError, match="multiple of 16"):
        CONVNEXT_TINY_MID.build(tile_px)
