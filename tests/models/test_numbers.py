import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge

from pgcidl import PgcidlError
from pgcidl.models import registry
from pgcidl.models.bag import Bag
from pgcidl.models.contract import Progress, Task, hazard_losses, squared_errors
from pgcidl.models.covariates import CovariateModel
from pgcidl.models.pgcidl import number
from pgcidl.training.steps import epoch_plan

FOR_CLASSES = {"pgcidl-paper", "clam-mb", "dsmil", "ibmil-ds", "frmil", "dgr-mil"}


@pytest.mark.parametrize("name", registry.MODELS)
def test_each_model_learns_a_risk_with_a_heatmap_or_refuses_by_name(name):
    task = Task.of_number(8, hazard_losses)
    if name in FOR_CLASSES:
        with pytest.raises(PgcidlError, match=f"^{name} learns only classes"):
            registry.build_model(name, task, {})
        return
    model, bags = registry.build_model(name, task, {}).eval(), [Bag(torch.randn(9, 8))] * 2
    labels = torch.tensor([[0.001, 1.0], [0.002, 1.0]])  # early events, so the risk must rise
    plan = epoch_plan(model, dict(enumerate(labels.tolist())), 1, np.random.default_rng(0), False)
    assert sorted(np.concatenate(plan)) == [0, 1]
    before = model(bags[0].features)
    logits, bias = before.logits, before.bias is not None and before.bias.clone()
    model.loss(bags, labels, Progress(0, 1, 0)).backward()
    torch.optim.SGD(model.parameters(), 1e-4).step()
    assert model.logits(bags)[0] > logits
    assert before.scores.shape == (9, 1) and before.scores.std() > 0
    if before.contributions is not None:
        assert torch.allclose(before.contributions.sum(0) + bias, logits, atol=1e-5)


def test_ridge_equals_scikit_learns_for_both_losses(monkeypatch):
    monkeypatch.setattr(number, "_PENALTIES", torch.tensor([0.3], dtype=torch.float64))
    rng, folds = np.random.default_rng(0), torch.arange(80) % 4
    inputs, exposures = rng.normal(1, 2, (80, 5)), rng.uniform(0.1, 2, 80)
    events = 1.0 * (inputs[:, 0] + rng.normal(size=80) > 1)
    found = number.fit_ridge(torch.tensor(inputs), torch.tensor(events), folds, squared_errors)
    expected = Ridge(80 * float(found.penalty)).fit(inputs, events)
    assert [found.bias, *found.weight] == pytest.approx(
        [expected.intercept_, *expected.coef_], abs=2e-3
    )
    labels = torch.tensor(np.c_[exposures, events])
    found = number.fit_ridge(torch.tensor(inputs), labels, folds, hazard_losses)
    expected = PoissonRegressor(alpha=float(found.penalty) / exposures.mean(), tol=1e-8)
    expected.fit(inputs, events / exposures, exposures)
    assert [found.bias, *found.weight] == pytest.approx(
        [expected.intercept_, *expected.coef_], abs=2e-3
    )


def test_the_penalty_is_large_for_noise_and_small_for_a_signal():
    inputs, folds = torch.randn(100, 40), torch.arange(100) % 10
    noise, signal = (
        number.fit_ridge(inputs, labels, folds, squared_errors)
        for labels in (torch.randn(100), inputs[:, 0])
    )
    assert noise.penalty > 3 and signal.penalty < 0.3 and signal.weight[0] > 0.7


def test_covariates_are_a_logistic_regression_that_takes_gaps_and_new_categories():
    rng = np.random.default_rng(0)
    ages, is_late = rng.normal(60, 10, 200), rng.random(200) < 0.5
    labels = ((ages - 60) / 10 + is_late + rng.normal(size=200) > 0.5).astype(int)
    bags = [[[str(age), "III" if late else " i"]] for age, late in zip(ages, is_late, strict=True)]
    model = CovariateModel.fit(bags, labels.tolist(), Task(0, 2))
    terms = np.c_[(ages - ages.mean()) / ages.std(), is_late, ~is_late]
    expected = LogisticRegression(C=2).fit(terms, labels).decision_function(terms)
    assert np.diff(model.alone(bags))[:, 0] == pytest.approx(expected, abs=0.02)
    mean = str(ages.mean())
    cells = [[mean, "I"], ["", "I"], [mean, "IV"], [mean, "iii"]]
    early, unknown_age, new, late = np.diff(model.alone([[slide] for slide in cells]))[:, 0]
    assert unknown_age == pytest.approx(early) and early < new < late
