from dataclasses import replace

import pytest
from support import answer_of, rows_of

from pgcidl.evaluation.scores import Scoring
from pgcidl.evaluation.summary import summarise
from pgcidl.results.answers import Prediction
from pgcidl.runs.tables import read_predictions, write_predictions
from pgcidl.targets.classes import Classes

CLASSES = Classes(("no", "yes"))
ROWS = [
    Prediction("a", "p1", "north", "0", "no", answer=answer_of(no=0.9, yes=0.1)),
    Prediction("b", "p1", "north", "0", "yes", answer=answer_of(no=0.3, yes=0.7)),
    Prediction("c", "p2", "south", "1", "no", answer=answer_of(no=0.2, yes=0.8)),
    Prediction("d", "p2", "south", "1", "yes", status="no_tissue", message="Blank."),
    Prediction("e", "p3", "south", "1", "maybe", answer=answer_of(no=0.5, yes=0.5)),
    Prediction("f", answer=answer_of(no=0.4, yes=0.6)),
]


def test_a_small_case_worked_by_hand():
    summary = summarise(ROWS, Scoring(CLASSES))
    assert (summary["n"], summary["n_patients"], summary["n_failed"]) == (3, 2, 1)
    assert summary["auc"]["value"] == 0.5
    assert summary["accuracy"]["value"] == pytest.approx(2 / 3)
    assert summary["confusion"] == [[1, 1], [0, 1]]
    assert summary["sites"]["north"]["auc"]["value"] == 1
    assert summary["folds"]["1"]["auc"] == {"value": None, "ci": None}
    assert "e (maybe)" in summary["warnings"][0]
    assert "without a label are left out of the metrics (1): f" in summary["warnings"][1]


def test_without_labels_every_metric_is_null():
    summary = summarise(ROWS[-1:], Scoring(CLASSES))
    assert (summary["n"], summary["accuracy"]) == (0, {"value": None, "ci": None})


def test_predictions_read_back_as_written_and_patients_get_the_mean(tmp_path):
    write_predictions(tmp_path, ROWS, Scoring(CLASSES))
    assert read_predictions(tmp_path, CLASSES) == ROWS
    first, second, _ = rows_of(tmp_path / "patients.csv")
    assert (first["label"], first["prediction"]) == ("", "no")
    assert float(first["prob_yes"]) == pytest.approx(0.4)
    assert (second["prob_yes"], second["message"]) == ("0.8", "1 of 2 slides failed")


def test_a_patient_is_flagged_if_any_slide_is(tmp_path):
    rows = [ROWS[0], replace(ROWS[1], seen="slide", unlike=True), replace(ROWS[2], unlike=False)]
    write_predictions(tmp_path, rows, Scoring(CLASSES))
    patients = rows_of(tmp_path / "patients.csv")
    flags = [(row["seen_in_training"], row["unlike_training"]) for row in patients]
    assert flags == [("slide", "true"), ("", "false")]
