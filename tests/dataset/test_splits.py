import logging

import pytest
from support import write_table


def test_the_warning_comes_before_any_tile_is_encoded(train, cohort, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("pgcidl"), "handlers", [caplog.handler])
    monkeypatch.setattr("pgcidl.training.fit.encode", lambda *_: 1 / 0)
    rows = [row | {"site": row["label"], "patient_id": ""} for row in cohort.rows]
    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "run", labels=write_table(tmp_path / "labels.csv", rows))
    assert "The site alone predicts the labels of held-out patients: AUC 1.00" in caplog.text
