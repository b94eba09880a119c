import dataclasses

import numpy as np
import pytest
import torch
from support import GPU

from pgcidl import create_model
from pgcidl.compute.hardware import fitting_chunk
from pgcidl.compute.sampling import sample_rows
from pgcidl.compute.two_pass import PLAIN, View, first_pass, second_pass, vectors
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
