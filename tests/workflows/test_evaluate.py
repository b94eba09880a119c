import shutil

import pytest
from support import contents_of, json_of, write_table

import pgcidl
from pgcidl import PgcidlError


def test_predictions_scored_later_get_the_metrics_that_training_gave(trained, cohort, tmp_path):
    unscored = pgcidl.predict(trained, cohort.test_slides, tmp_path, maps="none", device="cpu")
    assert unscored.metrics["n"] == 0
    assert "ROC curves" not in unscored.report.read_text()
    result = pgcidl.evaluate(tmp_path, cohort.labels)
    assert result.metrics == json_of(trained / "metrics.json")
    assert "ROC curves" in result.report.read_text()


def test_other_labels_change_only_the_metrics_and_the_report(trained, cohort, tmp_path):
    out = shutil.copytree(trained, tmp_path / "run")
    swapped = [r | {"label": "Normal" if r["label"] == "tumour" else "tumour"} for r in cohort.rows]
    result = pgcidl.evaluate(out, write_table(tmp_path / "swapped.csv", swapped))
    assert result.metrics["auc"]["value"] == 1 - json_of(trained / "metrics.json")["auc"]["value"]
    changed = dict(contents_of(out).items() - contents_of(trained).items())
    assert set(changed) == {"metrics.json", "report.html"}


def test_a_table_for_other_slides_loses_nothing(trained, cohort, tmp_path):
    out = shutil.copytree(trained, tmp_path / "run")
    with pytest.raises(PgcidlError, match="The predicted slides are: s16"):
        pgcidl.evaluate(out, write_table(tmp_path / "other.csv", cohort.rows[:4]))
    assert contents_of(out) == contents_of(trained)


def test_scoring_training_slides_is_called_out(trained, cohort, tmp_path):
    pgcidl.predict(trained, cohort.slides, tmp_path / "a", maps="none")
    later = pgcidl.evaluate(tmp_path / "a", cohort.labels)
    at_once = pgcidl.predict(
        trained, cohort.slides, tmp_path / "b", labels=cohort.labels, maps="none"
    )
    for result in (later, at_once):
        assert "marks 16 scored slides as train or val" in result.report.read_text()
