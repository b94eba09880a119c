import numpy as np
import pytest
import torch

from pgcidl import create_model
from pgcidl.encoders.encoder import Encoder
from pgcidl.encoders.registry import find_encoder
from pgcidl.models.contract import Bag, Moment
from pgcidl.models.registry import MODELS
from pgcidl.training.two_pass import TwoPass

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NO_GPU)])


def untrained(name, tile_px, device):
    spec = find_encoder(name)
    return Encoder(spec, spec.build(tile_px), tile_px).to(device, torch.float64).train()


def gradients(encoder, head, features, finish=lambda: None):
    encoder.zero_grad()
    head.zero_grad()
    label = torch.tensor([1], device=encoder.device)
    head.loss([Bag(features)], label, Moment(0, 1, 0)).backward()
    finish()
    return torch.cat([p.grad.flatten() for p in (*encoder.parameters(), *head.parameters())])


def random_tiles(count, side):
    rng = np.random.default_rng(0)
    return (rng.random((count, side, side, 3)) * rng.uniform(0, 255, (count, 1, 1, 3))).astype("u1")


def assert_same(found, wanted):
    assert wanted.norm() > 0
    assert (found - wanted).norm() / wanted.norm() < 1e-9


@every_device
@pytest.mark.parametrize("model", MODELS)
def test_two_passes_in_batches_equal_one_plain_pass_over_all_tiles(model, device):
    encoder, tiles = untrained("tiny", 32, device), random_tiles(11, 32)
    encoder.network[3].p = 0  # one batch and several would draw different dropout masks
    head = create_model(model, encoder.width, 2).to(device, torch.float64)
    plain = gradients(encoder, head, encoder(tiles))
    first = TwoPass(encoder, lambda: np.array_split(tiles, 3))
    assert first.features.grad_fn is None
    assert_same(gradients(encoder, head, first.features, first.second_pass), plain)


@every_device
@pytest.mark.parametrize("name", ["tiny", "swin-tiny", "timm:resnet18.a1_in1k"])
def test_both_passes_see_the_same_dropout_stochastic_depth_and_batch_norm(name, device):
    encoder, batches = untrained(name, 64, device), np.array_split(random_tiles(7, 64), 2)
    head = create_model("pgcidl-paper", encoder.width, 2).to(device, torch.float64)
    statistics = [buffer.clone() for buffer in encoder.buffers()]
    first = TwoPass(encoder, lambda: batches)
    torch.rand(5, device=device)  # the head may draw random numbers between the passes
    found = gradients(encoder, head, first.features, first.second_pass)

    torch.manual_seed(first._seed)
    with_graph = torch.cat([encoder(batch) for batch in batches])
    assert_same(found, gradients(encoder, head, with_graph))
    assert all(map(torch.equal, statistics, encoder.buffers()))
    is_random = not torch.equal(TwoPass(encoder, lambda: batches).features, first.features)
    assert is_random == (name != "timm:resnet18.a1_in1k")
