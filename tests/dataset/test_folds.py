import dataclasses
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgcidl import PgcidlError
from pgcidl._notices import Notices
from pgcidl.dataset.folds import make_folds
from pgcidl.dataset.tables.rows import Row


def table(count, **columns):
    """Alternating labels; each further column is a function of the row's number."""
    columns = {"label": lambda i: "ab"[i % 2]} | columns
    return [Row(f"{i:03d}", **{name: f(i) for name, f in columns.items()}) for i in range(count)]


def folds_of(rows, folds=5, seed=0):
    return make_folds(rows, folds, seed, Notices())


@given(seed=st.integers(0, 10**6), patients=st.integers(12, 40), count=st.integers(2, 6))
def test_each_slide_is_tested_once_and_no_patient_is_divided(seed, patients, count):
    rng = np.random.default_rng(seed)
    owners = [*range(patients), *rng.integers(patients, size=patients)]
    rows = table(len(owners), patient_id=lambda i: f"p{owners[i]}")
    folds, everyone = folds_of(rows, count, seed), [row.slide_id for row in rows]
    assert sorted(slide for fold in folds for slide in fold.test) == everyone
    for fold in folds:
        assert sorted(fold.train + fold.val + fold.test) == everyone
        sides = [{owners[int(s)] for s in side} for side in (fold.train, fold.val, fold.test)]
        assert all(sides)
        assert sum(map(len, sides)) == patients
    assert folds_of(rows[::-1], count, seed) == folds


def test_folds_and_validation_sets_are_stratified_and_follow_the_seed():
    rows = table(125, label=lambda i: "rare" if i < 25 else "common")
    for fold in folds_of(rows):
        assert Counter(int(slide) < 25 for slide in fold.test) == {True: 5, False: 20}
        assert Counter(int(slide) < 25 for slide in fold.val) == {True: 4, False: 16}
    assert folds_of(rows, seed=1) != folds_of(rows)


def test_one_fold_holds_out_a_fifth():
    (fold,) = folds_of(table(50), 1)
    assert (len(fold.train), len(fold.val), len(fold.test)) == (32, 8, 10)
    assert fold.val_is_borrowed


def test_the_tables_split_is_used_as_it_is():
    (fold,) = folds_of(table(8, split=lambda i: ("train", "train", "val", "test")[i // 2]))
    assert (fold.val, fold.test) == (("004", "005"), ("006", "007"))
    assert not fold.val_is_borrowed


def test_a_fold_column_alone_gives_the_test_sets():
    folds = folds_of(table(20, fold=lambda i: "10" if i < 10 else "2"))
    assert [(fold.name, fold.test[0]) for fold in folds] == [("2", "010"), ("10", "000")]


def test_beside_a_test_split_the_folds_are_the_validation_sets():
    rows = table(6, split=lambda i: "test" * (i > 3) or "train", fold=lambda i: "01"[i // 2 % 2])
    assert [(fold.train, fold.val, fold.test) for fold in folds_of(rows)] == [
        (("002", "003"), ("000", "001"), ("004", "005")),
        (("000", "001"), ("002", "003"), ("004", "005")),
    ]


def test_a_rare_class_and_a_missing_patient_column_are_told_up_front():
    notices = Notices()
    folds = make_folds(table(22, label=lambda i: "abc"[i // 10]), 5, 0, notices)
    assert "Not every slide has a patient_id" in str(notices[0])
    assert "c (2)" in str(notices[1])
    assert all({"020", "021"} & set(fold.train) for fold in folds)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            table(
                8, patient_id=lambda i: f"p{i // 3}", split=lambda i: "test" * (i > 3) or "train"
            ),
            r"p1 \(test and train\)",
        ),
        (table(8, patient_id=lambda i: "p", fold=lambda i: str(i % 2)), "fold 0 and fold 1"),
        (table(8, split=lambda i: "train" * (i > 0)), "split column is empty for 000"),
        (table(8, fold=lambda i: "1"), "only one value"),
        (table(4), "4 patients cannot be divided into 5 folds"),
        (table(8, split=lambda i: "test" * (i % 2) or "train"), "needs two classes"),
    ],
)
def test_a_split_that_would_mislead_is_refused(rows, message):
    with pytest.raises(PgcidlError, match=message):
        folds_of(rows)


def seven_sites():
    return table(120, patient_id=lambda i: f"p{i // 2}", site=lambda i: str(i // 2 % 7))


@pytest.mark.parametrize(
    ("split_by", "folds", "count"),
    [("site", 3, 3), ("site", 9, 7), ("site", 1, 1), ("leave-one-site-out", 5, 7)],
)
def test_folds_keep_each_site_whole(split_by, folds, count):
    rows = seven_sites()
    site = {row.slide_id: row.site for row in rows}
    plan = make_folds(rows, folds, 0, Notices(), split_by)
    assert len(plan) == count
    for fold in plan:
        assert not {site[s] for s in fold.test} & {site[s] for s in fold.train + fold.val}
    assert count == 1 or sorted(np.concatenate([fold.test for fold in plan])) == sorted(site)


@pytest.mark.parametrize(
    ("change", "message"), [({"site": ""}, "has none for 000"), ({"site": "9"}, "two sites: p0")]
)
def test_folds_by_site_need_one_site_for_each_patient(change, message):
    first, *rest = seven_sites()
    with pytest.raises(PgcidlError, match=message):
        make_folds([dataclasses.replace(first, **change), *rest], 3, 0, Notices(), "site")


def test_a_single_fold_by_site_tests_on_the_smallest_part():
    (fold,) = make_folds(table(14, site=lambda i: "xy"[i < 4]), 1, 0, Notices(), "site")
    assert fold.test == ("000", "001", "002", "003")


def fold_of(folds):
    return {slide: fold.name for fold in folds for slide in fold.test}


def moved(before, after):
    before, after = fold_of(before), fold_of(after)
    return sum(after[slide] != fold for slide, fold in before.items())


def assert_even(rows, folds):
    """Each fold's number of patients with a label is within two of an even share."""
    for label in {row.label for row in rows}:
        having = [row for row in rows if row.label == label]
        counts = [len({r.patient for r in having if r.slide_id in f.test}) for f in folds]
        assert np.abs(counts - np.mean(counts)).max() <= 2


@pytest.mark.parametrize("shares", [(0.5, 0.5), (0.9, 0.1), (0.4, 0.3, 0.2, 0.1)])
@pytest.mark.parametrize("seed", range(4))
def test_a_corrected_label_and_new_patients_move_few_others(shares, seed):
    labels = np.random.default_rng(seed).choice(len(shares), 200, p=shares)
    rows = table(200, label=lambda i: str(labels[i]))
    before = folds_of(rows[:150], seed=seed)
    assert_even(rows[:150], before)
    corrected = dataclasses.replace(rows[0], label=str((labels[0] + 1) % len(shares)))
    assert moved(before, folds_of([corrected, *rows[1:150]], seed=seed)) <= 5
    assert moved(before, folds_of(rows, seed=seed)) <= 25


@pytest.mark.parametrize("seed", range(5))
def test_patients_with_several_labels_are_spread_evenly(seed):
    rng = np.random.default_rng(seed)
    rows = table(
        240, label=lambda _: rng.choice([*"abcd"]), patient_id=lambda _: f"p{rng.integers(110)}"
    )
    assert_even(rows, folds_of(rows))


def test_a_half_filled_fold_column_is_completed():
    rows = table(
        120,
        patient_id=lambda i: f"p{i % 100}",
        fold=lambda i: str(min(i // 4, 3)) if i < 30 else "",
    )
    notices = Notices()
    folds = make_folds(rows, 5, 0, notices)
    found = fold_of(folds)
    assert len(found) == 120
    assert all(found[row.slide_id] == row.fold for row in rows[:30])
    assert all(found[f"{i:03d}"] == found[f"{i + 100}"] for i in range(20))
    assert_even(rows, folds)
    assert len(next(n for n in notices if n.code == "dealt_in").slides) == 90


def test_new_slides_follow_their_site_where_the_given_folds_keep_sites_whole():
    rows = table(90, site=lambda i: str(i % 9), fold=lambda i: str(i % 3) * (i % 9 < 6 and i < 50))
    found = fold_of(folds_of(rows))
    assert len({(row.site, found[row.slide_id]) for row in rows}) == 9
    assert Counter(found.values()) == dict.fromkeys("012", 30)


def test_validation_borrows_whole_sites_and_other_ones_in_each_fold():
    rows = table(200, site=lambda i: str(i // 20))
    borrowed = set()
    for fold in folds_of(rows):
        sites = frozenset(int(slide) // 20 for slide in fold.val)
        assert sites.isdisjoint(int(slide) // 20 for slide in fold.train)
        assert {int(slide) % 2 for slide in fold.val} == {0, 1}
        assert 32 <= len(fold.val) <= 80
        borrowed.add(sites)
    assert len(borrowed) > 2


def test_a_single_fold_by_patient_still_tests_every_site():
    (fold,) = folds_of(table(200, site=lambda i: str(i // 40)), 1)
    assert {int(slide) // 40 for slide in fold.test} == set(range(5))


@pytest.mark.parametrize(
    "columns",
    [
        {"site": lambda i: "xy"[i < 30]},
        {"site": lambda i: str(i // 20) if i else ""},
        {"site": lambda i: str(i // 20) if i % 2 else "all of a"},
        {"site": lambda i: str(i // 4) if i < 8 else "large"},
        {"site": lambda i: str(i // 20), "patient_id": lambda i: f"p{i % 50}"},
    ],
    ids=["two sites", "an empty cell", "a class at one site", "tiny sites", "patients who moved"],
)
def test_validation_borrows_patients_where_sites_cannot_serve(columns):
    rows = table(100, split=lambda i: "train", **columns)
    assert folds_of(rows) == folds_of([dataclasses.replace(row, site="") for row in rows])
