"""The bags here are simulated: Gaussian tiles, of which a lesion's are shifted."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats
from scipy.spatial.distance import cdist
from scipy.special import expit, logsumexp, softmax
from sklearn.metrics import f1_score, roc_auc_score

from pgcidl.models.bag import Bag
from pgcidl.models.classifier import Classifier
from pgcidl.models.contract import Progress, Task
from pgcidl.models.ensemble import Ensemble
from pgcidl.models.origin import Origin
from pgcidl.models.pgcidl.hospitals import site_covariance
from pgcidl.models.pgcidl.levels import microenvironment_level, seed_level
from pgcidl.models.pgcidl.regions import factors_of
from pgcidl.models.pgcidl.scoring import grid_of
from pgcidl.models.registry import build_model
from pgcidl.training.head import HeadTrainer

SIDE, WIDTH = 18, 8
GRID = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE))
AXES = torch.eye(WIDTH)
any_slide = given(seed=st.integers(0, 10**6), tiles=st.integers(1, len(GRID)))
any_task = pytest.mark.parametrize(("classes", "normal"), [(2, 1), (4, 1), (3, None)])


@torch.no_grad()
def random_head(classes=2, normal=0):
    head = build_model("pgcidl-v2", Task(WIDTH, classes, normal), {})
    for tensor in (head.weight, head.microenvironment, head.offsets, head.decision):
        tensor.normal_(std=0.5)
    head.spread.uniform_(0.5, 2), head.level.uniform_(0, 1), head.rise.uniform_(0, 0.2)
    return head


def random_slide(seed, tiles):
    torch.manual_seed(seed)
    return 2 * torch.randn(tiles, WIDTH), GRID[torch.randperm(len(GRID))[:tiles]] - 3


def slide(*layers, patient="", site=""):
    """A bag and each tile's layer. A layer is a radius and a shift, from the centre outward."""
    distance = (GRID - torch.randint(4, SIDE - 4, (2,))).float().norm(dim=1)
    truth, features = torch.full((len(GRID),), -1), torch.randn(len(GRID), WIDTH)
    for number, (radius, shift) in enumerate(layers):
        truth[inside := (truth < 0) & (distance <= radius)] = number
        features[inside] += shift
    return Bag(features, GRID, origin=Origin(patient, site)), truth


def fitted(bags, labels, task=None, balanced=False, **options):
    """A trained classifier. A bag without a patient gets one of its own."""
    model = Classifier(build_model("pgcidl-v2", task or Task(WIDTH, 2, 0), options))
    bags = [replace(b, origin=replace(b.origin, patient=str(n))) for n, b in enumerate(bags)]
    recipe, rng = replace(model.head.recipe(), balanced=balanced), np.random.default_rng(0)
    HeadTrainer(model, bags.__getitem__, None, recipe, dict(enumerate(labels)), {}, rng).fit()
    return model.requires_grad_(False)


def dice(model, slides, layers=(0,), factor=0):
    return np.mean(
        [
            f1_score(np.isin(truth, layers), model(bag).grouping.factors == factor)
            for bag, truth in slides
        ]
    )


def red_share(model, count=100):
    return np.mean([(model(slide()[0]).grouping.factors == 0).any() for _ in range(count)])


@any_slide
def test_regions_are_those_that_scipy_labels(seed, tiles):
    values, cells = random_slide(seed, tiles)
    scores, margins, where = values[:, 0] + 2, values[:, 1], tuple((cells + 3).T)

    def grown(seeds, allowed):
        image = np.zeros((SIDE, SIDE), bool)
        image[where] = allowed
        labels = ndimage.label(image)[0][where].reshape(-1)
        return np.isin(labels, labels[seeds & allowed])

    tumour = grown(scores.numpy() >= 5, (scores >= max(0.375 * scores.max(), 2.33)).numpy())
    around = grown(tumour, tumour | (margins > 0).numpy())
    grids = [grid_of(cells, torch.float32)]
    (found,) = factors_of(scores[None, :, None], torch.tensor([[5.0]]), margins[None], grids)
    assert found.tolist() == np.select([tumour, around], [0, 1], 2).tolist()


@any_slide
@torch.no_grad()
def test_the_logit_is_the_peak_and_the_odds_of_the_drawn_groups(seed, tiles):
    (z, cells), head = random_slide(seed, tiles), random_head()
    squared, whole = cdist(cells, cells, "sqeuclidean"), (GRID - 9).square().sum(1).numpy()
    kernel, full = (np.exp(-d / (2 * 0.9**2)) * (d <= 5) for d in (squared, whole))
    kernel *= np.linalg.norm(full) / full.sum() / np.linalg.norm(kernel, axis=1, keepdims=True)
    spread, output = head.spread.item(), head(z, cells)
    scores = kernel @ (z @ head.weight[-1, 0]).numpy() / spread + head.offsets[0].item()
    groups = [
        output.grouping.factors.numpy() == k for k in output.grouping.factors.unique().numpy()
    ]
    composition = logsumexp([np.log(g.mean()) + spread * scores[g].mean() for g in groups])
    presence = spread * (scores.max() - head.level.item() - head.rise.item() * np.log(tiles))
    wanted = head.decision[:2].exp().numpy() @ [presence, composition]
    np.testing.assert_allclose(output.scores[:, 1], scores, atol=1e-4)
    np.testing.assert_allclose(output.logits - output.bias, [0, wanted], atol=1e-4)


@any_task
@any_slide
@torch.no_grad()
def test_order_does_not_matter_and_contributions_add_up(classes, normal, seed, tiles):
    (z, cells), head = random_slide(seed, tiles), random_head(classes, normal)
    order = torch.randperm(tiles)
    output, shuffled = head(z, cells), head(z[order], cells[order])
    assert torch.equal(shuffled.grouping.factors, output.grouping.factors[order])
    total = output.bias + output.contributions.sum(0)
    for logits in (shuffled.logits, total, head.logits([Bag(z, cells), Bag(z[:1])])[0]):
        torch.testing.assert_close(logits, output.logits, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_evidence_for_a_grade_does_not_change_the_odds_of_a_lesion():
    (z, cells), head = random_slide(0, 200), random_head(4, 0)
    before = softmax(head(z, cells).logits.numpy())
    head.weight[:, 1:].normal_(std=3)
    after = softmax(head(z, cells).logits.numpy())
    assert after[0] == pytest.approx(before[0], abs=1e-5) and abs(after - before).max() > 0.05


@any_task
@torch.no_grad()
def test_folds_make_one_map_and_remove_tiles_as_a_second_run_would(classes, normal):
    models = [Classifier(random_head(classes, normal)) for _ in range(3)]
    models[1].head.smooths.fill_(False)
    (z, cells), kept = random_slide(0, 250), (torch.rand(8, 250) < torch.rand(8, 1)).numpy()
    kept[:, 0] = True
    joint = (whole := Ensemble(models, [Bag(z, cells)] * 3)).explain()
    each = [model(Bag(z, cells)).scores for model in models]
    np.testing.assert_allclose(joint.scores, np.mean(each, axis=0), atol=1e-5)
    np.testing.assert_allclose(joint.bias + joint.contributions.sum(0), joint.logits, atol=1e-4)
    again = [Ensemble(models, [Bag(z[k], cells[k])] * 3).explain().logits for k in kept]
    np.testing.assert_allclose(whole.logits_of_parts(kept), again, atol=1e-4)


def test_a_copy_gets_no_gradient_from_the_patients_that_it_is_denied():
    head = build_model("pgcidl-v2", Task(WIDTH, 2, 0), {"penalty": 0})
    slides = [(slide(patient=str(n // 2))[0], n % 2) for n in range(20)]
    head.prepare(slides)
    denied = []
    for bag, label in slides:
        head.zero_grad()
        head.loss([bag], torch.tensor([label]), Progress(0, 1, 0)).backward()
        denied += (~head.weight.grad.flatten(1).any(1)).nonzero()[:, 0].tolist()
    assert denied[::2] == denied[1::2] and sorted(denied) == sorted([*range(5)] * 4)


@pytest.mark.parametrize("wrong", [0, 40])
def test_the_level_is_gumbels_quantile_for_each_size_despite_wrong_labels(wrong):
    rng = np.random.default_rng(0)
    tiles = np.exp(rng.uniform(5, 10, 400))
    peaks, lesions = rng.gumbel(0.3 * np.log(tiles), 0.3), rng.normal(8, 1.5, 400)
    peaks[:wrong] = rng.normal(8, 1.5, wrong)
    level, rise = seed_level(*map(torch.tensor, (peaks, tiles, lesions)), 0.02)
    for size in np.log([200, 20_000]):
        assert level + rise * size == pytest.approx(stats.gumbel_r.isf(0.02, 0.3 * size, 0.3), 0.05)


def test_alarms_become_up_to_ten_times_rarer_where_all_lesions_score_far_higher():
    peaks, tiles = torch.tensor(np.random.default_rng(0).gumbel(3, 0.3, 2000)), torch.ones(2000)
    levels = [seed_level(peaks, tiles, torch.full((9,), top), 0.04)[0] for top in (7.0, 8.6, 30.0)]
    usual, rare = stats.gumbel_r.isf([0.04, 0.004], 3, 0.3)
    assert levels == pytest.approx([usual, 4.3, rare], abs=0.06)


def test_the_microenvironment_starts_where_it_is_twice_as_likely():
    level = microenvironment_level(3, 1, 0.8)
    assert stats.norm.pdf(level, 3, 0.8) == pytest.approx(2 * stats.norm.pdf(level, 1, 0.8))
    assert microenvironment_level(1, 1, 0.8) == np.inf


LESION, RIM = (2.5, 3 * AXES[0]), (5.5, 3 * AXES[1])


@pytest.mark.parametrize(("rate", "low", "high"), [(0.02, 0, 0.08), (0.4, 0.2, 0.6)])
def test_faint_lesions_are_sought_at_the_stated_rate(rate, low, high):
    bags = [slide(*[(2.5, 1.5 * AXES[0])] * (n % 2))[0] for n in range(60)]
    assert low <= red_share(fitted(bags, [0, 1] * 30, false_alarms=rate)) <= high


def test_it_maps_lesions_though_some_labels_are_wrong():
    bags = [slide(*[LESION] * (n % 2 or n % 20 == 0))[0] for n in range(60)]
    model, tested = fitted(bags, [0, 1] * 30), [slide(LESION) for _ in range(10)]
    assert dice(model, tested) > 0.8 and red_share(model) <= 0.08
    assert np.mean([(model(bag).grouping.factors == 1).float().mean() for bag, _ in tested]) < 0.01


def test_the_microenvironment_is_tissue_of_its_own_kind_and_only_beside_tumour():
    layers = [[], [LESION, RIM], [RIM], [LESION, RIM]]
    model = fitted([slide(*layers[n % 4])[0] for n in range(48)], [0, 1] * 24)
    assert dice(model, [slide(LESION, RIM) for _ in range(10)], [1], factor=1) > 0.7
    for others in ([RIM], [LESION]):
        factors = torch.stack([model(slide(*others)[0]).grouping.factors for _ in range(10)])
        assert (factors == 1).float().mean() < 0.02


def test_a_pattern_that_all_grades_share_is_tumour_and_the_grade_is_read_within_it():
    layers = [[], [LESION], [(1.5, 3 * AXES[0] + 4 * AXES[2]), LESION]]
    model = fitted([slide(*layers[n % 3])[0] for n in range(48)], [0, 1, 2] * 16, Task(WIDTH, 3, 0))
    tested = [slide(*layers[n % 3]) for n in range(30)]
    assert dice(model, tested[1::3]) > 0.8 and dice(model, tested[2::3], (0, 1)) > 0.8
    assert (
        np.mean([model(bag).logits.argmax() == n % 3 for n, (bag, _) in enumerate(tested)]) > 0.85
    )


def test_a_small_lesion_is_found_in_a_slide_far_larger_than_any_in_training():
    model = fitted([slide(*[LESION] * (n % 2))[0] for n in range(40)], [0, 1] * 20)
    cells = torch.cartesian_prod(torch.arange(250), torch.arange(250))
    features, lesion = torch.randn(len(cells), WIDTH), (cells - 90).float().norm(dim=1) <= 2.5
    clean, found = (model(Bag(features + n * lesion[:, None] * LESION[1], cells)) for n in (0, 1))
    assert clean.logits.argmax() == 0 and (clean.grouping.factors == 2).all()
    assert found.logits.argmax() == 1 and f1_score(lesion, found.grouping.factors == 0) > 0.7


def test_scattered_lesions_are_not_smoothed_and_need_not_touch():
    def scattered(*layers):
        (bag, truth), order = slide(*layers), torch.randperm(len(GRID))
        return replace(bag, stored=bag.stored[order]), truth[order]

    lesion = 3, 7 * AXES[0]
    model = fitted([scattered(*[lesion] * (n % 2))[0] for n in range(40)], [0, 1] * 20)
    assert not model.head.uses_cells and dice(model, [scattered(lesion) for _ in range(5)]) > 0.9


def test_fields_that_fit_within_the_kernel_stay_smoothed():
    square = torch.cartesian_prod(torch.arange(2), torch.arange(2))
    bags = [Bag(torch.randn(4, WIDTH) + n % 2, square, origin=Origin("")) for n in range(20)]
    assert fitted(bags, [0, 1] * 10).head.smooths


def test_drawing_classes_evenly_evens_out_the_decision_too():
    bags = [Bag(torch.randn(5, WIDTH), origin=Origin("")) for _ in range(150)]
    for balanced, wanted in ((False, 0.2), (True, 0.5)):
        model = fitted(bags, [0, 0, 0, 0, 1] * 30, balanced=balanced)
        chances = [expit(model(bag).logits.diff().item()) for bag in bags]
        assert np.mean(chances) == pytest.approx(wanted, abs=0.08)


def test_sites_are_compared_within_a_class_and_unknown_ones_are_left_out():
    means = torch.tensor([[1.0, 0], [3, 0], [6, 0], [0, 9], [50, 50]])
    found = site_covariance(means, [0, 0, 0, 1, 1], ["a", "a", "b", "c", ""])
    # The centres 2 and 6 weigh √2 and 1. A slide varies by 2 about its site's centre.
    between, by_chance = 16 * 2**0.5 / (2**0.5 + 1), 2 * (2**-0.5 + 1 + 1)
    np.testing.assert_allclose(found, [[(between - by_chance) / (2**0.5 + 2), 0], [0, 0]])
    noise = site_covariance(torch.randn(2000, 1), [0] * 2000, [str(n // 2) for n in range(2000)])
    assert noise < 0.05  # the sites' means vary by 0.5


def test_the_metric_ignores_sites_so_that_new_ones_score_better():
    def cohort(sites, bias):
        """Each site has one class and its own stain, which by `bias` goes with the class."""
        for site in range(sites):
            stain = (1.5 * torch.randn(1) + bias * (site % 2)) * AXES[0]
            for _ in range(8):
                features = torch.randn(6, WIDTH) + stain + (site % 2) * 0.7 * AXES[1]
                yield Bag(features, origin=Origin("", str(site))), site % 2

    known, (bags, labels) = [*zip(*cohort(12, 3), strict=True)], zip(*cohort(40, 0), strict=True)
    plain, damped = (
        roc_auc_score(labels, [model(bag).logits.diff().item() for bag in bags])
        for options in ({"site_penalty": 0}, {})
        for model in [fitted(*known, Task(WIDTH, 2), **options)]
    )
    assert damped > plain + 0.02
