"""A seeded share of `benchmarks/error_rates.py`."""

import functools
import runpy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from scipy import stats

sim = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "benchmarks/error_rates.py"))


def highest(rate, studies):
    """The share of errors that a true `rate` exceeds once in a hundred times."""
    return stats.binom.ppf(0.99, studies, rate) / studies


@pytest.mark.parametrize("design", sim.DESIGNS, ids=lambda design: design.name)
def test_the_test_against_chance_keeps_its_level_and_has_power(design):
    for variant in (design, design.in_folds()):
        assert sim.error_on_noise(sim.against_chance, variant, 200) <= 0.07
    assert sim.rates(sim.against_chance, design.in_folds(4), 20).found >= 0.8


@pytest.mark.parametrize(
    ("trial", "design", "studies"),
    [
        (sim.log_rank, sim.SURVIVAL.in_folds(), 500),
        (sim.hazard_ratio, sim.SURVIVAL.in_folds(), 60),
        (sim.screen, sim.BALANCED.in_folds(), 50),
        (sim.site_test, replace(sim.FEW, sites=3), 100),
        (sim.anova, sim.FEW, 200),
        (sim.between_groups, sim.NUMBER.in_folds(), 200),
        (sim.between_groups, sim.SURVIVAL.in_folds(), 200),
        (sim.calibration_slope, sim.BALANCED.in_folds(), 100),
    ],
)
def test_other_tests_keep_their_level(trial, design, studies):
    assert sim.error_on_noise(trial, design, studies) <= highest(0.05, studies)


@pytest.mark.parametrize(
    ("trial", "design"),
    [
        (sim.interval, sim.FEW),
        (sim.interval, sim.NUMBER),
        (functools.partial(sim.interval, is_within=True), replace(sim.BALANCED, sites=5)),
        (sim.kaplan_meier, 0.97),
        (sim.kaplan_meier, 0.1),
    ],
)
def test_intervals_hold_the_truth(trial, design):
    assert sim.rates(trial, design, 80).missed <= highest(0.05, 80)


def test_conformal_sets_miss_at_their_rate():
    assert sim.rates(sim.conformal_sets, sim.THREE, 40).missed == pytest.approx(0.1, abs=0.025)
