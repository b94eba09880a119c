"""What `pgcidl-v3` learns from the labels of simulated slides."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from models.pgcidl.planted import (
    AXES,
    GRID,
    LESION,
    RIM,
    TWO_CLASSES,
    WIDTH,
    accuracy,
    cohort,
    dice,
    fitted,
    share_of,
    slide,
    trainer,
)
from sklearn.metrics import f1_score, roc_auc_score

from pgcidl.models.bag import Bag
from pgcidl.models.contract import Task
from pgcidl.models.pgcidl.scores import BACKGROUND, MICROENVIRONMENT, TUMOUR
from pgcidl.models.training_set import Origin


@pytest.fixture(scope="module")
def lesion_model():
    torch.manual_seed(1)
    return fitted(*cohort(40, [], [LESION]))


def margins(model, bags):
    return model.logits(bags).diff()[:, 0]


def test_it_finds_and_outlines_a_lesion_and_leaves_normal_slides_blank(lesion_model):
    assert lesion_model.head.uses_positions()
    assert accuracy(lesion_model, *cohort(40, [], [LESION])) >= 0.95
    assert dice(lesion_model, [slide(LESION) for _ in range(10)]) > 0.8
    assert share_of(BACKGROUND, lesion_model, [slide() for _ in range(10)]) == 1


def test_it_invents_no_microenvironment_where_there_is_none(lesion_model):
    assert share_of(MICROENVIRONMENT, lesion_model, [slide(LESION) for _ in range(10)]) < 0.01


def test_a_small_lesion_is_found_in_a_slide_ten_times_larger_than_any_in_training(lesion_model):
    cells = torch.cartesian_prod(torch.arange(57), torch.arange(57))
    features = torch.randn(len(cells), WIDTH)
    lesion = (cells - 40).float().norm(dim=1) <= 2.5
    clean = lesion_model(Bag(features, cells))
    found = lesion_model(Bag(features + lesion[:, None] * LESION[1], cells))
    assert clean.logits.argmax() == 0
    assert (clean.grouping.factors == BACKGROUND).all()
    assert found.logits.argmax() == 1
    assert f1_score(lesion, found.grouping.factors == TUMOUR) > 0.7


def test_it_learns_to_find_lesions_of_five_tiles_in_two_thousand_without_positions():
    def large(label):
        features = torch.randn(2000, WIDTH)
        features[:5] += label * 6 * AXES[0]
        return Bag(features)

    labels = [0, 1] * 15
    model = fitted([large(label) for label in labels], labels)
    assert accuracy(model, [large(label) for label in labels], labels) >= 0.9
    red = torch.stack([model(large(1)).grouping.factors == TUMOUR for _ in range(10)]).float()
    assert red[:, :5].mean() > 0.9
    assert red[:, 5:].mean() < 0.01


def test_it_finds_a_faint_wide_lesion_among_many_features_in_its_few_passes():
    width = 256
    nuisance = torch.randn(8, width) / 3

    def large(label):
        features = torch.randn(3000, width) + (torch.randn(3000, 8) + torch.randn(8) / 2) @ nuisance
        features[:300, :4] += label * 2
        return Bag(features)

    labels = [0, 1] * 15
    model = fitted([large(label) for label in labels], labels, Task(width, 2, normal_class=0))
    assert roc_auc_score(np.arange(3000) < 300, model(large(1)).scores[:, 1]) > 0.95


def test_it_maps_lesions_though_some_labels_are_wrong():
    bags, labels = cohort(60, [], [LESION])
    bags[::20] = [slide(LESION)[0] for _ in range(3)]
    model = fitted(bags, labels)
    assert dice(model, [slide(LESION) for _ in range(10)]) > 0.8
    assert accuracy(model, *cohort(40, [], [LESION])) >= 0.95


def test_the_microenvironment_is_tissue_of_its_own_kind_and_only_beside_tumour():
    bags, _ = cohort(48, [], [LESION, RIM], [RIM], [LESION, RIM])
    model = fitted(bags, [0, 1] * 24)
    tested = [slide(LESION, RIM) for _ in range(10)]
    assert dice(model, tested) > 0.8
    assert dice(model, tested, [1], MICROENVIRONMENT) > 0.7
    for alone in (RIM, LESION):
        assert share_of(MICROENVIRONMENT, model, [slide(alone) for _ in range(10)]) < 0.02
    for bag, _ in tested:
        effects = model(bag).grouping.effects
        assert effects[TUMOUR] > effects[MICROENVIRONMENT]


@pytest.mark.parametrize("ordinal", [False, True])
def test_a_pattern_that_all_grades_share_is_tumour_and_the_grade_is_read_within_it(ordinal):
    cores = [(1.5, 3 * AXES[0] + 4 * AXES[axis]) for axis in (2, 3)]
    layers = [], [LESION], [cores[0], LESION], [cores[1], LESION]
    model = fitted(*cohort(48, *layers), Task(WIDTH, 4, 0, ordinal))
    assert dice(model, [slide(*layers[1]) for _ in range(10)]) > 0.8
    assert dice(model, [slide(*layers[2]) for _ in range(10)], (0, 1)) > 0.8
    assert accuracy(model, *cohort(40, *layers)) > 0.85


def test_without_a_normal_class_each_subtype_shows_its_own_marker():
    layers = [[(2.5, 3 * AXES[axis])] for axis in range(3)]
    model = fitted(*cohort(45, *layers), Task(WIDTH, 3))
    assert accuracy(model, *cohort(30, *layers)) > 0.9
    for own in layers:
        assert dice(model, [slide(*own) for _ in range(5)]) > 0.7


def test_scattered_lesions_are_not_smoothed_and_need_not_touch():
    def scattered(*layers):
        bag, truth = slide(*layers)
        order = torch.randperm(len(GRID))
        return replace(bag, stored=bag.stored[order]), truth[order]

    lesion = 3, 7 * AXES[0]
    labels = [0, 1] * 20
    model = fitted([scattered(*[lesion] * label)[0] for label in labels], labels)
    assert not model.head.uses_positions()
    assert dice(model, [scattered(lesion) for _ in range(5)]) > 0.9


@pytest.mark.parametrize("smoothing", ["auto", "on"])
def test_one_training_slide_without_positions_turns_smoothing_off(smoothing):
    bags, labels = cohort(20, [], [LESION])
    bags[0] = replace(bags[0], cells=None)
    assert not fitted(bags, labels, smoothing=smoothing).head.uses_positions()


@pytest.mark.parametrize(("balanced", "wanted"), [(False, 0.2), (True, 0.5)])
def test_without_a_signal_it_answers_with_the_classes_shares_or_evenly(balanced, wanted):
    bags = [Bag(torch.randn(5, WIDTH)) for _ in range(150)]
    model = fitted(bags, [0, 0, 0, 0, 1] * 30, balanced=balanced)
    assert float(margins(model, bags).sigmoid().mean()) == pytest.approx(wanted, abs=0.08)


def test_on_labels_that_only_name_the_patient_the_out_of_fold_logits_are_at_chance():
    width = 64
    bags = []
    for patient in range(60):
        look = torch.randn(width)
        origin = Origin(str(patient))
        bags += [Bag(look + 0.3 * torch.randn(4, width), origin=origin) for _ in range(2)]
    labels = [0, 0, 1, 1] * 30
    fitting = trainer(bags, labels, Task(width, 2, 0))
    out_of_fold = [np.diff(fitting.inner[str(n)].logits)[0] for n in range(len(labels))]
    assert roc_auc_score(labels, margins(fitting.classifier, bags)) > 0.8
    assert roc_auc_score(labels, out_of_fold) == pytest.approx(0.5, abs=0.15)


def test_the_out_of_fold_logits_are_on_the_scale_of_new_slides():
    layers = [], [(2.5, 1.5 * AXES[0])]
    bags, labels = cohort(60, *layers)
    fitting = trainer(bags, labels)
    out_of_fold = np.diff([fitting.inner[str(n)].logits for n in range(len(bags))])[:, 0]
    new = margins(fitting.classifier, cohort(100, *layers)[0]).numpy()
    gap = float(new[1::2].mean() - new[::2].mean())
    for label in (0, 1):
        assert out_of_fold[label::2].mean() == pytest.approx(new[label::2].mean(), abs=0.15 * gap)


def test_it_ignores_how_sites_differ_so_that_new_ones_score_better():
    def by_site(sites, bias):
        """Each site has one class and its own stain, which by `bias` goes with the class."""
        bags = []
        labels = []
        for site in range(sites):
            label = site % 2
            shift = (1.5 * torch.randn(1) + bias * label) * AXES[0] + 0.7 * label * AXES[1]
            for number in range(8):
                origin = Origin(f"{site}-{number}", str(site))
                bags.append(Bag(torch.randn(6, WIDTH) + shift, origin=origin))
                labels.append(label)
        return bags, labels

    known = by_site(12, bias=3)
    bags, labels = by_site(40, bias=0)
    plain = fitted(*known, Task(WIDTH, 2), site_penalty=0)
    damped = fitted(*known, Task(WIDTH, 2))
    plain_auc = roc_auc_score(labels, margins(plain, bags))
    assert roc_auc_score(labels, margins(damped, bags)) > plain_auc + 0.02


def test_a_seed_gives_the_same_fit_twice():
    bags, labels = cohort(12, [], [LESION, RIM])
    states = []
    for _ in range(2):
        torch.manual_seed(5)
        states.append(fitted(bags, labels).state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


DEGENERATE = {
    "two slides a class": (2, lambda label: Bag(torch.randn(30, WIDTH) + label, GRID[:30])),
    "one slide a class": (1, lambda label: Bag(torch.randn(30, WIDTH) + label, GRID[:30])),
    "one tile a slide": (6, lambda label: Bag(torch.randn(1, WIDTH) + label, GRID[:1])),
    "one feature varies": (6, lambda label: Bag((torch.randn(9, 1) + label) * AXES[0], GRID[:9])),
    "all features constant": (6, lambda label: Bag(torch.ones(9, WIDTH), GRID[:9])),
    "classes far apart": (6, lambda label: Bag(torch.randn(9, WIDTH) + 1e4 * label)),
    "one patient": (3, lambda label: Bag(torch.randn(9, WIDTH) + label, origin=Origin("a", "b"))),
}


@pytest.mark.parametrize(
    "task",
    [TWO_CLASSES, Task(WIDTH, 4, 0, ordinal=True), Task(WIDTH, 2)],
    ids=["two classes", "grades", "subtypes"],
)
@pytest.mark.parametrize("kind", DEGENERATE)
def test_a_degenerate_cohort_gives_a_finite_model(kind, task):
    each, make_bag = DEGENERATE[kind]
    labels = list(range(task.classes)) * each
    fitting = trainer([make_bag(label) for label in labels], labels, task)
    output = fitting.classifier(make_bag(1))
    weights = fitting.classifier.state_dict().values()
    for values in (*weights, output.logits, output.contributions, output.grouping.effects):
        assert values.isfinite().all()
    assert np.isfinite([slide.logits for slide in fitting.inner.values()]).all()


def test_separable_slides_fit_without_any_penalty():
    layers = [], [(4, 8 * AXES[0])]
    model = fitted(*cohort(12, *layers), penalty=0)
    assert accuracy(model, *cohort(12, *layers)) == 1
