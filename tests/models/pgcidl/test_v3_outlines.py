"""What `pgcidl-v3` learns from the outlines of simulated slides."""

from dataclasses import replace

import pytest
import torch
from models.pgcidl.planted import (
    AXES,
    LESION,
    RIM,
    WIDTH,
    accuracy,
    cohort,
    dice,
    fitted,
    share_of,
    slide,
)
from torch.nn import functional

from pgcidl.models.bag import Outline
from pgcidl.models.contract import Task
from pgcidl.models.pgcidl.scores import BACKGROUND, MICROENVIRONMENT, TUMOUR

OUTLINED = Task(WIDTH, 2, normal_class=0, is_outlined=True)
# It goes with the label as surely as the lesion does, so only outlines can tell the two apart.
BYSTANDER = 4.5, 3 * AXES[2]


def outlined(layers, factors, rest=BACKGROUND):
    """A bag whose outline gives each layer a factor. The `rest` is unlabelled if that is None."""
    bag, truth = slide(*layers)
    by_layer = torch.tensor([*factors, 3 if rest is None else rest])
    shares = functional.one_hot(by_layer[truth], 4)[:, :3].float()
    is_marked = shares.any(1)
    return replace(bag, outline=Outline(shares, bag.stored[is_marked], shares[is_marked]))


@pytest.mark.parametrize("outlines", [16, 3])
def test_outlines_tell_tumour_from_other_tissue_that_goes_with_the_label(outlines):
    layers = LESION, BYSTANDER
    bags, labels = cohort(32, [], layers)
    tested = [slide(*layers) for _ in range(10)]
    from_labels = dice(fitted(bags, labels), tested)
    for number in range(outlines):
        bags[2 * number + 1] = outlined(layers, [TUMOUR, BACKGROUND])
    model = fitted(bags, labels, OUTLINED)
    assert from_labels < 0.6
    assert dice(model, tested) > 0.75
    assert accuracy(model, *cohort(20, [], layers)) >= 0.95


@pytest.mark.parametrize("outlines", [32, 3])
def test_without_a_normal_class_outlines_show_the_tumour_that_the_subtypes_share(outlines):
    subtypes = [[(1.5, 3 * AXES[0] + 4 * AXES[axis]), (4, 3 * AXES[0])] for axis in (2, 3)]
    bags, labels = cohort(32, *subtypes)
    bags[:outlines] = [outlined(subtypes[label], [TUMOUR, TUMOUR]) for label in labels[:outlines]]
    model = fitted(bags, labels, Task(WIDTH, 2, is_outlined=True))
    for layers in subtypes:
        assert dice(model, [slide(*layers) for _ in range(5)], (0, 1)) > 0.85
    assert accuracy(model, *cohort(20, *subtypes)) >= 0.9


def test_outlines_of_tumour_alone_are_enough_beside_normal_slides():
    bags, labels = cohort(24, [], [LESION])
    bags[1::2] = [outlined([LESION], [TUMOUR], rest=None) for _ in range(12)]
    model = fitted(bags, labels, OUTLINED)
    assert dice(model, [slide(LESION) for _ in range(10)]) > 0.75


def test_a_microenvironment_that_outlines_taught_is_shown_even_without_tumour():
    bags, _ = cohort(24, [], [RIM])
    bags += [outlined([LESION, RIM], [TUMOUR, MICROENVIRONMENT]) for _ in range(16)]
    model = fitted(bags, [0] * 24 + [1] * 16, OUTLINED)
    assert dice(model, [slide(LESION, RIM) for _ in range(10)], [1], MICROENVIRONMENT) > 0.8
    normal = [slide(RIM) for _ in range(10)]
    assert dice(model, normal, [0], MICROENVIRONMENT) > 0.8
    assert share_of(TUMOUR, model, normal) == 0


@pytest.mark.parametrize("normal_class", [0, None])
def test_a_fold_without_any_outline_still_learns_the_classes(normal_class):
    layers = [(2.5, 3 * AXES[2])], [LESION]
    model = fitted(*cohort(24, *layers), Task(WIDTH, 2, normal_class, is_outlined=True))
    assert accuracy(model, *cohort(20, *layers)) >= 0.9
