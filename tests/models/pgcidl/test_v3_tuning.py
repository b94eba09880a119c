"""The map that `pgcidl-v3` holds an encoder to, and its threshold after that."""

import copy

import pytest
import torch
from models.pgcidl.planted import LESION, accuracy, cohort, fitted, slide


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return fitted(*cohort(32, [], [LESION]))


@pytest.mark.parametrize("label", [0, 1])
def test_the_held_map_is_the_lesion_unless_the_label_denies_it(model, label):
    bag, truth = slide(LESION)
    rows = torch.arange(bag.tiles)
    bag = model.standardised(bag)
    chances = model.head.map_targets(bag, label, rows, bag.features[:, None, None])[:, 0, 0, 0]
    assert chances[truth == 0].mean() == pytest.approx(label, abs=0.2)
    assert chances[truth != 0].mean() < 0.05


def test_held_out_slides_move_a_threshold_that_has_drifted(model):
    drifted = copy.deepcopy(model)
    tested = cohort(40, [], [LESION])
    with torch.no_grad():
        drifted.head.bias -= drifted.logits(tested[0][::2])[:, 1].median()
    assert accuracy(drifted, *tested) < 0.85
    bags, labels = cohort(30, [], [LESION])
    drifted.head.remeasure(zip(map(drifted.standardised, bags), labels, strict=True), False)
    assert accuracy(drifted, *tested) >= 0.95
