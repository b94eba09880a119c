import dataclasses
import json
import shutil

import numpy as np
import pytest
from agreement import console_of, lead_of
from safetensors.torch import load_file, save_file
from support import (
    LESION,
    json_of,
    probabilities_of,
    rows_of,
    scene,
    tiny_spec,
    train_on_bags,
    write_bags,
    write_slide,
    write_table,
)

import pgcidl
from pgcidl import PgcidlError
from pgcidl.encoders import registry
from pgcidl.models.registry import MODELS, full_name
from pgcidl.reporting.panel_row import PanelRow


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


@pytest.fixture
def picture_warnings(monkeypatch):
    """The line under the title of each `overview.png` that is drawn."""
    drawn = []
    write = PanelRow.write_title

    def recording(self, text, warning):
        drawn.append(warning)
        write(self, text, warning)

    monkeypatch.setattr(PanelRow, "write_title", recording)
    return drawn


def two_classes(count, gap=3, seed=0):
    """Rows and bags, in which every other slide has a lesion that lies `gap` from the rest."""
    bags = np.random.default_rng(seed).normal(size=(count, 16, 6))
    bags[1::2, :8, 0] += gap
    return [{"subtype": ("normal", "tumour")[n % 2]} for n in range(count)], bags


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A model without a caveat."""
    folder = tmp_path_factory.mktemp("sound")
    return train_on_bags(folder, *two_classes(40), label_column="subtype", folds=2).out


def new_cohort(folder, rows, bags):
    return write_bags(folder, [row | {"patient_id": ""} for row in rows], bags)


def test_the_runs_own_label_column_is_scored(sound, tmp_path):
    bags, labels = new_cohort(tmp_path, *two_classes(12, seed=1))
    out = predict(sound, bags, tmp_path / "out", labels=labels)
    assert lead_of(out).startswith("The model was right on 6 of 6 slides labelled normal")


@pytest.mark.parametrize(
    ("failing", "shift", "cause"),
    [(5, 20, "The tissue is unlike the training data"), (7, 0, "Most slides failed")],
)
def test_that_most_slides_failed_or_are_unlike_the_training_slides_comes_first(
    sound, tmp_path, picture_warnings, failing, shift, cause
):
    rows, features = two_classes(11, seed=1)
    features[..., 1:] += shift
    bags, labels = new_cohort(tmp_path, rows, features)
    for path in sorted(bags.iterdir())[:failing]:
        path.write_text("cut off")
    out = predict(sound, bags, tmp_path / "out", labels=labels, maps="all")
    warning = f"Do not rely on it. {cause}"
    assert console_of(out).startswith(warning) and lead_of(out).startswith(warning)
    assert f"{failing} slides failed" in lead_of(out)
    # A picture speaks of its own slide, which the others' failure does not put in doubt.
    assert [text.startswith(warning) for text in picture_warnings] == [shift > 0] * (11 - failing)


@pytest.mark.parametrize("caveat", ["not clearly better than chance", "divide some patients"])
def test_a_caveat_of_training_travels_with_the_model(tmp_path, picture_warnings, caveat):
    is_divided = "divide" in caveat
    rows, bags = two_classes(40, gap=3 if is_divided else 0)
    for number, row in enumerate(rows):
        row["split"] = "train" if number < 20 else "test"
        row["patient_id"] = f"p{number % 38 if is_divided else number}"
    options = {"label_column": "subtype", "allow_patient_overlap": is_divided}
    run = train_on_bags(tmp_path, rows, bags, **options).out
    model = shutil.copytree(run / "model", tmp_path / "given")

    new, labels = new_cohort(tmp_path / "new", *two_classes(2, seed=1))
    out = predict(model, new / "s000.h5", tmp_path / "out", maps="all")
    answer = pgcidl.load(model)(new / "s000.h5")
    for said in (console_of(out), lead_of(out), *picture_warnings, answer._repr_html_()):
        assert "Do not rely on it" in said and caveat in said
        assert "confident" not in said and "had not learnt" not in said
    assert caveat in answer.warnings[0] and caveat in repr(pgcidl.load(model))

    pgcidl.evaluate(out, labels)  # one label is no new test of the model
    assert lead_of(out).startswith("Do not rely on it") and caveat in lead_of(out)
