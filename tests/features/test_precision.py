import numpy as np
import pytest
from support import json_of

import pgcidl
from pgcidl.compute.pipeline import Replica
from pgcidl.features.file import read_bag, read_header


@pytest.fixture(autouse=True)
def _gains_from_bfloat16(monkeypatch, tmp_path):
    monkeypatch.setattr("pgcidl.compute.runtime.fastest_precision", lambda device: "bfloat16")
    monkeypatch.setenv("PGCIDL_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def extract(cohort, tmp_path):
    def run(name, **options):
        pgcidl.extract(cohort.slides / "s01.tiff", tmp_path / name, encoder="tiny", **options)
        return tmp_path / name / "s01.h5"

    return run


def test_the_precision_is_recorded_and_never_mixed_up_in_the_cache(extract):
    lower, full = extract("auto"), extract("full", precision="float32")
    assert [read_header(path).precision for path in (lower, full)] == ["bfloat16", "float32"]
    assert 1e-5 < np.abs(read_bag(lower)[0] - read_bag(full)[0]).max() < 0.02
    assert read_header(extract("full")).precision == "float32"  # auto keeps what is there
    with pytest.raises(pgcidl.PgcidlError, match="not from this slide with these settings"):
        extract("auto", precision="float32")


def test_a_precision_that_fails_its_trial_is_no_default(extract, monkeypatch):
    monkeypatch.setattr("pgcidl.features.extractor.fidelity", lambda *_: 0.994)
    assert read_header(extract("auto")).precision == "float32"
    assert read_header(extract("forced", precision="bfloat16")).precision == "bfloat16"


def test_a_model_predicts_in_the_precision_that_it_learnt_from(train, trained, cohort, tmp_path):
    lower = train(tmp_path / "lower").out
    assert "computed in bfloat16" in (lower / "methods.txt").read_text()
    for run, wanted in ((lower, "bfloat16"), (trained, "float32")):
        out = pgcidl.predict(run, cohort.test_slides[0], tmp_path / wanted, maps="none").out
        assert json_of(out / "run.json")["features"]["precision"] == wanted


def test_an_error_in_the_trial_is_not_remembered(extract):
    def fail(*_):
        raise RuntimeError("CUDA error: the device is busy")

    call = Replica.__call__
    answers = iter([fail])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Replica, "__call__", lambda *given: next(answers, call)(*given))
        assert read_header(extract("first")).precision == "float32"
    assert read_header(extract("second")).precision == "bfloat16"
