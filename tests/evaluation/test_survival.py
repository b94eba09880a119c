import itertools
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from pgcidl.evaluation import survival
from pgcidl.evaluation.survival import c_index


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
        patch.setattr("pgcidl.evaluation.survival._COMPARED_AT_ONCE", at_once)
        found = c_index(np.array([np.ones(count), counts]), outcomes, risks[:, None])
    resample = harrell(outcomes.repeat(counts, 0), risks.repeat(counts))
    assert found == pytest.approx([harrell(outcomes, risks), resample], nan_ok=True)


@pytest.mark.parametrize("seed", range(3))
def test_curves_and_tests_equal_independent_ones(seed):
    outcomes, risks = sample(seed)
    high = risks > 0
    curve = stats.ecdf(censored(outcomes)).sf
    at = np.arange(0, 20, 0.5)
    assert survival.kaplan_meier(outcomes).at(at) == pytest.approx(curve.evaluate(at))
    test = stats.logrank(censored(outcomes[high]), censored(outcomes[~high]))
    usual = {"statistic": test.statistic**2, "p": test.pvalue}
    assert survival.log_rank(outcomes, high, False) == pytest.approx(usual)
    halved = {"statistic": test.statistic**2 / 2, "p": stats.chi2.sf(test.statistic**2 / 2, 1)}
    assert survival.log_rank(outcomes, high, True) == pytest.approx(halved)


def efron(beta, outcomes, high):
    """Cox's negative log partial likelihood."""
    times, events = outcomes.T
    hazards = np.exp(beta * high)
    total = 0
    for time in set(times[events == 1]):
        tied = (times == time) & (events == 1)
        gone = np.arange(tied.sum()) / tied.sum() * hazards[tied].sum()
        total += np.log(hazards[times >= time].sum() - gone).sum() - beta * high[tied].sum()
    return total


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("site_count", [1, 4, 25])
def test_hazard_ratios_equal_independent_ones(seed, site_count):
    outcomes, risks = sample(seed)
    high = risks > 0
    sites = np.arange(60) % site_count

    def loss(beta):
        return sum(efron(beta, outcomes[sites == n], high[sites == n]) for n in range(site_count))

    beta = optimize.minimize_scalar(loss).x
    error = ((loss(beta + 1e-3) - 2 * loss(beta) + loss(beta - 1e-3)) / 1e-6) ** -0.5
    strata = sites if site_count > 1 else None
    for cross_validated, factor in ((False, 1), (True, np.sqrt(2))):
        found = survival.hazard_ratio(outcomes, high, cross_validated, sites=strata)
        expected = np.exp(beta + np.array([0, -1.96, 1.96]) * factor * error)
        assert [found["value"], *found["ci"]] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("p", [0.001, 0.049, 0.051, 0.3])
@pytest.mark.parametrize("has_effect", [False, True])
def test_a_hazard_ratios_interval_agrees_with_the_given_p(p, has_effect):
    outcomes, risks = sample(0, 200)
    high = risks > 0 if has_effect else np.arange(200) % 2
    low, top = survival.hazard_ratio(outcomes, high, True, p=p)["ci"]
    assert (not low <= 1 <= top) == (p < 0.05)


def test_intervals_of_a_curve_are_on_the_log_log_scale():
    outcomes, _ = sample(0)
    with warnings.catch_warnings(action="ignore"):  # SciPy has no interval where the curve is 0
        wanted = stats.ecdf(censored(outcomes)).sf.confidence_interval(method="log-log")
    for time in (1, 4, 9):
        ends = [float(wanted.low.evaluate(time)), float(wanted.high.evaluate(time))]
        assert survival.kaplan_meier(outcomes).estimate(time)["ci"] == pytest.approx(ends)


def test_a_curve_at_one_or_zero_has_an_exact_interval():
    times = np.arange(1.0, 11)
    no_events = survival.kaplan_meier(np.c_[times, np.zeros(10)])
    assert no_events.estimate(4)["ci"] == pytest.approx(stats.binomtest(7, 7).proportion_ci())
    all_events = survival.kaplan_meier(np.c_[times, np.ones(10)])
    assert all_events.estimate(12)["ci"] == pytest.approx(stats.binomtest(0, 10).proportion_ci())
    only_the_last = survival.kaplan_meier(np.c_[times, times == 10])
    assert only_the_last.estimate(10)["ci"] == pytest.approx(stats.binomtest(0, 1).proportion_ci())


def test_the_cumulative_hazard_is_shared_by_tied_times():
    outcomes = np.array([[1, 1], [1, 1], [1, 0], [2, 0], [3, 1]], float)
    assert survival.cumulative_hazard(outcomes, [0, 1, 2, 3, 9]) == pytest.approx(
        [0, 2 / 5, 2 / 5, 7 / 5, 7 / 5]
    )
    assert survival.cumulative_hazard(outcomes, 1, np.log([2, 2, 2, 1, 1])) == pytest.approx(2 / 8)


def test_what_cannot_be_estimated_is_undefined():
    outcomes, first = np.array([[1, 1], [2, 1], [3, 0], [4, 0]], float), np.arange(4) < 2
    assert survival.hazard_ratio(outcomes, first, False)["value"] is None  # it would be infinite
    for sites in (1 * first, np.arange(4)):  # no site has both groups
        assert survival.hazard_ratio(outcomes, first, False, sites=sites)["value"] is None
    assert survival.log_rank(outcomes, np.ones(4, bool), False) is None
    assert survival.kaplan_meier(outcomes).estimate(5)["value"] is None
    assert survival.kaplan_meier(outcomes[2:]).estimate(3)["value"] == 1
