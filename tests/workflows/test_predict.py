import dataclasses
import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from support import (
    LESION,
    json_of,
    probabilities_of,
    rows_of,
    scene,
    tiny_spec,
    write_slide,
    write_table,
)

import pgcidl
from pgcidl import PgcidlError
from pgcidl.encoders import registry
from pgcidl.models.registry import MODELS, full_name


def predict(run, inputs, out, **options):
    quick = {"maps": "none", "device": "cpu", "workers": 1}
    return pgcidl.predict(run, inputs, out, **quick | options).out


def logits_of(out, slide_id):
    return list(json_of(out / "slides" / slide_id / "slide.json")["logits"].values())


@pytest.mark.parametrize("end_to_end", [False, True])
def test_a_moved_run_predicts_the_same_from_an_empty_cache(
    train, cohort, tmp_path, encoded_tiles, end_to_end
):
    run = train(tmp_path / "run", end_to_end=end_to_end, cache=tmp_path / "old cache").out
    wanted = probabilities_of(run)
    shutil.rmtree(tmp_path / "old cache")
    moved = run.rename(tmp_path / "moved é")
    encoded_tiles.clear()
    out = predict(moved, cohort.test_slides, tmp_path / "out", cache=tmp_path / "new cache")
    assert probabilities_of(out) == wanted
    assert sum(encoded_tiles) == 4 * 48
    alone = (moved / "model").rename(tmp_path / "alone")
    assert probabilities_of(predict(alone, cohort.test_slides, tmp_path / "again")) == wanted


def test_the_folds_models_predict_together(cross_validated, cohort, tmp_path):
    slide, singles = cohort.test_slides[0], []
    for member in range(3):
        model = shutil.copytree(cross_validated / "model", tmp_path / f"model{member}")
        (model / f"head-{member}.safetensors").replace(model / "head-0.safetensors")
        card = json_of(model / "model.json") | {"members": 1}
        (model / "model.json").write_text(json.dumps(card))
        singles.append(logits_of(predict(model, slide, tmp_path / str(member)), "s16"))
    joint = logits_of(predict(cross_validated, slide, tmp_path / "joint"), "s16")
    assert min(singles) < joint < max(singles)
    assert logits_of(cross_validated, "s16") in singles


def test_folds_together_are_calibrated_on_all_out_of_fold_slides(cross_validated, cohort, tmp_path):
    options = {"sensitivity": 0.9, "labels": cohort.labels, "include_seen": True}
    out = predict(cross_validated, cohort.test_slides, tmp_path / "a", **options)
    rows, metrics = rows_of(out / "predictions.csv"), json_of(out / "metrics.json")
    assert all(row["prediction"] in json.loads(row["conformal_set"]) for row in rows)
    threshold = json_of(out / "slides" / "s16" / "slide.json")["threshold"]
    for row in rows:
        assert (row["threshold_call"] == "tumour") == (float(row["prob_tumour"]) >= threshold)
    assert (metrics["conformal"]["n"], metrics["threshold"]["recall"]["tumour"]["value"]) == (4, 1)

    out = predict(cross_validated, cohort.test_slides, tmp_path / "b", error_rate=0.01)
    assert "needs 99 calibration slides, and there are 20" in (out / "report.html").read_text()
    assert {
        row["conformal_set"] + row["uncertain"] for row in rows_of(out / "predictions.csv")
    } == {""}


def test_a_finer_scan_is_predicted_alike_once_its_scale_is_known(trained, tmp_path):
    image = scene(17, LESION).repeat(2, 0).repeat(2, 1)
    path = write_slide(tmp_path / "fine.tiff", image, None)
    with pytest.raises(PgcidlError, match=r"No slide could be predicted.*--slide-mpp"):
        predict(trained, path, tmp_path / "a")
    assert rows_of(tmp_path / "a" / "predictions.csv")[0]["status"] == "no_scale"
    by_flag = predict(trained, path, tmp_path / "a", slide_mpp=0.5)
    table = write_table(tmp_path / "scales.csv", [{"slide_id": "fine", "mpp": 0.5}])
    by_column = predict(trained, path, tmp_path / "b", labels=table, slide_mpp=2)
    for out in (by_flag, by_column):
        assert logits_of(out, "fine") == pytest.approx(logits_of(trained, "s17"), abs=1e-3)


def test_maps_of_errors_only(trained, cohort, tmp_path):
    guesses = {row["slide_id"]: row["prediction"] for row in rows_of(trained / "predictions.csv")}
    guesses["s17"] = "normal" if guesses["s17"] == "tumour" else "tumour"
    table = write_table(tmp_path / "t.csv", [{"slide": s, "label": g} for s, g in guesses.items()])
    out = predict(trained, cohort.test_slides, tmp_path / "out", labels=table, maps="errors")
    assert [path.parent.name for path in out.rglob("overview.png")] == ["s17"]
    assert len(list(out.rglob("slide.json"))) == 4


def test_other_encoder_weights_are_refused(trained, cohort, tmp_path, monkeypatch):
    monkeypatch.setitem(registry.PRESETS, "tiny", tiny_spec(seed=1))
    with pytest.raises(PgcidlError, match="folder with the original weights"):
        predict(trained, cohort.test_slides, tmp_path / "out")


def _newer(path):
    path.write_text(json.dumps(json_of(path) | {"format": 99}))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("model.json", lambda path: path.unlink(), "holds no finished model"),
        ("model.json", _newer, "Upgrade pgcidl"),
        ("head-0.safetensors", lambda path: path.unlink(), "is missing"),
        ("head-0.safetensors", lambda path: path.write_text("junk"), "is damaged"),
        (
            "head-0.safetensors",
            lambda path: save_file({"mean": load_file(path)["mean"].clone()}, path),
            "from another model",
        ),
    ],
)
def test_a_spoilt_model_is_named_before_any_encoding(
    trained, cohort, tmp_path, encoded_tiles, name, spoil, message
):
    model = shutil.copytree(trained / "model", tmp_path / "model")
    spoil(model / name)
    with pytest.raises(PgcidlError, match=message):
        predict(model, cohort.test_slides, tmp_path / "out", cache=tmp_path / "cache")
    assert not encoded_tiles


def test_predictions_never_replace_the_run(trained, cohort):
    with pytest.raises(PgcidlError, match="holds the output of `pgcidl train`"):
        predict(trained, cohort.test_slides, trained)


def test_a_bag_beyond_the_models_limit_is_refused_before_any_encoding(
    trained, train, cohort, tmp_path, encoded_tiles, monkeypatch
):
    model = MODELS[full_name("pgcidl")]
    monkeypatch.setattr(model, "traits", dataclasses.replace(model.traits, max_tiles=47))
    with pytest.raises(PgcidlError, match=r"s16\.tiff has 48 tiles, and \S+ takes 47"):
        predict(trained, cohort.test_slides, tmp_path / "out", cache=tmp_path / "cache")
    with pytest.raises(PgcidlError, match=r"s00\.tiff has 48 tiles, and \S+ takes 47"):
        train(tmp_path / "run", cache=tmp_path / "cache")
    assert not encoded_tiles
