"""`--by` and the operating points, through the commands."""

import shutil

import numpy as np
import pandas as pd
import pytest
from agreement import console_of, text_of
from sklearn.metrics import roc_auc_score
from support import contents_of, rows_of, write_table

import pgcidl
from pgcidl import PgcidlError
from pgcidl.reporting import operating, subgroups
from pgcidl.reporting.story import Story

FEW_FALSE_ALARMS = {"model_options": {"false_alarms": 0.2}, "class_weighting": True}


def test_groups_are_added_to_a_finished_run_and_outlast_evaluate(fit, outcomes, tmp_path):
    out = tmp_path / "run"
    first = fit(out, label_column="BRAF")
    assert first.metrics["groups"] == {} and not (out / "groups.csv").exists()
    before = contents_of(out)
    by = ["stage", "age", "BRAF"]
    metrics = fit(out, label_column="BRAF", by=by).metrics
    changed = {name for name, content in contents_of(out).items() if before.get(name) != content}
    assert changed == {
        "metrics.json",
        "groups.csv",
        "checklist.md",
        *(f"figures/groups-{number}.{kind}" for number in (1, 2) for kind in ("svg", "csv")),
        "report.html",
        "methods.txt",
        "model/README.md",
    }

    table = first.predictions.merge(pd.DataFrame(outcomes.rows), on="slide_id")
    for stage in ("I", "II"):
        rows = table[table.stage == stage]
        block = metrics["groups"]["stage"][stage]
        assert block["n"] == len(rows) == np.sum(block["confusion"])
        assert block["auc"]["value"] == pytest.approx(roc_auc_score(rows.BRAF, rows.prob_1))
    assert metrics["group_tests"]["stage"]["n_missing"] == (table.stage == "").sum()
    assert metrics["groups"]["BRAF"]["0"]["undefined"] == "no scored slide is 1"
    assert metrics["group_tests"]["BRAF"]["p"] is None
    story = Story.open(out)
    for column in by:
        assert subgroups.verdict(story, column) in text_of(first.report.read_text())
        assert subgroups.verdict(story, column) in console_of(out)
    assert list(subgroups.forest_data(story, "age").group) == list(metrics["groups"]["age"])

    before = contents_of(out)
    fit(out, label_column="BRAF")
    assert contents_of(out) == before
    fewer = write_table(tmp_path / "fewer.csv", outcomes.rows[10:])
    later = pgcidl.evaluate(out, fewer, level="patient").metrics
    assert list(later["groups"]) == by
    assert sum(block["n"] for block in later["groups"]["age"].values()) == later["n"] == 51
    again = fit(out, label_column="BRAF", by="KRAS").metrics
    assert (list(again["groups"]), again["table"], again["n"]) == (["KRAS"], "fewer.csv", 51)


def test_groups_of_survival_may_be_a_covariate_the_event_or_single_patients(
    survival_run, outcomes, tmp_path
):
    out = shutil.copytree(survival_run, tmp_path / "run")
    rows = [row | {"arm": min(number, 2)} for number, row in enumerate(outcomes.rows[1:])]
    table = write_table(tmp_path / "table.csv", rows)
    groups = pgcidl.evaluate(out, table, by=["stage", "died", "arm"]).metrics["groups"]
    assert groups["stage"]["I"]["hazard_ratio"]["value"] > 1
    assert groups["died"]["0"]["undefined"] and groups["died"]["1"]["n_events"]
    assert groups["arm"]["0"]["too_small"] == "only 1 patient"
    assert not (out / "operating_points.csv").exists()


def test_each_of_several_targets_has_its_groups_also_in_predict(fit, outcomes, tmp_path):
    run = fit(tmp_path / "run", label_column=["size", "age"], regression=True, by="stage").out
    options = {"maps": "none", "include_seen": True, "workers": 1}
    with pytest.raises(PgcidlError, match="Give the table with --labels"):
        pgcidl.predict(run, outcomes.bags, tmp_path / "new", by="stage", **options)
    for by in (None, "age"):
        new = pgcidl.predict(
            run, outcomes.bags, tmp_path / "new", labels=outcomes.labels, by=by, **options
        )
    for name in ("size", "age"):
        assert list(Story.open(run / "targets" / name).metrics["groups"]["stage"]) == ["I", "II"]
        assert len(Story.open(new.out / "targets" / name).metrics["groups"]["age"]) == 3


@pytest.mark.parametrize(
    ("options", "positive", "call", "rule"),
    [
        (FEW_FALSE_ALARMS | {"normal_class": "1"}, "0", "prediction", "false alarms"),
        ({"sensitivity": 0.8}, "1", "prediction", "sensitivity of 0.8"),
        ({"sensitivity": 0.5, "model": "abmil"}, "1", "threshold_call", "Second call"),
    ],
)
def test_the_stated_thresholds_give_the_calls(fit, tmp_path, options, positive, call, rule):
    run = fit(tmp_path / "run", label_column="KRAS", **options)
    found = run.metrics["operating_points"]
    assert found["positive_class"] == positive
    thresholds = found[call]["thresholds"]
    assert len(thresholds) == 3 and "a threshold of its own" in run.report.read_text()
    assert rule in console_of(run.out)
    table = run.predictions
    chances = table[f"prob_{positive}"]
    for _, fold in table.groupby("fold"):
        assert any((chances[fold.index] >= t).equals(fold[call] == positive) for t in thresholds)

    is_positive = table.label == positive
    rows = rows_of(run.out / "operating_points.csv")
    assert (rows[0]["npv"], rows[0]["positive_class"]) == ("", positive)
    for row in rows:
        is_called = chances >= float(row["threshold"])
        assert float(row["sensitivity"]) == pytest.approx(is_called[is_positive].mean())
    story = Story.open(run.out)
    curve = operating.decision_data(
        *story.run.target.scores.arrays(story.scored_rows()), run.metrics
    )
    odds = curve.threshold / (1 - curve.threshold)
    assert list(curve.treat_all) == pytest.approx(is_positive.mean() - (~is_positive).mean() * odds)
