"""What must hold for every model in the registry."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from pgcidl import PgcidlError, create_model, list_models
from pgcidl.models.contract import Bag, Moment
from pgcidl.models.registry import ALIASES, MODELS

WIDTH = 16
every_model = pytest.mark.parametrize("name", MODELS)
any_bag = given(seed=st.integers(0, 10**6), tiles=st.integers(1, 120))


def model_and_bag(name, seed, tiles):
    torch.manual_seed(seed)
    return create_model(name, WIDTH, 3).eval(), 2 * torch.randn(tiles, WIDTH)


@every_model
@any_bag
def test_tile_order_does_not_matter(name, seed, tiles):
    model, bag = model_and_bag(name, seed, tiles)
    order = torch.randperm(tiles)
    plain, shuffled = model(bag), model(bag[order])
    torch.testing.assert_close(shuffled.logits, plain.logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(shuffled.scores, plain.scores[order])
    if plain.grouping:
        assert torch.equal(shuffled.grouping.factors, plain.grouping.factors[order])


@every_model
@any_bag
def test_bias_plus_contributions_is_the_logit(name, seed, tiles):
    model, bag = model_and_bag(name, seed, tiles)
    output = model(bag)
    assert output.logits.shape == (3,)
    torch.testing.assert_close(output.bias + output.contributions.sum(0), output.logits)


@every_model
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(1, WIDTH),
        lambda: torch.randn(2, WIDTH),
        lambda: torch.randn(3, WIDTH),
        lambda: torch.randn(1, WIDTH).repeat(50, 1),
        lambda: torch.zeros(5, WIDTH),
        lambda: 1e4 * torch.randn(20, WIDTH),
    ],
    ids=["one", "two", "three", "identical", "zeros", "huge"],
)
def test_degenerate_bags_give_finite_values_and_gradients(name, make):
    model, bag = create_model(name, WIDTH, 2), make().requires_grad_()
    output = model(bag)
    model.loss([Bag(bag)], torch.tensor([1]), Moment(0, 1, 0)).backward()
    gradients = [tensor.grad for tensor in (bag, *model.parameters())]
    for tensor in (output.logits, output.scores, output.contributions, *gradients):
        assert tensor.isfinite().all()


@every_model
@pytest.mark.parametrize("shape", [(0, WIDTH), (4, WIDTH + 1), (1, 4, WIDTH)])
def test_a_bag_of_the_wrong_shape_is_refused(name, shape):
    with pytest.raises(ValueError, match=r"must have shape \(N, 16\)"):
        create_model(name, WIDTH, 2)(torch.zeros(shape))


@pytest.mark.parametrize(
    ("name", "classes", "count"), [("abmil", 2, 449_759), ("abmil", 3, 450_260), ("mean", 2, 1538)]
)
def test_parameter_counts(name, classes, count):
    assert sum(p.numel() for p in create_model(name, 768, classes).parameters()) == count


def test_abmil_equals_its_equations():
    model, bag = model_and_bag("abmil", 0, 9)
    w1, b1, w2, b2, w3, b3, w4, b4 = (p.detach().numpy() for p in model.parameters())
    hidden = np.maximum(bag.numpy() @ w1.T + b1, 0)
    attention = softmax((np.tanh(hidden @ w2.T + b2) @ w3.T + b3)[:, 0])
    with torch.no_grad():
        output = model(bag)
    np.testing.assert_allclose(output.scores[:, 0], attention, atol=1e-6)
    np.testing.assert_allclose(output.logits, w4 @ (attention @ hidden) + b4, atol=1e-5)


def test_an_alias_builds_its_model_and_an_unknown_name_lists_the_choices():
    assert type(create_model("pgcidl", WIDTH, 2)) is MODELS[ALIASES["pgcidl"]]
    with pytest.raises(PgcidlError, match=", ".join(list_models())):
        create_model("clam", WIDTH, 2)


@every_model
@pytest.mark.parametrize("tiles", [7, 400_000])
def test_the_smallest_and_largest_real_bags_give_finite_outputs(name, tiles):
    model, bag = model_and_bag(name, 0, tiles)
    numbers = torch.arange(tiles)
    with torch.no_grad():
        output = model(bag, torch.stack([numbers % 700, numbers // 700], 1))
    assert output.logits.isfinite().all()
    assert output.scores.isfinite().sum() == 3 * tiles
