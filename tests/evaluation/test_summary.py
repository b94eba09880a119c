import pytest
from support import rows_of

from pgcidl.evaluation.prediction_tables import read_predictions, write_predictions
from pgcidl.evaluation.predictions import Prediction
from pgcidl.evaluation.summary import summarise
from pgcidl.evaluation.units import Scoring

CLASSES = ["no", "yes"]
ROWS = [
    Prediction("a", "p1", "north", "0", "no", probabilities=(0.9, 0.1)),
    Prediction("b", "p1", "north", "0", "yes", probabilities=(0.3, 0.7)),
    Prediction("c", "p2", "south", "1", "no", probabilities=(0.2, 0.8)),
    Prediction("d", "p2", "south", "1", "yes", status="no_tissue", message="Blank."),
    Prediction("e", "p3", "south", "1", "maybe", probabilities=(0.5, 0.5)),
    Prediction("f", probabilities=(0.4, 0.6)),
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
