from types import SimpleNamespace

import pytest
from six_rows import ROWS, TARGET
from support import messages

from pgcidl.evaluation import checks
from pgcidl.evaluation.scores import Scoring
from pgcidl.evaluation.summary import LabelSource, Predicted, summarise, summarise_groups


def predicted(rows):
    without_map = {"factors": None, "removal_curves": None}
    return Predicted(
        scoring=Scoring(TARGET.scores),
        source=LabelSource(),
        rows=rows,
        slides={row.slide_id: SimpleNamespace(answer=row.answer, **without_map) for row in rows},
        inputs=[{"status": row.status, "tiles": "1"} for row in rows],
        by_fold=(),
        covariates={},
        covariate_columns=(),
        has_patient_bags=False,
        normal_class=None,
        false_alarms=None,
        map_follows_answer=False,
    )


def test_a_small_case_worked_by_hand():
    summary = summarise(predicted(ROWS))
    assert (summary["n"], summary["n_patients"], summary["n_failed"]) == (3, 2, 1)
    assert summary["auc"]["value"] == 0.5
    assert summary["accuracy"]["value"] == pytest.approx(2 / 3)
    assert summary["confusion"] == [[1, 1], [0, 1]]
    assert summary["sites"]["north"]["auc"]["value"] == 1
    assert summary["folds"]["1"]["auc"] == {"value": None, "ci": None}
    foreign, unlabelled = messages(checks.labels(predicted(ROWS), summary))
    assert "e (maybe)" in foreign
    assert "without a label are left out of the metrics (1): f" in unlabelled


def test_without_labels_every_metric_is_null():
    summary = summarise(predicted(ROWS[-1:]))
    assert (summary["n"], summary["accuracy"]) == (0, {"value": None, "ci": None})


def test_a_group_has_the_entries_of_its_slides_scored_alone():
    members = {"first": ["a", "b"], "unscored": ["d", "e"], "": ["c", "f"]}
    found = summarise_groups(predicted(ROWS), {"arm": members})
    (block,) = found["groups"]["arm"].values()
    assert block.pop("too_small") == "only 1 patient"
    assert block.items() <= summarise(predicted(ROWS[:2])).items()
    assert {"confusion", "auc", "operating_points", "calibration_slope"} <= block.keys()
    test = found["group_tests"]["arm"]
    assert (test["p"], test["tested"], test["n_missing"]) == (None, [], 1)
