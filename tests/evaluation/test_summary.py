from types import SimpleNamespace

import pytest
from six_rows import ROWS, TARGET
from support import messages

from pgcidl.evaluation import checks
from pgcidl.evaluation.scores import Scoring
from pgcidl.evaluation.summary import LabelSource, Predicted, summarise


def predicted(rows):
    without_map = SimpleNamespace(factors=None, removal_curves=None)
    return Predicted(
        scoring=Scoring(TARGET.scores),
        source=LabelSource(),
        rows=rows,
        slides={row.slide_id: without_map for row in rows},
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
