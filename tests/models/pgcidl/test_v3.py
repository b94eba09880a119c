"""How `pgcidl-v3` reads a slide, whatever its weights are."""

import numpy as np
import pytest
import torch
from models.pgcidl.planted import AXES, GRID, WIDTH, any_slide, dense_kernel, random_slide
from scipy.special import log_softmax, logsumexp, softmax

from pgcidl.models.bag import Bag
from pgcidl.models.classifier import Classifier, Ensemble
from pgcidl.models.contract import Progress, Task
from pgcidl.models.pgcidl.scores import BACKGROUND, TUMOUR
from pgcidl.models.registry import build_model

TASKS = {
    "two classes": Task(WIDTH, 2, normal_class=1),
    "grades": Task(WIDTH, 4, normal_class=1, ordinal=True),
    "subtypes": Task(WIDTH, 3),
    "outlined subtypes": Task(WIDTH, 3, is_outlined=True),
}
every_task = pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
with_and_without_positions = pytest.mark.parametrize("is_placed", [True, False])
WIDE_PATCH_GAIN = dense_kernel(GRID).sum(1).max()


def random_head(task, smoothing="on"):
    head = build_model("pgcidl-v3", task, {"smoothing": smoothing}).requires_grad_(False)
    head.weight.normal_(std=0.5)
    head.bias.normal_(-1, 2)
    head.microenvironment.normal_(std=0.5)
    head.sharpness.uniform_(0.3, 3)
    head.normal.normal_(-2, 2)
    return head


def plain_head():
    """Two classes, and a tile's log-odds of tumour are its first feature."""
    head = build_model("pgcidl-v3", Task(WIDTH, 2, 0), {"smoothing": "off"}).requires_grad_(False)
    head.weight.copy_(AXES[0])
    head.normal.fill_(-4)
    return head


def soft_maxima(head, features, cells):
    """The tiles' evidence on each row (N, R), and its soft maximum (R,), in NumPy."""
    evidence = features.double().numpy() @ head.weight.numpy().T
    if cells is not None:
        evidence = dense_kernel(cells) @ evidence / WIDE_PATCH_GAIN
    evidence = evidence + head.bias.numpy()
    sharpness = head.sharpness.numpy()
    return evidence, logsumexp(sharpness * evidence, axis=0, b=1 / len(evidence)) / sharpness


@with_and_without_positions
@pytest.mark.parametrize("name", ["two classes", "subtypes"])
@any_slide
def test_the_logit_is_the_soft_maximum_of_the_tiles_linear_scores(name, is_placed, seed, tiles):
    features, cells = random_slide(seed, tiles)
    cells = cells if is_placed else None
    head = random_head(TASKS[name])
    output = head(features, cells)
    scores, pooled = soft_maxima(head, features, cells)
    lesions = head.task.lesion_classes
    np.testing.assert_allclose(output.scores[:, lesions], scores, atol=1e-4)
    np.testing.assert_allclose(output.logits[lesions], pooled, atol=1e-4)
    assert not np.delete(output.logits.numpy(), lesions).any()


@pytest.mark.parametrize("name", ["grades", "outlined subtypes"])
@any_slide
def test_classes_share_out_the_odds_of_tumour_and_are_their_scores_soft_maximum(name, seed, tiles):
    features, cells = random_slide(seed, tiles)
    head = random_head(TASKS[name])
    output = head(features, cells)
    _, pooled = soft_maxima(head, features, cells)
    lesions = head.task.lesion_classes
    logits = output.logits[lesions]
    np.testing.assert_allclose(logits, pooled[0] + log_softmax(pooled[1:]), atol=1e-4)
    sharpness = head.sharpness[1:].numpy()
    exponents = sharpness * output.scores[:, lesions].numpy()
    np.testing.assert_allclose(logits, logsumexp(exponents, 0, 1 / tiles) / sharpness, atol=1e-4)


def test_evidence_for_a_grade_does_not_change_the_odds_of_a_lesion():
    features, cells = random_slide(0, 200)
    head = random_head(Task(WIDTH, 4, normal_class=0))
    head.bias[0] = 0
    before = softmax(head(features, cells).logits.numpy())
    head.weight[1:].normal_(std=3)
    after = softmax(head(features, cells).logits.numpy())
    assert after[0] == pytest.approx(before[0], abs=1e-5)
    assert abs(after - before).max() > 0.05


@every_task
@any_slide
def test_contributions_sum_to_the_logit_and_follow_the_score(task, seed, tiles):
    features, cells = random_slide(seed, tiles)
    output = random_head(task)(features, cells)
    total = output.bias + output.contributions.sum(0)
    torch.testing.assert_close(total, output.logits, atol=1e-4, rtol=1e-4)
    for lesion in task.lesion_classes:
        scores = output.scores[:, lesion]
        contributions = output.contributions[:, lesion]
        assert (contributions[scores.argsort()].diff() >= -1e-6).all()
        assert (contributions * scores >= -1e-6).all()


@pytest.mark.parametrize("score", [0, 1e-9, -1e-9, 5000, -5000])
def test_equal_tiles_contribute_equally_even_at_a_logit_of_zero_or_a_huge_one(score):
    output = plain_head()(score * AXES[0].expand(10, -1))
    np.testing.assert_allclose(output.contributions[:, 1], score / 10, rtol=1e-5, atol=1e-7)


@every_task
@any_slide
def test_the_order_of_the_tiles_does_not_matter(task, seed, tiles):
    features, cells = random_slide(seed, tiles)
    head = random_head(task)
    order = torch.randperm(tiles)
    output = head(features, cells)
    shuffled = head(features[order], cells[order])
    assert torch.equal(shuffled.grouping.factors, output.grouping.factors[order])
    torch.testing.assert_close(shuffled.logits, output.logits, atol=1e-4, rtol=1e-4)


@with_and_without_positions
@every_task
@any_slide
def test_tumour_is_shown_if_and_only_if_the_answer_is_a_lesion(task, is_placed, seed, tiles):
    features, cells = random_slide(seed, tiles)
    head = random_head(task)
    output = head(features, cells if is_placed else None)
    own_answer = int(output.logits.argmax())
    assert torch.equal(output.grouping.factors, head.mapped(output, own_answer).grouping.factors)
    for answer in range(task.classes):
        factors = head.mapped(output, answer).grouping.factors
        assert bool((factors == TUMOUR).any()) == (answer != task.normal_class)
        assert bool((factors == BACKGROUND).all()) == (answer == task.normal_class)


def test_a_strong_lesion_does_not_hide_a_second_one_that_would_give_the_answer_alone():
    scores = torch.full((len(GRID),), -4.0)
    scores[[0, 100, 200]] = torch.tensor([16.0, 7.0, 4.0])  # one tile needs log(324) = 5.8
    factors = plain_head()(scores[:, None] * AXES[0], GRID).grouping.factors
    assert (factors == TUMOUR).nonzero()[:, 0].tolist() == [0, 100]


@any_slide
def test_a_groups_weight_is_its_share_of_the_odds(seed, tiles):
    features, cells = random_slide(seed, tiles)
    head = random_head(TASKS["two classes"])
    grouping = head.mapped(head(features, cells), 0).grouping
    scores, _ = soft_maxima(head, features, cells)
    shares = softmax(head.sharpness.item() * scores[:, 0])
    np.testing.assert_allclose(
        grouping.weights, np.bincount(grouping.factors, shares, 3), atol=1e-4
    )


@every_task
def test_a_batch_gets_the_logits_that_its_slides_get_alone(task):
    features, cells = random_slide(0, 90)
    model = Classifier(random_head(task))
    model.mean.normal_()
    model.std.uniform_(0.5, 2)
    bags = [Bag(features, cells), Bag(features[:40]), Bag(features[:1], cells[:1])]
    alone = torch.stack([model(bag).logits for bag in bags])
    torch.testing.assert_close(model.logits(bags), alone, atol=1e-4, rtol=1e-4)


@every_task
def test_gradients_for_the_encoder_equal_finite_differences(task):
    features, cells = random_slide(0, 6)
    head = random_head(task).double()

    def loss(features):
        return head.loss([Bag(features, cells)], torch.tensor([0]), Progress(0, 1, 0))

    assert torch.autograd.gradcheck(loss, features.double().requires_grad_())


@every_task
def test_the_logits_of_a_part_are_those_of_a_run_on_its_tiles(task):
    features, cells = random_slide(0, 250)
    head = random_head(task)
    kept = torch.rand(8, 250) < torch.rand(8, 1)
    kept[:, 0] = True
    wanted = torch.stack([head(features[rows], cells[rows]).logits for rows in kept])
    found = head(features, cells).slide.logits_of_parts(kept)
    np.testing.assert_allclose(found, wanted, atol=1e-4)


@every_task
def test_an_ensembles_contributions_sum_to_its_logits_and_its_parts_equal_second_runs(task):
    models = [Classifier(random_head(task, smoothing)) for smoothing in ("on", "off", "on")]
    features, cells = random_slide(0, 250)
    whole = Ensemble(models, [Bag(features, cells)] * 3)
    joint = whole.explain()
    np.testing.assert_allclose(joint.bias + joint.contributions.sum(0), joint.logits, atol=1e-4)
    kept = (torch.rand(4, 250) < 0.5).numpy()
    parts = [Bag(features[rows], cells[rows]) for rows in kept]
    wanted = [Ensemble(models, [part] * 3).explain().logits for part in parts]
    np.testing.assert_allclose(whole.logits_of_parts(kept), wanted, atol=1e-4)


def test_an_ensembles_logit_is_the_soft_maximum_of_its_folds_mean_scores():
    heads = [random_head(TASKS["two classes"], smoothing) for smoothing in ("on", "off", "on")]
    features, cells = random_slide(0, 250)
    joint = Ensemble([Classifier(head) for head in heads], [Bag(features, cells)] * 3).explain()
    scores = np.mean([head(features, cells).scores[:, 0] for head in heads], axis=0)
    sharpness = np.mean([head.sharpness.item() for head in heads])
    np.testing.assert_allclose(joint.scores[:, 0], scores, atol=1e-4)
    wanted = logsumexp(sharpness * scores, b=1 / 250) / sharpness
    assert joint.logits[0] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("folds", [1, 3])
@pytest.mark.parametrize("answer", range(4))
def test_an_ensembles_map_follows_the_answer_that_it_is_given(folds, answer):
    task = TASKS["grades"]
    models = [Classifier(random_head(task)) for _ in range(folds)]
    ensemble = Ensemble(models, [Bag(*random_slide(0, 250))] * folds)
    joint = ensemble.explain(lambda logits: answer)
    assert (joint.factor_map.factors == TUMOUR).any() == (answer != task.normal_class)
    np.testing.assert_array_equal(joint.logits, ensemble.explain().logits)


def test_normal_tissue_is_measured_again_on_normal_slides_only():
    head = plain_head()
    bags = [Bag(torch.randn(tiles, WIDTH) + shift) for tiles, shift in [(30, 1), (5, 2), (9, 50)]]
    for given in (zip(bags, [0, 0, 1], strict=True), [(bags[2], 1)]):
        head.remeasure(given, balanced=False)
        wanted = np.mean([head(bag.features).scores[:, 1].mean().item() for bag in bags[:2]])
        assert head.normal.item() == pytest.approx(wanted, abs=1e-5)
