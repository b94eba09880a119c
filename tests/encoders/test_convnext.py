"""These download the real weights once."""

import numpy as np
import pytest
import timm
import torch

from pgcidl import PgcidlError
from pgcidl.encoders.convnext import CONVNEXT_TINY_MID
from pgcidl.encoders.encoder import load_pretrained
from pgcidl.encoders.registry import DEFAULT_ENCODER, find_encoder


@torch.no_grad()
def test_the_preset_is_the_mean_of_each_of_timms_first_three_stages():
    network = timm.create_model("convnext_tiny.fb_in22k", pretrained=True).eval()
    mean, std = (torch.tensor(network.pretrained_cfg[name]) for name in ("mean", "std"))
    tiles = np.random.default_rng(0).integers(0, 256, (2, 96, 96, 3), np.uint8)
    pixels = ((torch.from_numpy(tiles) / 255 - mean) / std).permute(0, 3, 1, 2)
    stages = network.forward_intermediates(pixels, [0, 1, 2], intermediates_only=True)
    wanted = torch.cat([stage.mean((2, 3)) for stage in stages], 1)
    assert wanted.shape == (2, 672)
    found = load_pretrained(CONVNEXT_TINY_MID, 96).encode([tiles])
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_it_is_the_default_encoder():
    assert find_encoder(DEFAULT_ENCODER).repository == CONVNEXT_TINY_MID.repository


@pytest.mark.parametrize("tile_px", [8, 100, 104])
def test_a_size_whose_edges_it_would_cut_off_is_refused(tile_px):
    with pytest.raises(PgcidlError, match="multiple of 16"):
        CONVNEXT_TINY_MID.build(tile_px)
