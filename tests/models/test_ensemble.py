import numpy as np
import torch

from pgcidl import create_model
from pgcidl.models.classifier import Classifier
from pgcidl.models.contract import Bag
from pgcidl.models.ensemble import explain


def members(count):
    return [Classifier(create_model("pgcidl-paper", 8, 2)).eval() for _ in range(count)]


@torch.no_grad()
def test_several_models_average_their_logits_and_still_add_up():
    models, bag = members(3), Bag(torch.randn(40, 8))
    joint = explain(models, [bag] * 3)
    wanted = np.mean([model(bag).logits for model in models], axis=0)
    np.testing.assert_allclose(joint.logits, wanted, atol=1e-6)
    np.testing.assert_allclose(joint.bias + joint.contributions.sum(0), wanted, atol=1e-6)


@torch.no_grad()
def test_two_models_paint_tumour_only_where_both_do():
    models, bag = members(2), Bag(torch.randn(60, 8))
    first, second = (model(bag).grouping.factors.numpy() for model in models)
    factor_map = explain(models, [bag] * 2).factor_map
    assert (first != second).any()
    np.testing.assert_array_equal(factor_map.factors == 0, (first == 0) & (second == 0))
    np.testing.assert_array_equal(factor_map.agreement, np.where(first == second, 1, 0.5))


@torch.no_grad()
def test_the_prediction_without_a_factor_is_the_model_run_on_the_rest():
    (model,), features = members(1), torch.randn(40, 8)
    factor_map = explain([model], [Bag(features)]).factor_map
    for factor, logits in enumerate(factor_map.logits_without):
        rest = features[factor_map.factors != factor]
        np.testing.assert_allclose(logits, model(Bag(rest)).logits)
    single = explain([model], [Bag(features[:1])])
    assert single.factor_map.logits_without[0] is None
    np.testing.assert_array_equal(single.factor_map.logits_without[1], single.logits)


def test_one_slides_part_of_a_shifted_explanation_still_adds_up():
    whole = explain(members(2), [Bag(torch.randn(40, 8))] * 2)
    part = whole.shifted(np.array([0, 2.0])).of_tiles(slice(10, 25))
    np.testing.assert_array_equal(part.contributions, whole.contributions[10:25])
    np.testing.assert_array_equal(part.factor_map.factors, whole.factor_map.factors[10:25])
    np.testing.assert_allclose(part.logits - whole.logits, [0, 2])
    np.testing.assert_allclose(part.bias + part.contributions.sum(0), part.logits, atol=1e-6)


def test_standardisation_is_over_all_training_tiles_and_spares_constant_features():
    (model,), tiles = members(1), 5 + 3 * torch.randn(50, 8)
    tiles[:, 0] = 2
    model.fit_standardisation([Bag(tiles[:7]), Bag(tiles[7:])])
    result = model.standardised(Bag(tiles)).features
    torch.testing.assert_close(result.mean(0), torch.zeros(8))
    torch.testing.assert_close(result.std(0, correction=0), torch.tensor([0.0] + [1.0] * 7))
