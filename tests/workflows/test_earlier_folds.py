"""`--splits RUN`, and folds that were stored."""

import csv
import json

import h5py
import numpy as np
import pytest

import pgcidl
from pgcidl import PgcidlError
from pgcidl.dataset import folds as folds_module


def write_table(path, count, **columns):
    columns = {"slide_id": lambda i: f"s{i:02d}", "label": lambda i: "ab"[i % 2]} | columns
    with path.open("w", newline="") as file:
        rows = [[cell(i) for cell in columns.values()] for i in range(count)]
        csv.writer(file).writerows([columns, *rows])
    return path


@pytest.fixture(scope="module")
def bags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bags")
    rng = np.random.default_rng(0)
    for i in range(60):
        with h5py.File(folder / f"s{i:02d}.h5", "w") as file:
            file["features"] = (rng.normal(size=(6, 8)) + i % 2).astype(np.float32)
    return folder


@pytest.fixture
def train(bags, tmp_path):
    def train(name, count, columns=None, **options):
        table = write_table(tmp_path / f"{name}.csv", count, **columns or {})
        return pgcidl.train(bags, table, tmp_path / name, maps="none", **options).out

    return train


def splits_of(out):
    return json.loads((out / "run.json").read_text())["splits"]


def folds_of(out):
    return {name: fold["name"] for fold in splits_of(out) for name in fold["test"]}


def test_the_same_slides_get_the_very_same_splits_whatever_their_labels(train):
    first = train("first", 40, folds=3, seed=5)
    corrected = {"label": lambda i: "ab"[(i + (i < 6)) % 2]}
    assert splits_of(train("second", 40, corrected, splits=first)) == splits_of(first)


def test_new_patients_are_dealt_in_and_new_slides_follow_their_patient(train):
    columns = {"patient_id": lambda i: f"p{i % 54}"}
    first = train("first", 36, columns, folds=3)
    found = folds_of(train("second", 60, columns, splits=first))
    assert found.items() >= folds_of(first).items()
    assert all(found[f"s{i:02d}"] == found[f"s{i + 54}"] for i in range(6))
    for fold in "012":
        for label in (0, 1):
            assert sum(found[f"s{i:02d}"] == fold for i in range(label, 54, 2)) == 9


def test_a_test_split_stays_as_it_is_unless_the_table_adds_to_it(train):
    first = train("first", 40, folds=1)
    column = {"split": lambda i: "test" if i > 57 else "train"}
    (before,), (after,) = splits_of(first), splits_of(train("second", 60, column, splits=first))
    assert after["test"] == [*before["test"], "s58", "s59"]
    assert len(after["train"] + after["val"]) == 50


def test_several_targets_share_the_folds_of_new_patients(train):
    columns = {"other": lambda i: "xy"[i % 3 > 0] * (i != 50)}
    options = {"label_column": ["label", "other"]}
    first = train("first", 40, columns, folds=2, **options)
    second = train("second", 60, columns, splits=first, **options)
    label, other = (folds_of(second / "targets" / name) for name in ("label", "other"))
    assert len(label) == 60
    assert label.items() >= other.items() >= folds_of(first / "targets/other").items()


def test_folds_that_divide_a_patient_or_a_site_or_fit_no_slide_are_refused(train, bags, tmp_path):
    first = train("first", 30, folds=2)
    with pytest.raises(PgcidlError, match="two sides of the split"):
        train("patients", 30, {"patient_id": lambda i: f"p{i // 6}"}, splits=first)
    with pytest.raises(PgcidlError, match="do not keep each site whole"):
        train("sites", 30, {"site": lambda i: i // 10}, splits=first, split_by="site")
    predicted = pgcidl.predict(first, bags, tmp_path / "predicted", maps="none").out
    with pytest.raises(PgcidlError, match="has no folds"):
        train("third", 30, splits=predicted)


def test_a_model_joins_a_comparison_on_its_stored_folds(bags, tmp_path, monkeypatch):
    table = write_table(tmp_path / "labels.csv", 30)
    options = {"out": tmp_path / "compared", "folds": 2, "epochs": 1, "maps": "none"}
    pgcidl.compare(bags, table, models="mean,max", **options)
    deal = folds_module.deal_patients
    monkeypatch.setattr(folds_module, "deal_patients", lambda *given: deal(*given[:-1], "anew"))
    out = pgcidl.compare(bags, table, models="mean,max,pgcidl", **options).out
    first, *others = [splits_of(path.parent) for path in out.glob("*/run.json")]
    assert others == [first, first]
    again = pgcidl.train(bags, table, tmp_path / "again", splits=out, maps="none").out
    assert splits_of(again) == first
