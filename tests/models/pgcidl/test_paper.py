"""The published head against its equations, written again in plain NumPy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import distance
from scipy.special import softmax
from scipy.stats import entropy

from pgcidl import PgcidlError, create_model
from pgcidl.models.bag import Bag
from pgcidl.models.contract import Progress

WIDTH = 10
START = Progress(0, 1, 0.0)
VARIANTS = [
    {},
    {"grouping": "euclidean"},
    {"weighting": "fixed"},
    {"effect": "cosine"},
    {"effect": "hellinger"},
    {"effect": "jensen-shannon"},
]
DIVERGENCES = {
    "kl": entropy,
    "cosine": distance.cosine,
    "hellinger": lambda p, q: np.linalg.norm(np.sqrt(p) - np.sqrt(q)) / np.sqrt(2),
    "jensen-shannon": lambda p, q: distance.jensenshannon(p, q) ** 2,
}


def head(options, classes=3):
    return create_model("pgcidl-paper", WIDTH, classes, options={"rank": 4} | options).double()


def reference_groups(points):
    centred = points - points.mean(0)
    along = centred @ np.linalg.svd(centred)[2][0]
    groups = np.digitize(along, np.linspace(along.min(), along.max(), 4)[1:3])
    while True:
        centres = {k: points[groups == k].mean(0) for k in set(groups)}
        moved = [min(centres, key=lambda k: np.linalg.norm(p - centres[k])) for p in points]
        if list(groups) == moved:
            return [groups == k for k in centres]
        groups = np.array(moved)


def reference(model, z, label, options):
    state = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    a = state.get("metric.matrix", np.eye(WIDTH))
    a = a / np.sqrt((a**2).sum())

    def f(vector):
        return softmax(state["classifier.weight"] @ vector + state["classifier.bias"])

    divergence = DIVERGENCES[options.get("effect", "kl")]
    effects = [(divergence(f(z.mean(0)), f(z[~g].mean(0))), g) for g in reference_groups(z @ a.T)]
    d, groups = zip(*sorted(effects, key=lambda pair: -pair[0]), strict=True)
    w = np.array((0.6, 0.3, 0.1)[: len(d)] if options.get("weighting") == "fixed" else d)
    w /= w.sum()
    final = sum(w_k * z[group].sum(0) for w_k, group in zip(w, groups, strict=True)) / len(z)
    separation = np.linalg.norm(a @ (z[groups[0]].mean(0) - z[~groups[0]].mean(0)))
    return {
        "probabilities": f(final),
        "factors": np.argmax(groups, axis=0),
        "effects": np.pad(d, (0, 3 - len(d))),
        "weights": np.pad(w, (0, 3 - len(w))),
        "scores": z @ state["classifier.weight"].T,
        "loss": -np.log(f(final)[label]) - 0.1 * separation,
    }


@pytest.mark.parametrize("options", VARIANTS, ids=str)
@given(seed=st.integers(0, 10**6), tiles=st.integers(3, 80), classes=st.integers(2, 4))
def test_head_equals_the_equations(options, seed, tiles, classes):
    torch.manual_seed(seed)
    model, z = head(options, classes), 3 * torch.randn(tiles, WIDTH, dtype=torch.float64)
    with torch.no_grad():
        output = model(z)
        found = {
            "probabilities": output.logits.softmax(0),
            "factors": output.grouping.factors,
            "effects": output.grouping.effects,
            "weights": output.grouping.weights,
            "scores": output.scores,
            "loss": model.loss([Bag(z)], torch.tensor([1]), START),
        }
    for name, wanted in reference(model, z.numpy(), 1, options).items():
        np.testing.assert_allclose(found[name], wanted, rtol=1e-6, atol=1e-9, err_msg=name)


@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_gradients_equal_finite_differences(options):
    model = head(options)
    z = (3 * torch.randn(12, WIDTH, dtype=torch.float64)).requires_grad_()

    # gradcheck perturbs its inputs in place, so the model sees the changes to its parameters.
    def loss(z, *parameters):
        return model.loss([Bag(z)], torch.tensor([2]), START)

    assert torch.autograd.gradcheck(loss, (z, *model.parameters()))


def test_only_the_separation_term_trains_the_metric():
    z = torch.randn(30, WIDTH, dtype=torch.float64)
    for gamma in (0, 0.1):
        model = head({"gamma": gamma})
        model.loss([Bag(z)], torch.tensor([0]), START).backward()
        assert bool(model.metric.matrix.grad.any()) == (gamma > 0)


def test_scaling_the_metric_does_not_lower_the_loss():
    model, bags = head({}), [Bag(torch.randn(30, WIDTH, dtype=torch.float64))]
    before = model.loss(bags, torch.tensor([0]), START)
    model.metric.matrix.data *= 1000
    torch.testing.assert_close(model.loss(bags, torch.tensor([0]), START), before)


@pytest.mark.parametrize("options", VARIANTS, ids=str)
@given(seed=st.integers(0, 10**6), tiles=st.integers(1, 30), kinds=st.integers(1, 30))
def test_weights_sum_to_one_and_name_the_factors_in_falling_order(options, seed, tiles, kinds):
    torch.manual_seed(seed)
    z = torch.randn(kinds, WIDTH)[torch.randint(kinds, (tiles,))].requires_grad_()
    model = head(options).float()
    grouping = model(z).grouping
    weights = grouping.weights.tolist()
    assert sum(weights) == pytest.approx(1)
    assert weights == sorted(weights, reverse=True)
    assert all(weights[k] == 0 for k in range(3) if k not in grouping.factors)
    model.loss([Bag(z)], torch.tensor([0]), START).backward()
    assert all(tensor.grad.isfinite().all() for tensor in (z, *model.parameters()))


@pytest.mark.parametrize("options", [v for v in VARIANTS if "weighting" not in v], ids=str)
def test_groups_share_equally_when_no_group_has_an_effect(options):
    model, z = head(options), torch.randn(30, WIDTH, dtype=torch.float64, requires_grad=True)
    model.classifier.weight.data.zero_()
    assert model(z).grouping.weights.tolist() == pytest.approx([1 / 3] * 3)
    model.loss([Bag(z)], torch.tensor([0]), START).backward()
    assert all(tensor.grad.isfinite().all() for tensor in (z, *model.parameters()))


def test_autocast_does_not_round_the_effects():
    model, z = head({}).float(), torch.randn(200, WIDTH)
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = model(z)
    assert torch.equal(under_autocast.grouping.weights, model(z).grouping.weights)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"efect": "kl"}, "has no option 'efect'. Its options are: grouping"),
        ({"effect": "euclid"}, "one of kl, cosine, hellinger, jensen-shannon"),
        ({"rank": 2.5}, "rank cannot be 2.5"),
        ({"gamma": "nan"}, "gamma must be 0 or more"),
        ({"weighting": "fixed", "fixed-weights": "1,2,3"}, "falling order"),
        ({"fixed_weights": "3,2,1"}, "weighting must be fixed"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(PgcidlError, match=message):
        head(options)
