from dataclasses import replace

import pytest
from six_rows import ROWS, TARGET
from support import rows_of

from pgcidl.runs.run import FinishedRun
from pgcidl.runs.tables import read_predictions, write_predictions


@pytest.fixture
def run(trained, tmp_path):
    return replace(FinishedRun.open(trained), folder=tmp_path, target=TARGET)


def test_predictions_read_back_as_written_and_patients_get_the_mean(run):
    write_predictions(run, ROWS)
    assert read_predictions(run) == ROWS
    first, second, _ = rows_of(run.folder / "patients.csv")
    assert (first["label"], first["prediction"]) == ("", "no")
    assert float(first["prob_yes"]) == pytest.approx(0.4)
    assert (second["prob_yes"], second["message"]) == ("0.8", "1 of 2 slides failed")


def test_a_patient_is_flagged_if_any_slide_is(run):
    rows = [ROWS[0], replace(ROWS[1], seen="slide", unlike=True), replace(ROWS[2], unlike=False)]
    write_predictions(run, rows)
    patients = rows_of(run.folder / "patients.csv")
    flags = [(row["seen_in_training"], row["unlike_training"]) for row in patients]
    assert flags == [("slide", "true"), ("", "false")]
