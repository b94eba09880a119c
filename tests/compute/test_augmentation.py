import numpy as np
import pytest
import torch
from timm.layers import DropPath
from torch import nn

from pgcidl.compute import augmentation
from pgcidl.compute.augmentation import layer_noise


def generators(count):
    return [np.random.default_rng(seed) for seed in range(count)]


def test_tiles_take_all_eight_symmetries_of_the_square_and_can_be_turned_back():
    tile = np.random.default_rng(0).uniform(0.1, 1, (3, 4, 4))
    wanted = [np.rot90(side, turns, (1, 2)) for side in (tile, tile[:, ::-1]) for turns in range(4)]
    tiles = torch.tensor(tile).expand(60, -1, -1, -1)
    turns = augmentation.random_turns(generators(60))
    found = augmentation.turned(tiles, turns)
    matches = np.array([[np.allclose(one, other) for other in wanted] for one in found.numpy()])
    assert matches.any(0).all()
    assert matches.any(1).all()
    assert torch.equal(augmentation.turned_back(found, turns), tiles)


def test_a_stains_gain_changes_its_amount_and_not_its_hue(monkeypatch):
    monkeypatch.setattr(augmentation, "SHIFT", 0)
    monkeypatch.setattr(augmentation, "HUE", 0)
    haematoxylin = torch.tensor([0.65, 0.70, 0.29], dtype=torch.float64)
    tiles = (-haematoxylin).exp().view(3, 1, 1).expand(400, 3, 3, 3)
    amounts = -augmentation.jittered(tiles, generators(400))[..., 0, 0].log() / haematoxylin
    torch.testing.assert_close(amounts, amounts[:, :1].expand(-1, 3))
    assert [amounts.min(), amounts.max()] == pytest.approx(np.exp([-0.4, 0.4]), abs=0.02)


@pytest.mark.parametrize(("layer", "whole"), [(DropPath(0.25), True), (nn.Dropout(0.25), False)])
def test_layers_drop_as_they_would_in_training_mode(layer, whole):
    ones = torch.ones(1000, 3, 5)
    with layer_noise(layer.eval(), generators(1000)):
        found = layer(ones)
    assert torch.equal(layer(ones), ones)
    torch.testing.assert_close(found.unique(), layer.train()(ones).unique())
    assert float(found.mean()) == pytest.approx(1, abs=0.05)
    assert bool((found == found[:, :1, :1]).all()) == whole
