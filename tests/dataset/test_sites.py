import logging

import pytest
from sklearn.metrics import roc_auc_score
from support import write_table

from pgcidl._console import Warnings
from pgcidl.dataset.sites import warn_if_site_predicts_label
from pgcidl.dataset.tables.rows import Row


def cohort(site_of):
    return [Row(f"s{n}", "ab"[n // 2 % 2], f"p{n // 2}", str(site_of(n // 2))) for n in range(120)]


def warnings_for(rows):
    warn_if_site_predicts_label(rows, warnings := Warnings(shown=False))
    return warnings


def test_the_warning_has_the_auc_of_the_site():
    rows = cohort(lambda patient: (patient + (patient % 5 == 0)) % 2)
    auc = roc_auc_score([row.label for row in rows], [int(row.site) for row in rows])
    assert f"AUC of {auc:.2f}" in warnings_for(rows)[0]


@pytest.mark.parametrize("site_of", [lambda p: p % 3, lambda p: p, lambda p: 0, lambda p: ""])
def test_sites_that_say_nothing_or_are_as_many_as_the_patients_raise_none(site_of):
    assert not warnings_for(cohort(site_of))


def test_a_link_that_is_significant_but_weak_raises_none():
    rows = [Row(f"s{n}", "ab"[n % 2], site=str((n + (n // 2 % 20 < 9)) % 2)) for n in range(1200)]
    assert not warnings_for(rows)  # the AUC is 0.55


def test_the_warning_comes_before_any_tile_is_encoded(train, cohort, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("pgcidl"), "handlers", [caplog.handler])
    monkeypatch.setattr("pgcidl.training.fit.encode", lambda *_: 1 / 0)
    rows = [row | {"site": row["label"], "patient_id": ""} for row in cohort.rows]
    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "run", labels=write_table(tmp_path / "labels.csv", rows))
    assert "The site alone predicts the label, with an AUC of 1.00" in caplog.text
