import pytest
from scipy.stats import chisquare

from pgcidl.models.training_set import real_imbalance, shrunk_shares


def test_the_factor_is_james_and_steins():
    assert real_imbalance([10, 20, 40]) == pytest.approx(1 - 2 / chisquare([10, 20, 40]).statistic)


@pytest.mark.parametrize("counts", [[3, 2, 2, 3], [5, 5, 5, 5], [98, 103, 100, 99]])
def test_counts_that_chance_explains_give_equal_shares(counts):
    assert shrunk_shares(counts) == pytest.approx([0.25] * 4)


def test_a_rare_class_stays_rare_and_an_absent_one_absent():
    assert shrunk_shares([94, 0, 6]) == pytest.approx([0.94, 0, 0.06], abs=0.003)
    assert shrunk_shares([3, 0, 2]).tolist() == [0.5, 0, 0.5]
