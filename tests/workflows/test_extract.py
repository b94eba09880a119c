import shutil

import h5py
import numpy as np
import pytest
from support import contents_of, probabilities_of, rows_of

import pgcidl
from pgcidl import PgcidlError


def extract(inputs, out, **options):
    return pgcidl.extract(inputs, out, encoder="tiny", device="cpu", workers=1, **options).out


@pytest.fixture(scope="module")
def features(cohort, tmp_path_factory):
    return extract(cohort.slides, tmp_path_factory.mktemp("features"))


def test_feature_files_train_as_their_slides_do(train, features, tmp_path):
    assert sorted(path.name for path in features.iterdir())[:2] == ["s00.h5", "s01.h5"]
    found = train(tmp_path / "a", features, encoder=None).out
    assert probabilities_of(found) == probabilities_of(train(tmp_path / "b").out)


def test_feature_files_predict_and_draw_as_their_slides_do(trained, cohort, features, tmp_path):
    options = {"labels": cohort.labels, "device": "cpu", "workers": 1}
    model = shutil.copytree(trained / "model", tmp_path / "model")
    (model / "tested.json").unlink()  # or the test's caveats would join the slide's files
    out = pgcidl.predict(model, features / "s17.h5", tmp_path / "out", **options).out
    assert contents_of(out / "slides" / "s17") == contents_of(trained / "slides" / "s17")


def test_extracting_again_keeps_the_files_and_refuses_other_settings(cohort, features):
    before = {path: path.stat().st_mtime_ns for path in features.iterdir()}
    extract(cohort.slides, features)
    with pytest.raises(PgcidlError, match="not from this slide with these settings"):
        extract(cohort.slides, features, tile_um=64)
    assert {path: path.stat().st_mtime_ns for path in features.iterdir()} == before


def test_unfit_feature_files_fail_one_by_one(trained, cohort, features, tmp_path):
    folder = extract(cohort.test_slides[0], tmp_path / "features", tile_um=64)
    for name in ("good", "nan", "short", "foreign"):
        shutil.copy(features / "s17.h5", folder / f"{name}.h5")
    with h5py.File(folder / "nan.h5", "r+") as file:
        file["features"][3, 3] = np.nan
    with h5py.File(folder / "short.h5", "r+") as file:
        file["coords"] = file.pop("coords")[:-1]
    with h5py.File(folder / "foreign.h5", "r+") as file:
        file.attrs.clear()
    (folder / "cut.h5").write_bytes((features / "s17.h5").read_bytes()[:2000])
    pgcidl.predict(trained, folder, tmp_path / "out", maps="none")
    assert {r["slide_id"]: r["status"] for r in rows_of(tmp_path / "out" / "predictions.csv")} == {
        "cut": "unreadable",
        "foreign": "other_features",
        "good": "ok",
        "nan": "bad_features",
        "s16": "other_features",
        "short": "bad_features",
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [({"end_to_end": True}, "needs pixels"), ({"tile_um": 64}, "Leave out --encoder")],
)
def test_settings_that_feature_files_cannot_meet(train, features, tmp_path, options, message):
    with pytest.raises(PgcidlError, match=message):
        train(tmp_path, features, **options)
