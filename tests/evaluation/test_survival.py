import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from sklearn import metrics as reference

from pgcidl.evaluation import survival
from pgcidl.evaluation.chance import p_against_chance
from pgcidl.evaluation.number_metrics import NUMBER_METRICS, c_index


def sample(seed, count=60):
    """Times from 0 with many ties, and risks with ties that go with them."""
    rng = np.random.default_rng(seed)
    risks = rng.integers(-3, 4, count) / 2
    times = np.floor(rng.exponential(6 * np.exp(-risks / 2)))
    return np.c_[times, rng.random(count) < 0.6], risks


def censored(outcomes):
    return stats.CensoredData.right_censored(outcomes[:, 0], outcomes[:, 1] == 0)


def harrell(outcomes, risks):
    credits = [
        (risk > other) + (risk == other) / 2
        for ((time, event), risk), ((later, too), other) in itertools.permutations(
            zip(outcomes.tolist(), risks.tolist(), strict=True), 2
        )
        if event and (time < later or (time == later and not too))
    ]
    return np.mean(credits) if credits else np.nan


@given(st.integers(0, 999), st.integers(1, 40), st.sampled_from([1, 5, 256]))
def test_the_c_index_counts_pairs_as_harrell_does_in_any_resample(seed, count, at_once):
    outcomes, risks = sample(seed, count)
    counts = np.random.default_rng(seed).integers(3, size=count)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pgcidl.evaluation.number_metrics._COMPARED_AT_ONCE", at_once)
        found = c_index(np.array([np.ones(count), counts]), outcomes, risks[:, None])
    resample = harrell(outcomes.repeat(counts, 0), risks.repeat(counts))
    assert found == pytest.approx([harrell(outcomes, risks), resample], nan_ok=True)


@pytest.mark.parametrize("seed", range(3))
def test_curves_tests_and_ratios_equal_independent_ones(seed):
    outcomes, risks = sample(seed)
    (times, events), high = outcomes.T, risks > 0
    curve, at = stats.ecdf(censored(outcomes)).sf, np.arange(0, 20, 0.5)
    assert survival.kaplan_meier(outcomes).at(at) == pytest.approx(curve.evaluate(at))
    test = stats.logrank(censored(outcomes[high]), censored(outcomes[~high]))
    assert survival.log_rank(outcomes, high) == pytest.approx(test.statistic**2)

    def efron(beta):
        hazards, total = np.exp(beta * high), 0
        for time in set(times[events == 1]):
            tied = (times == time) & (events == 1)
            gone = np.arange(tied.sum()) / tied.sum() * hazards[tied].sum()
            total += np.log(hazards[times >= time].sum() - gone).sum() - beta * high[tied].sum()
        return total

    beta = optimize.minimize_scalar(efron).x
    error = ((efron(beta + 1e-3) - 2 * efron(beta) + efron(beta - 1e-3)) / 1e-6) ** -0.5
    found = survival.hazard_ratio(outcomes, high)
    expected = np.exp(beta + np.array([0, -1.96, 1.96]) * error)
    assert [found["value"], *found["ci"]] == pytest.approx(expected, rel=1e-3)


def test_the_cumulative_hazard_is_shared_by_tied_times():
    outcomes = np.array([[1, 1], [1, 1], [1, 0], [2, 0], [3, 1]], float)
    assert survival.cumulative_hazard(outcomes, [0, 1, 2, 3, 9]) == pytest.approx(
        [0, 2 / 5, 2 / 5, 7 / 5, 7 / 5]
    )
    assert survival.cumulative_hazard(outcomes, 1, np.log([2, 2, 2, 1, 1])) == pytest.approx(2 / 8)


def test_what_cannot_be_estimated_is_undefined():
    outcomes, first = np.array([[1, 1], [2, 1], [3, 0], [4, 0]], float), np.arange(4) < 2
    assert survival.hazard_ratio(outcomes, first)["value"] is None  # it would be infinite
    assert survival.log_rank(outcomes, np.ones(4, bool)) is None
    assert survival.kaplan_meier(outcomes).estimate(5)["value"] is None
    assert survival.kaplan_meier(outcomes[2:]).estimate(3)["value"] == 1


def test_metrics_of_numbers_equal_scikit_learns():
    rng = np.random.default_rng(0)
    truth = 1e6 + rng.normal(size=30)
    values, counts = truth + rng.normal(size=30), rng.integers(3, size=30)
    expected = {
        "pearson_r": stats.pearsonr(truth.repeat(counts), values.repeat(counts)).statistic,
        "r2": reference.r2_score(truth, values, sample_weight=counts),
        "mean_absolute_error": reference.mean_absolute_error(truth, values, sample_weight=counts),
    }
    found = {n: m(1.0 * counts[None], truth, values[:, None])[0] for n, m in NUMBER_METRICS.items()}
    assert found == pytest.approx(expected)
    assert np.isnan(NUMBER_METRICS["pearson_r"](np.ones((1, 30)), truth, np.full((30, 1), 0.1)))


def test_chance_is_rarely_significant_only_if_cross_validation_is_allowed_for():
    rng, called = np.random.default_rng(0), {True: 0, False: 0}
    inputs, fold = rng.normal(size=(100, 30)), np.arange(100) % 5
    kernel = inputs @ inputs.T * (fold[:, None] != fold)
    for _ in range(600):
        labels = rng.normal(size=(100, 1))
        for allowed in called:
            p = p_against_chance(labels - labels.mean(), kernel @ labels, np.arange(100), allowed)
            called[allowed] += p < 0.05
    assert called[True] <= 30 < called[False]
