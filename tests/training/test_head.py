import dataclasses

import numpy as np
import pytest
import torch
from torch.nn import functional

from pgcidl import PgcidlError
from pgcidl._units import Tiling
from pgcidl.encoders.spec import EncoderIdentity
from pgcidl.models.bag import Bag
from pgcidl.models.baselines.pooling import MeanPooling
from pgcidl.models.classifier import Classifier
from pgcidl.models.contract import NoOptions, Recipe, Task
from pgcidl.models.registry import MODELS, build_model
from pgcidl.runs.card import ModelCard
from pgcidl.runs.model import HeldOutLogits, ModelFolder
from pgcidl.targets.classes import Classes
from pgcidl.training import steps
from pgcidl.training.head import HeadTrainer

TASK = Task(16, 2, normal_class=0)
TARGET = Classes(("normal", "other"), "normal").target()
TRAIN = {f"t{index}": index % 2 for index in range(16)}
VAL = {f"v{index}": index % 2 for index in range(6)}
ENCODER, TILING = EncoderIdentity.of_other_tool("planted", 16), Tiling(32.0, 32)


@pytest.fixture
def trained_on(monkeypatch):
    noted, loss = [], steps.checked_loss
    monkeypatch.setattr(steps, "checked_loss", lambda *a: noted.append(a[1]) or loss(*a))
    return noted


def planted_bags():
    """A third of a positive bag's tiles are shifted."""
    bags = {name: Bag(torch.randn(30, TASK.in_features)) for name in TRAIN | VAL}
    for name, label in (TRAIN | VAL).items():
        bags[name].features[:10, :8] += 5 * label
    return bags.get


def trainer(head=None, val=VAL, recipe=None, **settings):
    settings = {"epochs": 4, "optimiser": torch.optim.SGD, "learning_rate": 0.1} | settings
    classifier = Classifier(head or MeanPooling(TASK, NoOptions()))
    if classifier.head.recipe:
        recipe = recipe or Recipe(**settings)
    return HeadTrainer(
        classifier, planted_bags(), TARGET, recipe, TRAIN, val, np.random.default_rng(0)
    )


def quick_recipe(name, head):
    """The baselines' own rates are meant for a hundred times as many steps."""
    recipe = head.recipe
    if recipe is None:
        return None
    epochs = 2 if sum(p.numel() for p in head.parameters()) > 500_000 else min(recipe.epochs, 10)
    rate = max(recipe.learning_rate, 5e-4 if epochs == 2 and name != "transmil" else 2e-3)
    return dataclasses.replace(recipe, epochs=epochs, learning_rate=rate)


@pytest.mark.parametrize("name", MODELS)
def test_every_model_learns_a_planted_signal_and_survives_storage(name, tmp_path):
    card = ModelCard(name, {}, TARGET, ENCODER, TILING, False, 1, 0.1, None)
    head = card.untrained_classifier().head
    fitted = trainer(head, recipe=quick_recipe(name, head))
    history = fitted.fit()
    assert [epoch.val_accuracy for epoch in history if epoch.kept][-1] == 1

    folder = ModelFolder(tmp_path, card)
    folder.save_fold(0, fitted.classifier, HeldOutLogits([], [], None, [], None, None, None), None)
    card.write(tmp_path)
    bag = fitted.load("v1")
    found, wanted = ModelFolder.open(tmp_path).classifier(0)(bag), fitted.classifier(bag)
    assert torch.equal(found.logits, wanted.logits) and torch.equal(found.scores, wanted.scores)


def test_a_model_that_solves_for_its_weights_takes_no_step_and_has_one_epoch(trained_on):
    fitted = trainer(build_model("pgcidl", TASK, {}))
    (epoch,) = fitted.fit()
    logits = fitted.classifier.logits([fitted.load(name) for name in VAL])
    loss = functional.cross_entropy(logits, torch.tensor(list(VAL.values())))
    assert epoch.kept
    assert epoch.val_loss == pytest.approx(loss.item(), abs=1e-6)
    assert not trained_on


def test_a_model_that_cross_validates_gives_logits_for_each_training_slide_only():
    fitted = trainer(build_model("pgcidl", TASK, {}))
    fitted.fit()
    assert {name: slide.label for name, slide in fitted.inner.items()} == TRAIN
    assert {name: np.argmax(slide.logits) for name, slide in fitted.inner.items()} == TRAIN


def test_balanced_training_draws_the_classes_equally_often(trained_on):
    fitted = trainer(epochs=1)
    fitted.train = {name: int(number < 2) for number, name in enumerate(TRAIN)}
    fitted.balanced = True
    fitted.fit()
    assert np.mean([fitted.train[name] for (name,) in trained_on]) == 0.5


def test_patience_stops_training_but_not_before_the_least_epochs():
    flipped = {name: 1 - label for name, label in VAL.items()}
    assert len(trainer(val=flipped, epochs=9, patience=2).fit()) == 3
    assert len(trainer(val=flipped, epochs=9, patience=2, min_epochs=5).fit()) == 5
    late = trainer(val=flipped, epochs=5, chooses_from=0.6).fit()
    assert [epoch.kept for epoch in late] == [False, False, False, True, False]


def test_the_weights_of_the_best_validation_epoch_are_kept():
    flipped = {name: 1 - label for name, label in VAL.items()}  # so learning makes it worse
    fitted = trainer(val=flipped)
    history = fitted.fit()
    assert [epoch.kept for epoch in history] == [True, False, False, False]
    logits = torch.stack([fitted.classifier(fitted.load(name)).logits for name in flipped])
    loss = functional.cross_entropy(logits, torch.tensor(list(flipped.values())))
    assert loss.item() == pytest.approx(history[0].val_loss)


def test_validation_slides_neither_train_nor_standardise(trained_on):
    fitted = trainer()
    fitted.fit()
    assert sorted(name for (name,) in trained_on) == sorted(list(TRAIN) * 4)
    tiles = torch.cat([fitted.load(name).features for name in TRAIN])
    torch.testing.assert_close(fitted.classifier.mean, tiles.mean(0))


def test_without_validation_slides_the_last_epoch_is_kept():
    assert [epoch.kept for epoch in trainer(val={}).fit()] == [False, False, False, True]


def test_the_schedule_scales_the_learning_rate():
    history = trainer(schedule=lambda progress: float(progress.epoch < 2)).fit()
    assert history[0].val_loss > history[1].val_loss == history[2].val_loss == history[3].val_loss


@pytest.mark.parametrize("callers_mode", [False, True])
def test_training_leaves_the_rounding_of_denormals_to_the_caller(request, callers_mode):
    def flushes():
        return (torch.tensor(1e-30) * 1e-10).item() == 0

    request.addfinalizer(lambda: torch.set_flush_denormal(False))
    if not torch.set_flush_denormal(callers_mode):
        pytest.skip("this CPU has no such mode")
    seen = set()
    trainer(epochs=1, schedule=lambda progress: seen.add(flushes()) or 1.0).fit()
    assert seen == {callers_mode}
    assert flushes() == callers_mode


def test_a_loss_that_is_not_finite_names_its_slide():
    class Overflowing(MeanPooling):
        def forward(self, features, cells=None):
            return super().forward(features * (torch.inf if features.max() > 15 else 1))

    fitted = trainer(Overflowing(TASK, NoOptions()), slides_per_step=4)
    fitted.load("t3").features[0, 0] = 1e6
    with pytest.raises(PgcidlError, match=r"not finite on t3\."):
        fitted.fit()


def test_a_model_may_take_pairs_see_the_epoch_and_train_in_two_stages(trained_on):
    seen = {"epochs": set(), "bags": []}

    class Demanding(MeanPooling):
        def steps(self, labels, size, rng):
            return [[labels.index(0), labels.index(1)]]

        def loss(self, bags, labels, progress):
            seen["epochs"].add(progress.epoch)
            return super().loss(bags, labels, progress)

        def fit(self, training):
            for _ in range(2):
                training.descend()
                seen["bags"].append(len(list(training.bags())))

    fitted = trainer(Demanding(TASK, NoOptions()), epochs=2)
    assert [(e.stage, e.epoch) for e in fitted.fit()] == [(1, 1), (1, 2), (2, 1), (2, 2)]
    assert trained_on == [["t0", "t1"]] * 4
    assert seen == {"epochs": {0, 1}, "bags": [16, 16]}


def test_each_clip_group_is_clipped_on_its_own():
    class Grouped(MeanPooling):
        def steps(self, labels, size, rng):
            return [[0]]

        def clip_groups(self):
            return [[parameter] for parameter in self.parameters()]

    head = Grouped(TASK, NoOptions())
    before = [parameter.detach().clone() for parameter in head.parameters()]
    trainer(head, epochs=1, learning_rate=1.0, max_gradient_norm=0.01).fit()
    moved = [(new - old).norm().item() for old, new in zip(before, head.parameters(), strict=True)]
    assert moved == pytest.approx([0.01, 0.01], rel=1e-3)


@pytest.mark.parametrize(
    ("slides", "tiles", "joins", "size"),
    [
        (159, 5, True, 1),
        (240, 5, True, 3),
        (240, 160, True, 2),
        (240, 161, True, 1),
        (240, 5, False, 1),
    ],
)
def test_only_a_large_cohort_of_small_bags_gets_larger_steps(
    trained_on, slides, tiles, joins, size
):
    fitted = trainer(val={}, epochs=1, joins_small_bags=joins)
    fitted.train, bag = {str(n): n % 2 for n in range(slides)}, Bag(torch.randn(tiles, 16))
    fitted.load = lambda name: bag
    fitted.fit()
    assert set(map(len, trained_on)) == {size}


def test_tiny_classes_that_differ_only_by_chance_are_drawn_equally_often(trained_on):
    fitted = trainer(epochs=1)
    fitted.train = dict(list(TRAIN.items())[:5])
    fitted.fit()
    assert np.mean([TRAIN[name] for (name,) in trained_on]) == 0.5


def test_the_validation_logits_are_those_of_the_epoch_that_is_kept():
    flipped = {name: 1 - label for name, label in VAL.items()}
    fitted = trainer(val=flipped)
    assert not fitted.fit()[-1].kept
    assert fitted.validation == steps.labelled_logits(fitted.classifier, fitted.read, flipped)
