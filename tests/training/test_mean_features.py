"""The ridge model of mean features, against scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn import linear_model
from sklearn.metrics import log_loss
from sklearn.utils.class_weight import compute_sample_weight

from pgcidl.models.contract import Task, hazard_losses, squared_errors
from pgcidl.training.mean_features import PENALTIES, Ridge

COUNT = 120


def drawn(width):
    """Centred, correlated inputs, and a signal in them."""
    rng = np.random.default_rng(width)
    inputs = rng.normal(size=(COUNT, width)) + rng.normal(size=(COUNT, 1))
    inputs -= inputs.mean(0)
    return inputs, inputs[:, 0] - inputs[:, 1] + rng.normal(size=COUNT)


def ridge_of(inputs, labels, task):
    return Ridge(torch.from_numpy(inputs), torch.from_numpy(labels), task)


def outputs_of(inputs, labels, task, penalty):
    weights, bias = ridge_of(inputs, labels, task).fit(penalty)
    return torch.from_numpy(inputs) @ weights + bias


def logistic(inputs, labels, penalty):
    # With two classes it has one row, which is the difference of our two.
    strength = (2 if labels.max() == 1 else 1) / (penalty * len(labels))
    model = linear_model.LogisticRegression(C=strength, class_weight="balanced", tol=1e-8)
    return model.set_params(max_iter=2000).fit(inputs, labels)


@pytest.mark.parametrize("penalty", [0.004, 1.0])
@pytest.mark.parametrize(("width", "cuts"), [(8, [1]), (8, [-1, 1.5]), (200, [1])])
def test_classes_get_the_probabilities_of_a_balanced_logistic_regression(width, cuts, penalty):
    inputs, signal = drawn(width)
    labels = np.searchsorted(cuts, signal)
    found = outputs_of(inputs, labels, Task(width, len(cuts) + 1), penalty).softmax(1)
    wanted = logistic(inputs, labels, penalty).predict_proba(inputs)
    assert found.numpy() == pytest.approx(wanted, abs=3e-3)


@pytest.mark.parametrize("width", [8, 200])
def test_a_number_gets_the_values_of_a_ridge_regression(width):
    inputs, signal = drawn(width)
    found = outputs_of(inputs, signal, Task.of_number(width, squared_errors), 0.25)
    wanted = linear_model.Ridge(0.25 * COUNT).fit(inputs, signal).predict(inputs)
    assert found[:, 0].numpy() == pytest.approx(wanted, abs=1e-3)


def test_a_risk_is_that_of_a_poisson_regression_on_the_baseline_hazard():
    inputs, signal = drawn(8)
    exposures = np.random.default_rng(0).uniform(0.1, 1.5, COUNT)
    events = signal > 0
    task = Task.of_number(8, hazard_losses)
    found = outputs_of(inputs, np.c_[exposures, events], task, 0.06)
    model = linear_model.PoissonRegressor(alpha=0.06 / exposures.mean(), tol=1e-8)
    wanted = model.fit(inputs, events / exposures, exposures).predict(inputs)
    assert found[:, 0].numpy() == pytest.approx(np.log(wanted), abs=3e-3)


@pytest.mark.parametrize("width", [4, 60])
def test_the_penalty_has_the_lowest_loss_on_the_inner_folds(width):
    inputs, signal = drawn(width)
    labels = (signal > 0.5).astype(np.int64)
    folds = np.arange(COUNT) % 3
    losses = {}
    for penalty in PENALTIES.tolist():
        held_out = np.zeros((COUNT, 2))
        for is_out in folds == np.arange(3)[:, None]:
            model = logistic(inputs[~is_out], labels[~is_out], penalty)
            held_out[is_out] = model.predict_proba(inputs[is_out])
        weights = compute_sample_weight("balanced", labels)
        losses[penalty] = log_loss(labels, held_out, sample_weight=weights)
    chosen = ridge_of(inputs, labels, Task(width, 2)).best_penalty(torch.from_numpy(folds))
    assert losses[chosen] == pytest.approx(min(losses.values()), abs=2e-3)
