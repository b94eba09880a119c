from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from pgcidl.models.training_set import (
    INNER_FOLDS,
    Origin,
    folds_by_patient,
    folds_by_site,
    keeps_sites_whole,
    real_imbalance,
    shrunk_shares,
)

any_slide = st.tuples(st.integers(0, 30), st.sampled_from(["", *"abcdefgh"]), st.integers(0, 1))


def origins_at(sites):
    return [Origin(f"p{number}", site) for number, site in enumerate(sites)]


@given(slides=st.lists(any_slide, min_size=30, max_size=80))
def test_no_patient_is_parted_even_with_several_labels_or_sites(slides):
    patients, sites, labels = zip(*slides, strict=True)
    origins = list(map(Origin, map(str, patients), sites))
    for folds in filter(None, [folds_by_patient(origins, labels), folds_by_site(origins, labels)]):
        assert len(set(zip(patients, folds, strict=True))) == len(set(patients))


def test_a_rare_class_is_in_every_fold():
    labels = ([1] + [0] * 9) * INNER_FOLDS
    folds = folds_by_patient(origins_at([""] * len(labels)), labels)
    assert set(Counter(folds).values()) == {10}
    assert sorted(folds[::10]) == list(range(INNER_FOLDS))


@pytest.mark.parametrize("sites", ["aabbcc", "abcd", "aabbccddeeffgg"])
def test_three_sites_or_more_are_kept_whole(sites):
    origins = origins_at(sites * 4)
    assert keeps_sites_whole(origins, folds_by_site(origins, [0, 1] * 2 * len(sites)))


@pytest.mark.parametrize(
    "sites",
    ["aa", "aabb", ["", ""], "abac", "aa" * 7 + "bbcc"],
    ids=["one", "two", "none", "a class at one site", "one has nearly all"],
)
def test_sites_cannot_always_serve(sites):
    assert folds_by_site(origins_at(sites * 4), [0, 1] * 2 * len(sites)) is None


def test_with_an_empty_cell_the_known_sites_stay_whole_but_none_is_known_to_be_new():
    origins = origins_at([*"aabbcc" * 4, ""])
    folds = folds_by_site(origins, [0, 1] * 12 + [0])
    assert keeps_sites_whole(origins[:-1], folds[:-1])
    assert not keeps_sites_whole(origins, folds)


def test_the_factor_is_james_and_steins():
    assert real_imbalance([10, 20, 40]) == pytest.approx(1 - 2 / chisquare([10, 20, 40]).statistic)


@pytest.mark.parametrize("counts", [[3, 2, 2, 3], [5, 5, 5, 5], [98, 103, 100, 99]])
def test_counts_that_chance_explains_give_equal_shares(counts):
    assert shrunk_shares(counts) == pytest.approx([0.25] * 4)


def test_a_rare_class_stays_rare_and_an_absent_one_absent():
    assert shrunk_shares([94, 0, 6]) == pytest.approx([0.94, 0, 0.06], abs=0.003)
    assert shrunk_shares([3, 0, 2]).tolist() == [0.5, 0, 0.5]
