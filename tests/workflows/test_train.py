import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from scipy.special import softmax
from sklearn.metrics import roc_auc_score
from support import (
    GLASS,
    contents_of,
    damage_first_level,
    json_of,
    probabilities_of,
    rows_of,
    scene,
    write_slide,
    write_table,
)

from pgcidl import PgcidlError
from pgcidl.models.registry import ALIASES
from pgcidl.training.head import HeadTrainer


def test_a_run_holds_the_test_slides_predictions_and_their_metrics(trained):
    rows, metrics = rows_of(trained / "predictions.csv"), json_of(trained / "metrics.json")
    assert list(rows[0])[:8] == [
        *("slide_id", "patient_id", "site", "fold", "label", "status", "message", "prediction")
    ]
    assert [row["slide_id"] for row in rows] == ["s16", "s17", "s18", "s19"]
    assert [row["patient_id"] for row in rows_of(trained / "patients.csv")] == ["p8", "p9"]
    truth, scores = [r["label"] == "tumour" for r in rows], [float(r["prob_tumour"]) for r in rows]
    assert metrics["auc"]["value"] == roc_auc_score(truth, scores) == 1
    assert (metrics["format"], metrics["level"], metrics["n"]) == (2, "slide", 4)
    run = json_of(trained / "run.json")
    assert (run["settings"]["model"], run["normal_class"]) == (ALIASES["pgcidl"], "normal")
    assert not set(run["splits"][0]["val"]) & {row["slide_id"] for row in rows}


@pytest.mark.parametrize("model", ["pgcidl", "pgcidl-paper", "clam-mb", "mean"])
def test_a_models_files_add_up_to_its_prediction(train, cohort, tmp_path, model):
    train(
        tmp_path,
        [*sorted(cohort.slides.iterdir())[:16], cohort.test_slides[1]],
        model=model,
        maps="all",
    )
    folder = tmp_path / "slides" / "s17"
    slide, tiles = json_of(folder / "slide.json"), rows_of(folder / "tiles.csv")
    for name, logit in slide["logits"].items():
        total = sum(float(tile[f"contribution_{name}"]) for tile in tiles)
        assert slide["bias"][name] + total == pytest.approx(logit, abs=1e-5)
    wanted = softmax(np.array(list(slide["logits"].values())) / slide["temperature"])
    assert probabilities_of(tmp_path)["s17"] == pytest.approx(wanted)
    assert (len(tiles), [tiles[1][key] for key in ("x", "y", "size")]) == (48, ["64", "32", "32"])
    assert (
        (slide["factors"] is None) == (not model.startswith("pgcidl")) == (not tiles[0]["factor"])
    )
    for name, factor in (slide["factors"] or {}).items():
        count = sum(tile["factor"] == name for tile in tiles)
        assert factor["area_mm2"] == pytest.approx(count * 0.032**2)
    with Image.open(folder / "overview.png") as picture:
        assert picture.width > picture.height


@pytest.mark.parametrize("end_to_end", [False, True])
@pytest.mark.parametrize("labels", [("tumour", "normal") * 2, ("tumour", "new", "", "Normal")])
def test_the_test_slides_labels_change_nothing(train, cohort, tmp_path, labels, end_to_end):
    changed = [row | {"label": new} for row, new in zip(cohort.rows[16:], labels, strict=True)]
    table = write_table(tmp_path / "changed.csv", cohort.rows[:16] + changed)
    first = train(tmp_path / "a", end_to_end=end_to_end).out
    second = train(tmp_path / "b", labels=table, end_to_end=end_to_end).out
    assert probabilities_of(first) == probabilities_of(second)
    assert learnt_in(first) == learnt_in(second)


def test_the_test_slides_pixels_do_not_change_the_model(train, cohort, tmp_path):
    first = train(tmp_path / "a").out
    second = train(tmp_path / "b", sorted(cohort.slides.iterdir())[:16]).out
    assert learnt_in(first) == learnt_in(second)


@pytest.mark.parametrize("named_in_table", [False, True])
def test_validation_slides_are_given_back_unless_the_table_names_them(
    train, cohort, tmp_path, monkeypatch, named_in_table
):
    fits, fit = [], HeadTrainer.fit
    monkeypatch.setattr(HeadTrainer, "fit", lambda self: fits.append(self) or fit(self))
    rows = (
        [row | {"split": "val"} for row in cohort.rows[:4]] if named_in_table else cohort.rows[:4]
    )
    table = write_table(tmp_path / "labels.csv", rows + cohort.rows[4:])
    out = train(tmp_path / "run", labels=table, epochs=3, model="mean").out
    (chosen,) = [e["epoch"] for e in json_of(out / "run.json")["history"]["0"] if e["kept"]]
    wanted = [(12, 4, 3)] if named_in_table else [(12, 4, 3), (16, 0, chosen)]
    assert [(len(t.train), len(t.val), t.recipe.epochs) for t in fits] == wanted
    stored = load_file(out / "model" / "head-0.safetensors")
    torch.testing.assert_close(stored, fits[-1].classifier.state_dict())


def test_without_a_split_every_slide_is_held_out_once(cross_validated):
    rows = rows_of(cross_validated / "predictions.csv")
    folds = {fold["name"]: fold for fold in json_of(cross_validated / "run.json")["splits"]}
    assert len(rows) == 20
    assert all(row["slide_id"] in folds[row["fold"]]["test"] for row in rows)
    assert list(json_of(cross_validated / "metrics.json")["folds"]) == ["0", "1", "2"]


def test_row_order_and_workers_change_nothing_but_the_seed_does(train, cohort, tmp_path):
    wanted = probabilities_of(train(tmp_path / "a").out)
    table = write_table(tmp_path / "reversed.csv", cohort.rows[::-1])
    assert probabilities_of(train(tmp_path / "b", labels=table, workers=2).out) == wanted
    by_seed = [train(tmp_path / str(seed), model="abmil", epochs=1, seed=seed) for seed in (0, 1)]
    assert probabilities_of(by_seed[0].out) != probabilities_of(by_seed[1].out)


def test_a_second_run_encodes_nothing(train, tmp_path, encoded_tiles):
    train(tmp_path / "a", cache=tmp_path / "cache")
    assert sum(encoded_tiles) == 20 * 48
    train(tmp_path / "b", cache=tmp_path / "cache", model="abmil")
    assert sum(encoded_tiles) == 20 * 48
    assert {path.suffix for path in (tmp_path / "cache").rglob("*")} == {"", ".h5"}


def test_bad_slides_get_rows_and_cost_the_others_nothing(train, cohort, tmp_path):
    folder = tmp_path / "bad"
    write_slide(folder / "blank.tiff", np.full((256, 256, 3), GLASS, np.uint8))
    write_slide(folder / "unscaled.tiff", scene(), None)
    damage_first_level(write_slide(folder / "garbled.tiff", scene()))
    (folder / "junk.svs").write_text("junk")
    wanted = {
        "blank": "no_tissue",
        "garbled": "corrupt",
        "junk": "unreadable",
        "unscaled": "no_scale",
    }
    extra = [{"slide_id": name, "label": "normal", "split": "train"} for name in wanted]
    table = write_table(tmp_path / "labels.csv", cohort.rows + extra)
    result = train(tmp_path / "a", [cohort.slides, folder], table)
    failed = [row for row in rows_of(result.out / "predictions.csv") if row["status"] != "ok"]
    assert {row["slide_id"]: row["status"] for row in failed} == wanted
    assert {row["slide_id"]: row["message"] for row in failed} == result.failed
    assert probabilities_of(result.out) == probabilities_of(train(tmp_path / "b").out)


def test_an_interrupted_run_goes_on_from_its_finished_folds(
    train, cohort, cross_validated, tmp_path, monkeypatch
):
    fit, calls = HeadTrainer.fit, []

    def interrupted_once(self):
        calls.append(self)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return fit(self)

    monkeypatch.setattr(HeadTrainer, "fit", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, labels=cohort.unsplit, folds=3)
    train(tmp_path, labels=cohort.unsplit, folds=3)
    assert len(calls) == 4
    assert probabilities_of(tmp_path) == probabilities_of(cross_validated)


def test_a_finished_run_is_left_alone_and_never_mixed_with_another(
    train, cohort, trained, tmp_path
):
    out, same = shutil.copytree(trained, tmp_path / "run"), {"epochs": 20, "maps": "all"}
    assert train(out, **same).metrics["n"] == 4
    with pytest.raises(PgcidlError, match="seed was 0, now 1"):
        train(out, seed=1, **same)
    relabelled = [cohort.rows[0] | {"label": "tumour"}, *cohort.rows[1:]]
    with pytest.raises(PgcidlError, match="other slides, labels or weights"):
        train(out, labels=write_table(tmp_path / "other.csv", relabelled), **same)
    assert contents_of(out) == contents_of(trained)


def test_the_users_files_are_never_overwritten(train, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(PgcidlError, match="already holds other files"):
        train(tmp_path)
    assert contents_of(tmp_path) == {"report.html": b"mine"}


def test_classes_choose_and_order_the_labels(train, cohort, tmp_path):
    rows = [row | {"label": "other"} if row["slide_id"] == "s19" else row for row in cohort.rows]
    table = write_table(tmp_path / "labels.csv", rows)
    predicted = rows_of(
        train(tmp_path / "a", labels=table, classes="tumour, normal", model="abmil", epochs=10).out
        / "predictions.csv"
    )
    assert [row["slide_id"] for row in predicted] == ["s16", "s17", "s18"]
    assert [row["prediction"] for row in predicted] == ["normal", "tumour", "normal"]
    assert list(predicted[0])[8:10] == ["prob_tumour", "prob_normal"]


def test_the_callers_random_numbers_and_threads_are_untouched(train, tmp_path):
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    train(tmp_path)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads


def test_a_single_drawn_split_stores_nothing_of_its_test_slides_labels(train, cohort, tmp_path):
    out = train(tmp_path, labels=cohort.unsplit, folds=1, model="mean").out
    stored = json_of(out / "model" / "calibration-0.json")
    assert stored["out_of_fold"] == stored["validation"]


def test_slides_per_step_replaces_the_models_own(train, tmp_path, monkeypatch):
    recipes, fit = [], HeadTrainer.fit
    monkeypatch.setattr(HeadTrainer, "fit", lambda self: recipes.append(self.recipe) or fit(self))
    train(tmp_path, model="abmil", slides_per_step=3)
    assert {(r.slides_per_step, r.joins_small_bags) for r in recipes} == {(3, False)}


def learnt_in(run):
    """The model's files, but for the two that report its test scores."""
    files = contents_of(run / "model")
    return {name: files[name] for name in files.keys() - {"README.md", "tested.json"}}
