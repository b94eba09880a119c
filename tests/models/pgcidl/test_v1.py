from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import fractional_matrix_power
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

from pgcidl.models.bag import Bag
from pgcidl.models.classifier import Classifier
from pgcidl.models.contract import Progress, Task
from pgcidl.models.ensemble import Ensemble
from pgcidl.models.pgcidl.anchored_grouping import anchored_two_means, factors_of
from pgcidl.models.pgcidl.smoothing import Smoother
from pgcidl.models.registry import build_model
from pgcidl.targets.classes import Classes
from pgcidl.training.head import HeadTrainer

GRID = torch.cartesian_prod(torch.arange(10), torch.arange(10))
any_slide = given(seed=st.integers(0, 10**6), tiles=st.integers(1, 100))


def head(classes=2, normal=0, smoothing="on"):
    return build_model("pgcidl-v1", Task(8, classes, normal), {"smoothing": smoothing})


def random_slide(seed, tiles):
    torch.manual_seed(seed)
    return 4 * torch.randn(tiles, 8), GRID[torch.randperm(100)[:tiles]] - 3


def dense_kernel(cells):
    squared = cdist(cells, cells, "sqeuclidean")
    kernel = np.exp(-squared / (2 * 0.9**2)) * (squared <= 5)
    return kernel / np.linalg.norm(kernel, axis=1, keepdims=True)


@any_slide
@torch.no_grad()
def test_the_logit_is_the_odds_of_the_drawn_groups_and_nothing_else(seed, tiles):
    (z, cells), model = random_slide(seed, tiles), head()
    model.bias.fill_(-0.2)
    output = model(z, cells)
    smoothed, factors = dense_kernel(cells) @ z.numpy(), output.grouping.factors.numpy()
    means = np.array([smoothed[factors == k].mean(0) for k in np.unique(factors)])
    shares = np.unique(factors, return_counts=True)[1] / tiles
    log_odds = np.log(shares) + means @ model.classifier.weight[0].numpy() - 2
    weights = np.exp(log_odds - logsumexp(log_odds))
    np.testing.assert_allclose(output.logits, [0, logsumexp(log_odds)], atol=1e-4)
    np.testing.assert_allclose(output.grouping.weights[np.unique(factors)], weights, atol=1e-5)
    np.testing.assert_allclose(output.vector, weights @ means, atol=1e-3)


@pytest.mark.parametrize(("classes", "normal"), [(2, 1), (3, 1), (3, None)])
@any_slide
def test_with_coordinates_order_does_not_matter_and_contributions_add_up(
    classes, normal, seed, tiles
):
    (z, cells), model = random_slide(seed, tiles), head(classes, normal)
    order = torch.randperm(tiles)
    output, shuffled = model(z, cells), model(z[order], cells[order])
    assert torch.equal(shuffled.grouping.factors, output.grouping.factors[order])
    torch.testing.assert_close(shuffled.logits, output.logits)
    torch.testing.assert_close(output.bias + output.contributions.sum(0), output.logits)
    assert output.grouping.weights.sum().item() == pytest.approx(1)


def test_gradients_equal_finite_differences():
    (z, cells), model = random_slide(0, 12), head(3).double()

    def loss(z, *parameters):
        return model.loss([Bag(z, cells)], torch.tensor([1]), Progress(0, 1, 0))

    assert torch.autograd.gradcheck(loss, (z.double().requires_grad_(), *model.parameters()))


@pytest.mark.parametrize("tiles", [1, 3, 60])
@torch.no_grad()
def test_evidence_is_measured_after_whitening_by_the_training_tiles(tiles):
    model, z = head(smoothing="off"), torch.randn(2 * tiles, 8) @ torch.randn(8, 8)
    model.prepare([(Bag(z[:tiles]), 0), (Bag(z[tiles:]), 1)])
    moment = np.einsum("ni,nj->ij", z.double(), z.double()) / len(z)
    whitened = z.numpy() @ fractional_matrix_power(np.eye(8) + moment / 2, -0.5).real
    wanted = whitened @ model.classifier.weight.numpy().T
    np.testing.assert_allclose(model(z).evidence.values, wanted, atol=1e-4)


@given(seed=st.integers(0, 10**6))
def test_the_cut_is_that_of_an_exhaustive_two_means(seed):
    values = np.sort(np.random.default_rng(seed).exponential(size=30))[::-1].copy()
    best = min(range(1, 30), key=lambda n: values[:n].var() * n + values[n:].var() * (30 - n))
    wanted = (values[:best].mean() + values[best:].mean()) / 2
    assert anchored_two_means(values) == pytest.approx(wanted)


@pytest.mark.parametrize("smoothed", [False, True])
def test_normal_tissue_has_no_tumour_group_and_a_slide_of_tumour_is_all_tumour(smoothed):
    scores = torch.randn(100).clamp(max=2.5)
    assert (factors_of(scores, smoothed=smoothed) > 0).all()
    assert (factors_of(scores + 12, smoothed=smoothed) == 0).all()


def test_many_raised_tiles_are_tumour_though_none_is_extreme_unless_smoothed():
    scores = torch.tensor([2.5] * 20 + [0.0] * 80)
    assert factors_of(scores, smoothed=False).tolist() == [0] * 20 + [2] * 80
    assert factors_of(scores, smoothed=True).tolist() == [1] * 20 + [2] * 80
    assert factors_of(scores[18:], smoothed=False).tolist() == [1] * 2 + [2] * 80


@pytest.mark.parametrize("lesion", [[44, 45], [44, 45, 54], [0, 1]])
def test_smoothing_does_not_erase_a_lesion_of_two_or_three_tiles(lesion):
    scores = torch.zeros(100, 1)
    scores[lesion] = 3.5
    factors = factors_of(Smoother(GRID, torch.float32)(scores)[:, 0], smoothed=True)
    assert (factors[lesion] == 0).all()
    assert (factors == 0).sum() <= len(lesion) + 1  # the corner of an L is filled


@torch.no_grad()
def test_several_models_make_one_grouping_that_gives_their_joint_logit():
    models, bag = [Classifier(head()) for _ in range(3)], Bag(*random_slide(0, 100))
    joint = Ensemble(models, [bag] * 3).explain()
    evidence = np.mean([model(bag).evidence.values[:, 0] for model in models], axis=0)
    groups = [joint.factor_map.factors == k for k in np.unique(joint.factor_map.factors)]
    odds = sum(group.mean() * np.exp(evidence[group].mean()) for group in groups)
    assert joint.logits[1] == pytest.approx(np.log(odds), abs=1e-5)
    np.testing.assert_allclose(joint.bias + joint.contributions.sum(0), joint.logits, atol=1e-5)


@pytest.mark.parametrize("layout", ["together", "scattered", "no coordinates"])
def test_from_slide_labels_it_finds_the_lesion_and_smooths_only_where_that_helps(layout):
    lesions, bags = {}, {}
    for index in range(44):
        lesion = (GRID - torch.randint(1, 9, (2,))).abs().amax(1) <= 1
        lesions[index] = (lesion if layout == "together" else lesion[torch.randperm(100)]) * bool(
            index % 2
        )
        features = torch.randn(100, 8) + 2.0 * lesions[index][:, None] * (torch.arange(8) < 4)
        bags[index] = Bag(features, None if layout == "no coordinates" else GRID)
    train, val, test = ({i: i % 2 for i in part} for part in np.split(np.arange(44), [24, 32]))
    model = Classifier(head(smoothing="auto"))
    target, recipe = Classes(("normal", "tumour")), model.head.recipe()
    if layout == "no coordinates":  # one stage, for as long as the scattered layout's two
        recipe = replace(recipe, epochs=2 * recipe.epochs)
    trainer = HeadTrainer(model, bags.get, target, recipe, train, val, np.random.default_rng(0))
    assert trainer.fit()[-1].stage == (2 if layout == "scattered" else 1)

    assert bool(model.head.smooths) == (layout == "together")
    assert [int(model(bags[i]).logits.argmax()) for i in test] == list(test.values())
    red = torch.stack([model(bags[i]).grouping.factors == 0 for i in test])
    truth = torch.stack([lesions[i] for i in test])
    assert 2 * (red & truth).sum() / (red.sum() + truth.sum()) > 0.7
    assert red[::2].float().mean() <= 0.01


@pytest.mark.parametrize("label", range(4))
def test_grades_add_the_squared_gap_between_cumulative_distributions_to_the_loss_alone(label):
    plain, graded = (build_model("pgcidl-v1", Task(8, 4, 0, is_graded), {}) for is_graded in (0, 1))
    graded.load_state_dict(plain.state_dict())
    step = [Bag(*random_slide(0, 30))], torch.tensor([label]), Progress(0, 1, 0)
    logits = plain(*random_slide(0, 30)).logits.detach()
    at_most = np.cumsum(np.exp(logits.numpy() - logsumexp(logits)))
    wanted = 4 * sum((at_most[grade] - (label <= grade)) ** 2 for grade in range(4))
    assert (graded.loss(*step) - plain.loss(*step)).item() == pytest.approx(wanted, rel=1e-4)
    assert torch.equal(graded(*random_slide(0, 30)).logits, logits)


@pytest.mark.parametrize("smoothing", ["on", "off"])
@given(seed=st.integers(0, 10**6), sizes=st.lists(st.integers(1, 100), min_size=1, max_size=5))
def test_slides_in_a_batch_get_the_logits_and_gradients_that_they_get_alone(smoothing, seed, sizes):
    slides = [random_slide(seed + number, tiles) for number, tiles in enumerate(sizes)]
    bags = [Bag(z.double(), cells if n != 1 else None) for n, (z, cells) in enumerate(slides)]
    model = Classifier(head(3, smoothing=smoothing)).double()
    model.mean.normal_(), model.std.uniform_(0.5, 2)
    together, alone = model.logits(bags), torch.stack([model(bag).logits for bag in bags])
    torch.testing.assert_close(together, alone)
    learnt = [model.head.classifier.weight, model.head.bias]
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), learnt) for x in (together, alone)))


def test_normal_tissue_is_measured_on_every_slide_without_the_lesion_and_thinned_if_large():
    model, bags = head(smoothing="off"), [torch.randn(n, 8) for n in (30, 4500, 50, 7)]
    model.loss([Bag(z) for z in bags], torch.tensor([0, 0, 1, 0]), Progress(0, 1, 0))
    model.end_epoch()
    normal = torch.cat([bags[0], bags[1][::3], bags[3]]) @ model.classifier.weight[0].detach()
    centre, tail = np.quantile(normal, [0.5, 0.99], method="inverted_cdf")
    assert model.centre.item() == pytest.approx(centre, abs=1e-5)
    assert model.spread.item() == pytest.approx((tail - centre) / 2.326, abs=1e-5)
