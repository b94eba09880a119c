"""The columns that `train` was given, in `predict` and `evaluate`."""

import pytest
from support import json_of, rows_of, write_table

import pgcidl
from pgcidl import PgcidlError

QUICK = {"maps": "none", "workers": 1}


def test_a_run_finds_its_labels_and_patients_again(fit, outcomes, tmp_path):
    rows = [
        {"Scan": row["slide_id"], "MRN": row["patient_id"], "subtype": row["BRAF"], "type": "HE"}
        for row in outcomes.rows
    ]
    options = {"slide_column": "Scan", "patient_column": "MRN", "label_column": "subtype"}
    run = fit(tmp_path / "run", rows, **options, model="mean", folds=2).out
    table = write_table(tmp_path / "new.csv", rows[:12])
    slides = sorted(outcomes.bags.iterdir())[:12]
    new = pgcidl.predict(run, slides, tmp_path / "new", labels=table, include_seen=True, **QUICK)
    assert new.metrics["n"] == pgcidl.evaluate(new.out, table).metrics["n"] == 12
    patients = [row["patient_id"] for row in rows_of(new.out / "predictions.csv")]
    assert patients == [row["MRN"] for row in rows[:12]]

    table = write_table(tmp_path / "other.csv", [{"Scan": "s00a", "dx": "1"}])
    with pytest.raises(PgcidlError, match=r"only 'Scan', 'dx'.*--label-column"):
        pgcidl.predict(run, slides, tmp_path / "other", labels=table, **QUICK)


def test_a_table_for_one_of_several_targets_scores_only_that_one(fit, outcomes, tmp_path):
    run = fit(tmp_path / "run", label_column=["BRAF", "KRAS"], model="mean").out
    rows = [{"slide_id": r["slide_id"], "BRAF": r["BRAF"], "label": 1} for r in outcomes.rows[:12]]
    table = write_table(tmp_path / "new.csv", rows)
    slides = sorted(outcomes.bags.iterdir())[:12]
    new = pgcidl.predict(run, slides, tmp_path / "new", labels=table, include_seen=True, **QUICK)
    assert [row["n"] for row in new.metrics["targets"]] == [12, 0]
    warnings = json_of(new.out / "targets/KRAS/run.json")["warnings"]
    assert "no KRAS column, so nothing will be scored" in warnings[0]
