"""Both passes of the encoder, with their augmentation and their sample of tiles."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import GPU
from timm.layers import DropPath
from torch import nn

from pgcidl import create_model
from pgcidl.compute import two_pass
from pgcidl.compute.two_pass import (
    PLAIN,
    View,
    first_pass,
    fitting_chunk,
    layer_noise,
    sample_rows,
    second_pass,
    vectors,
)
from pgcidl.encoders.encoder import Encoder
from pgcidl.encoders.registry import find_encoder
from pgcidl.models.bag import Bag
from pgcidl.models.contract import Progress
from pgcidl.models.registry import MODELS

every_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param(GPU, marks=pytest.mark.gpu, id="gpu")]
)
RANDOM = View(seed=5, augment=True, noisy_layers=True)


def untrained(name, tile_px, device="cpu", dtype=torch.float64):
    spec = find_encoder(name)
    return Encoder(spec, spec.build(tile_px), tile_px).to(device, dtype).train()


def random_tiles(count, side):
    rng = np.random.default_rng(0)
    tiles = rng.random((count, side, side, 3)) * rng.uniform(0, 255, (count, 1, 1, 3))
    return tiles.astype("u1"), np.stack(np.divmod(np.arange(count), 4), 1) * side


def loss_of(head, features):
    torch.manual_seed(0)  # for the head's dropout
    return head.loss([Bag(features)], torch.tensor([1], device=features.device), Progress(0, 1, 0))


def taken_gradients(module):
    gradients = torch.cat([p.grad.flatten() for p in module.parameters()])
    module.zero_grad()
    return gradients


def error_of(found, wanted):
    assert wanted.norm() > 0
    return float((found - wanted).norm() / wanted.norm())


@every_device
@pytest.mark.parametrize(
    ("name", "model"),
    [
        *(("tiny", model) for model in MODELS),
        ("swin-tiny-mid", "pgcidl"),
        ("timm:resnet18.a1_in1k", "abmil"),
    ],
)
def test_two_passes_in_chunks_equal_plain_backpropagation(name, model, device):
    encoder, (tiles, coords) = untrained(name, 64, device), random_tiles(7, 64)
    head = create_model(model, encoder.width, 2).to(device, torch.float64)
    head.train(model != "dgr-mil")  # in training, each step moves its centres
    statistics = [buffer.clone() for buffer in encoder.buffers()]
    loss_of(head, vectors(encoder, tiles, coords, RANDOM)).backward()
    wanted = taken_gradients(encoder), taken_gradients(head)

    features = first_pass(encoder, np.array_split(tiles, 2), coords, RANDOM).requires_grad_()
    assert features.grad_fn is None
    loss_of(head, features).backward()
    second_pass(encoder, np.array_split(tiles, 3), coords, RANDOM, features.grad)
    assert error_of(taken_gradients(encoder), wanted[0]) < 1e-9
    assert error_of(taken_gradients(head), wanted[1]) < 1e-9
    assert all(map(torch.equal, statistics, encoder.buffers()))
    # The comparison would be empty if nothing had been dropped.
    quiet = first_pass(encoder, [tiles], coords, dataclasses.replace(RANDOM, noisy_layers=False))
    assert (error_of(quiet, features.detach()) > 1e-3) == (not name.startswith("timm"))


def test_a_tiles_random_draws_change_with_the_seed_and_with_its_place():
    encoder, (tiles, coords) = untrained("tiny", 32), random_tiles(4, 32)
    first = vectors(encoder, tiles, coords, RANDOM)
    for other_coords, view in (coords, dataclasses.replace(RANDOM, seed=6)), (coords + 1, RANDOM):
        assert (vectors(encoder, tiles, other_coords, view) != first).any(1).all()


@every_device
def test_the_mean_of_many_sampled_gradients_approaches_the_exact_one(device):
    encoder, (tiles, coords) = untrained("tiny", 32, device), random_tiles(40, 32)
    head = create_model("abmil", encoder.width, 2).to(device, torch.float64)
    features = first_pass(encoder, [tiles], coords, RANDOM).requires_grad_()
    loss_of(head, features * 20).backward()
    second_pass(encoder, [tiles], coords, RANDOM, features.grad)
    exact, rng, samples = taken_gradients(encoder), np.random.default_rng(0), []
    for _ in range(400):
        rows, gradients = sample_rows(features.grad, 4, rng)
        second_pass(encoder, [tiles[rows]], coords[rows], RANDOM, gradients)
        samples.append(taken_gradients(encoder))
    alone = np.mean([error_of(sample, exact) for sample in samples])
    assert error_of(torch.stack(samples).mean(0), exact) < min(0.05, alone / 8)


@every_device
def test_bfloat16_gives_float32_vectors_and_nearly_the_same_gradient(device):
    encoder, (tiles, coords) = untrained("tiny", 32, device, torch.float32), random_tiles(8, 32)
    found = []
    for view in (RANDOM, dataclasses.replace(RANDOM, bfloat16=True)):
        features = first_pass(encoder, [tiles], coords, view)
        second_pass(encoder, [tiles], coords, view, features)
        found.append(taken_gradients(encoder))
    assert features.dtype == torch.float32
    assert 0 < error_of(*found) < 0.03


def test_the_chunk_follows_the_budget_and_the_stages_that_learn():
    encoder = untrained("swin-tiny-mid", 96, dtype=torch.float32)
    # By hand: ten blocks each keep some 16 values for each value of their input, 15 to 20 MB.
    assert [fitting_chunk(encoder, PLAIN, mb * 2**20) for mb in (1, 100, 10_000)] == [1, 4, 32]
    encoder.train_last(1)
    assert fitting_chunk(encoder, PLAIN, 100 * 2**20) > 4


def generators(count):
    return [np.random.default_rng(seed) for seed in range(count)]


def test_tiles_take_all_eight_symmetries_of_the_square_and_can_be_turned_back():
    tile = np.random.default_rng(0).uniform(0.1, 1, (3, 4, 4))
    wanted = [np.rot90(side, turns, (1, 2)) for side in (tile, tile[:, ::-1]) for turns in range(4)]
    tiles = torch.tensor(tile).expand(60, -1, -1, -1)
    turns = two_pass.random_turns(generators(60))
    found = two_pass.turned(tiles, turns)
    matches = np.array([[np.allclose(one, other) for other in wanted] for one in found.numpy()])
    assert matches.any(0).all()
    assert matches.any(1).all()
    assert torch.equal(two_pass.turned_back(found, turns), tiles)


def test_a_stains_gain_changes_its_amount_and_not_its_hue(monkeypatch):
    monkeypatch.setattr(two_pass, "_SHIFT", 0)
    monkeypatch.setattr(two_pass, "_HUE", 0)
    haematoxylin = torch.tensor([0.65, 0.70, 0.29], dtype=torch.float64)
    tiles = (-haematoxylin).exp().view(3, 1, 1).expand(400, 3, 3, 3)
    amounts = -two_pass.jittered(tiles, generators(400))[..., 0, 0].log() / haematoxylin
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


@given(st.lists(st.sampled_from([0, 1e-12, 0.01, 1, 3, 1e6]), min_size=1), st.integers(1, 12))
def test_a_sample_has_the_wanted_size_and_never_a_tile_without_gradient(sizes, draws):
    gradients = torch.tensor(sizes, dtype=torch.float64)[:, None]
    rows, weighted = sample_rows(gradients, draws, np.random.default_rng(0))
    assert len(rows) == len(set(rows)) == min(draws, np.count_nonzero(sizes))
    assert (gradients[rows] > 0).all()
    # In one dimension and of one sign, a sample in proportion to size has no error at all.
    assert float(weighted.sum()) == pytest.approx(sum(sizes))


def test_chances_follow_the_gradients_size_and_a_dominant_tile_is_always_taken():
    gradients, rng = torch.tensor([[100.0], [-1], [2], [3], [-4]]), np.random.default_rng(0)
    taken = np.concatenate([sample_rows(gradients, 2, rng)[0] for _ in range(4000)])
    assert np.bincount(taken) / 4000 == pytest.approx([1, 0.1, 0.2, 0.3, 0.4], abs=0.025)
