import numpy as np
import pytest
import torch

from pgcidl import create_model
from pgcidl.models.bag import Bag
from pgcidl.models.classifier import Classifier, Ensemble
from pgcidl.models.registry import MODELS
from pgcidl.models.training_set import BagSummary

SCORE_TILES_ALONE = [name for name, model in MODELS.items() if model.traits.scores_tiles_alone]


def members(count):
    return [Classifier(create_model("pgcidl-paper", 8, 2)).eval() for _ in range(count)]


@torch.no_grad()
def test_several_models_average_their_logits_and_still_add_up():
    models, bag = members(3), Bag(torch.randn(40, 8))
    joint = Ensemble(models, [bag] * 3).explain()
    wanted = np.mean([model(bag).logits for model in models], axis=0)
    np.testing.assert_allclose(joint.logits, wanted, atol=1e-6)
    np.testing.assert_allclose(joint.bias + joint.contributions.sum(0), wanted, atol=1e-6)


@torch.no_grad()
def test_two_models_paint_tumour_only_where_both_do():
    models, bag = members(2), Bag(torch.randn(60, 8))
    first, second = (model(bag).grouping.factors.numpy() for model in models)
    factor_map = Ensemble(models, [bag] * 2).explain().factor_map
    assert (first != second).any()
    np.testing.assert_array_equal(factor_map.factors == 0, (first == 0) & (second == 0))
    np.testing.assert_array_equal(factor_map.agreement, np.where(first == second, 1, 0.5))


@torch.no_grad()
def test_the_prediction_without_a_factor_is_the_model_run_on_the_rest():
    (model,), features = members(1), torch.randn(40, 8)
    factor_map = Ensemble([model], [Bag(features)]).explain().factor_map
    for factor, logits in enumerate(factor_map.logits_without):
        rest = features[factor_map.factors != factor]
        np.testing.assert_allclose(logits, model(Bag(rest)).logits)
    single = Ensemble([model], [Bag(features[:1])]).explain()
    assert single.factor_map.logits_without[0] is None
    np.testing.assert_array_equal(single.factor_map.logits_without[1], single.logits)


def test_one_slides_part_of_a_shifted_explanation_still_adds_up():
    whole = Ensemble(members(2), [Bag(torch.randn(40, 8))] * 2).explain()
    part = whole.shifted(np.array([0, 2.0])).of_tiles(slice(10, 25))
    np.testing.assert_array_equal(part.contributions, whole.contributions[10:25])
    np.testing.assert_array_equal(part.factor_map.factors, whole.factor_map.factors[10:25])
    np.testing.assert_allclose(part.logits - whole.logits, [0, 2])
    np.testing.assert_allclose(part.bias + part.contributions.sum(0), part.logits, atol=1e-6)


def test_standardisation_is_over_all_training_tiles_and_spares_constant_features():
    (model,), tiles = members(1), 5 + 3 * torch.randn(50, 8)
    tiles[:, 0] = 2
    model.fit_standardisation(BagSummary.of(part.numpy()) for part in (tiles[:7], tiles[7:]))
    result = model.standardised(Bag(tiles)).features
    torch.testing.assert_close(result.mean(0), torch.zeros(8))
    torch.testing.assert_close(result.std(0, correction=0), torch.tensor([0.0] + [1.0] * 7))


def test_a_bags_summary_has_its_sums_and_mean_norm():
    tiles = np.random.default_rng(0).normal(3, 2, (20_000, 8)).astype(np.float32)
    summary, exact = BagSummary.of(tiles), tiles.astype(float)
    np.testing.assert_allclose(summary.sums, [exact.sum(0), (exact**2).sum(0)])
    assert summary.norm == pytest.approx(np.linalg.norm(exact, axis=1).mean())


@pytest.mark.parametrize("layout", ["grid", "shared cells", "none"])
@pytest.mark.parametrize("folds", [1, 3])
@pytest.mark.parametrize("name", SCORE_TILES_ALONE)
@torch.no_grad()
def test_removing_tiles_without_a_second_run_gives_what_one_would(name, folds, layout, monkeypatch):
    monkeypatch.setattr("pgcidl.models.classifier._MASKED_VALUES_AT_ONCE", 1000)
    models = [Classifier(create_model(name, 8, 3)).eval() for _ in range(folds)]
    if name == "pgcidl-v3":
        for number, model in enumerate(models):
            model.head.smooths.fill_(number != 1)
            model.head.weight.normal_(std=0.5)
            model.head.bias.normal_()
            model.head.sharpness.uniform_(0.5, 2)
    cells = torch.cartesian_prod(torch.arange(10), torch.arange(10))[torch.randperm(100)[:80]]
    cells = {"grid": cells, "shared cells": cells // 2, "none": None}[layout]
    features, kept = 4 * torch.randn(80, 8), (torch.rand(12, 80) < torch.rand(12, 1)).numpy()
    kept[:, 0], kept[0, 1:] = True, False
    parts = (Bag(features[rows], None if cells is None else cells[rows]) for rows in kept)
    wanted = [Ensemble(models, [part] * folds).explain().logits for part in parts]
    whole = Ensemble(models, [Bag(features, cells)] * folds)
    whole.explain()
    if layout != "shared cells":
        monkeypatch.setattr(Classifier, "forward", None)
    np.testing.assert_allclose(whole.logits_of_parts(kept), wanted, atol=1e-4)
