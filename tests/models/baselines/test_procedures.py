"""The baselines' auxiliary losses, and their ways of training."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.cluster import KMeans
from torch.nn import functional

from pgcidl import PgcidlError, create_model
from pgcidl.models.bag import Bag
from pgcidl.models.baselines.base import with_lookahead
from pgcidl.models.contract import Progress, Task
from pgcidl.models.registry import MODELS, build_model

START = Progress(0, 200, 0)


def loss_of(model, bags, labels, progress=START):
    return model.loss([Bag(bag) for bag in bags], torch.tensor(labels), progress)


@pytest.mark.parametrize(("name", "classes", "tiles"), [("clam-sb", 2, 40), ("clam-mb", 3, 9)])
def test_clams_side_task(name, classes, tiles):
    model, bag = create_model(name, 8, classes).eval(), torch.randn(tiles, 8)
    output, ranked = model(bag), min(8, tiles // 2)
    logits = model.instance_heads(model.embed(bag)).view(tiles, classes, 2)

    def cost(head, sign, target):
        chosen = logits[(sign * output.scores[:, head]).topk(ranked).indices, head]
        return (1 + (1 + chosen[:, 1 - target] - chosen[:, target]).exp()).log().mean()

    terms = [(cost(1, 1, 1) + cost(1, -1, 0)) / 2]
    terms += [cost(other, 1, 0) for other in (0, 2) if classes > 2]
    wanted = -0.7 * output.logits.log_softmax(0)[1] + 0.3 * sum(terms) / len(terms)
    torch.testing.assert_close(loss_of(model, [bag], [1]), wanted)


def test_clam_draws_the_classes_equally_often():
    labels = np.arange(2000) < 100
    plan = create_model("clam-sb", 8, 2).steps(labels.astype(int), 1, np.random.default_rng(0))
    assert labels[np.ravel(plan)].mean() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("distil", ["afs", "maxs", "maxmins"])
def test_dtfds_second_tier_does_not_train_the_first(distil):
    model, bag = (
        create_model("dtfd-mil", 8, 2, options={"distil": distil}).eval(),
        torch.randn(20, 8),
    )

    def gradient():
        return torch.autograd.grad(loss_of(model, [bag], [1]), model.embed[0].weight)[0]

    before = gradient()
    torch.nn.init.normal_(model.second.classifier.weight)
    assert torch.equal(gradient(), before)


def test_ibmils_dictionary_is_a_fixed_point_of_k_means_and_it_then_starts_afresh():
    model = create_model("ibmil-ds", 8, 2, options={"clusters": 3}).eval()
    slides = [(Bag(torch.randn(9, 8) + 5 * torch.eye(8)[n % 3]), n % 2) for n in range(12)]
    stages = []

    def descend():
        pooled = torch.cat([model.pool(bag.features)[0] for bag, _ in slides]).detach()
        stages.append((int(model.contexts), pooled, model.query.weight.clone()))

    model.fit(SimpleNamespace(bags=lambda: slides, descend=descend))
    contexts, (vectors, _), (before, after) = zip(*stages, strict=True)
    assert contexts == (0, 3)
    assert not torch.equal(after, before)
    start = functional.normalize(model.dictionary).numpy()
    members = KMeans(3, init=start, n_init=1).fit_predict(functional.normalize(vectors))
    wanted = torch.stack([vectors[members == k].mean(0) for k in range(3)])
    torch.testing.assert_close(model.dictionary, wanted)


def test_frmil_takes_a_slide_of_each_class_and_weighs_its_three_terms():
    model, labels = create_model("frmil", 8, 2).eval(), [0, 0, 0, 1]
    plan = model.steps(labels, 1, np.random.default_rng(0))
    assert [[labels[slide] for slide in step] for step in plan] == [[0, 1]] * 4
    bags = [torch.randn(5, 8), torch.randn(10, 8)]
    errors = [-model(bag).logits.log_softmax(0)[label] for label, bag in enumerate(bags)]
    low, high = (model(bag).scores.max() for bag in bags)
    shifts = [(b - b[model(b).scores[:, 0].argmax()]).relu().mean(0).norm() for b in bags]
    terms = (
        (errors[0] / 3 + errors[1]) / (1 / 3 + 1),
        -3 * ((1 - low).log() + high.log()) / 2,
        (8.48 - shifts[1] + shifts[0]) ** 2 / 10,
    )
    torch.testing.assert_close(loss_of(model, bags, [0, 1]), sum(terms) / 3)
    with pytest.raises(PgcidlError, match="a training slide of every class"):
        model.steps([0, 0], 1, np.random.default_rng(0))


def test_dgr_adds_its_terms_and_reaches_its_full_rate_in_the_tenth_epoch():
    model, bag = create_model("dgr-mil", 8, 2).eval(), torch.randn(12, 8)
    ninth, tenth = (loss_of(model, [bag], [1], Progress(epoch, 200, 0)) for epoch in (8, 9))
    vectors = model.embedded(bag)[1]
    negative, positive = (functional.cosine_similarity(vectors, c[None]) for c in model.centres)
    volume = torch.linalg.svdvals(functional.normalize(vectors)).prod()
    wanted = 0.1 * ((1 - positive + negative).relu().mean() - 2 * volume.log())
    torch.testing.assert_close(tenth - ninth, wanted)
    rates = [model.recipe.schedule(Progress(epoch, 200, 0)) for epoch in (0, 3, 9, 199)]
    assert rates == pytest.approx([0, 1 / 3, 1, 0.02], abs=1e-3)
    assert model.recipe.schedule(Progress(0, 1, 0)) == 1
    before = model.centres.clone()
    loss_of(model.train(), [bag], [1])
    assert (model.centres != before).any(1).tolist() == [False, True]


def test_the_normal_class_is_the_negative_one_wherever_it_stands():
    model = build_model("dgr-mil", Task(8, 2, normal_class=1), {})
    before = model.centres.clone()
    loss_of(model, [torch.randn(12, 8)], [1])
    assert (model.centres != before).any(1).tolist() == [True, False]


@pytest.mark.parametrize(
    ("name", "factors"),
    [
        ("dtfd-mil", [1, 1, 0.2, 0.2]),
        ("frmil", [1, 1, 0.05, 0.05]),
        ("dsmil", [1, 0.9941, 0.525, 0.05]),
        ("acmil-ga", [1, 0.9938, 0.5, 0]),
        ("mfc-mil", [0, 0.5, 0.5872, 0.001]),
    ],
)
def test_the_learning_rate_at_the_start_early_halfway_and_at_the_end(name, factors):
    schedule = MODELS[name].recipe.schedule
    found = [schedule(Progress(epoch, 100, epoch / 100)) for epoch in (0, 5, 50, 100)]
    assert found == pytest.approx(factors, abs=2e-4)


def test_acmil_hides_six_of_the_top_ten_in_training_only():
    model, scores = create_model("acmil-ga", 8, 2), torch.arange(30.0).repeat(50, 1) / 10
    hidden = model.challenged(scores) == 0
    assert set(hidden.sum(1).tolist()) == {6}
    assert hidden.any(0).tolist() == [False] * 20 + [True] * 10
    assert model.eval().challenged(scores).all()


def test_acmils_loss():
    model, bag = create_model("acmil-ga", 8, 2).eval(), torch.randn(12, 8)
    hidden = model.embed(bag)
    rows = model.attend(hidden).softmax(0).T
    branches = zip(model.branch_classifiers, rows, strict=True)
    wanted = (
        -model(bag).logits.log_softmax(0)[1]
        - sum(classify(row @ hidden).log_softmax(0)[1] for classify, row in branches) / 5
        + (1 - functional.pdist(functional.normalize(rows)).square() / 2).sum() / math.comb(5, 2)
    )
    torch.testing.assert_close(loss_of(model, [bag], [1]), wanted)


def test_lookahead_goes_back_halfway_every_sixth_step():
    weight, seen = torch.zeros(1, requires_grad=True), []
    weight.grad = -torch.ones(1)
    optimiser = with_lookahead(torch.optim.SGD([weight], lr=1))
    for _ in range(12):
        optimiser.step()
        seen.append(weight.item())
    assert seen == [1, 2, 3, 4, 5, 3, 4, 5, 6, 7, 8, 6]
