"""What the second release stored must keep working. Never make these fixtures again."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from browsing import ask, request, slide_path, viewing
from glands import stored_token_spec
from PIL import Image
from stored import (
    assert_same_answers,
    assert_shown_and_scored_again,
    finished_runs,
    refusal_of,
    run_advised,
    run_again,
    unpack,
)
from support import json_of, rows_of

import pgcidl
from pgcidl.cli.app import main
from pgcidl.encoders import registry
from pgcidl.features.file import read_bag, read_header

HERE = Path(__file__).parent
DIGEST = "ef7c3ce23d4aec3c524b31a7ec0ef2e281f62be44d2aeb90b5e82f6c778c83d3"
RUNS = ["fine", "outlined", "end-to-end", "grades", "survival", "number"]


@pytest.fixture(autouse=True)
def _stored(tmp_path, monkeypatch):
    unpack(HERE / "second.tar.xz", tmp_path, monkeypatch)
    spec = stored_token_spec(tmp_path / "encoder.safetensors")
    monkeypatch.setitem(registry.PRESETS, spec.name, spec)


def inputs_of(folder):
    """Its inputs, without which training slides were borrowed, and the columns that differ."""
    rows = rows_of(Path(folder, "inputs.csv"))
    for row in rows:
        row["used_for"] = set(row["used_for"].replace("val", "train").split())
        del row["folds_share"]
        row.pop("patient_id", None)
    return rows


def test_the_archive_is_the_original():
    assert hashlib.sha256((HERE / "second.tar.xz").read_bytes()).hexdigest() == DIGEST


@pytest.mark.parametrize("folder", [*RUNS, "targets/targets/BRAF"])
def test_a_stored_model_predicts_as_it_did_and_quotes_its_score(folder):
    inputs = json_of(Path("commands.json"))["predicts"][folder]
    result = pgcidl.predict(folder, inputs, "out", maps="none", device="cpu", cache="empty")
    assert_same_answers("out/predictions.csv", f"expected/{folder.replace('/', '-')}.csv")
    tested = json_of(Path(folder, "model/tested.json"))
    assert f"{tested['name']} {tested['value']:.2f}" in result.report.read_text()


@pytest.mark.parametrize("folder", [*RUNS, "targets", "unfinished"])
def test_a_run_of_the_retired_model_is_refused_and_left_as_it_is(folder, capsys):
    state = "an unfinished" if folder == "unfinished" else "a finished"
    message = refusal_of(folder, capsys)
    assert f"holds {state} run of pgcidl-v2" in message
    assert "delete" not in message


@pytest.mark.parametrize("folder", ["outlined", "grades", "survival", "number"])
def test_the_advised_command_trains_anew_with_the_same_settings(folder, capsys):
    run_advised(refusal_of(folder, capsys, "--device=cpu"))
    old, new = (json_of(Path(name, "run.json")) for name in (folder, f"{folder}-new"))
    changed = {
        name for name, value in new["settings"].items() if old["settings"].get(name) != value
    }
    assert changed <= {"model", "model_options", "epochs", "filters"}
    cards = [json_of(Path(name, "model/model.json")) for name in (folder, f"{folder}-new")]
    assert cards[0]["trained_on"] == cards[1]["trained_on"]
    assert inputs_of(f"{folder}-new") == inputs_of(folder)


def test_the_advised_command_trains_every_target_anew(capsys):
    run_advised(refusal_of("targets", capsys, "--device=cpu"))
    cards = map(json_of, Path("targets-new").glob("targets/*/model/model.json"))
    assert [card["model"] for card in cards] == ["pgcidl-v3"] * 2


def test_the_cached_features_are_found(encoded_tiles):
    pgcidl.extract("slides/g00.tiff", "out", encoder="tiny-tokens", cache="cache")
    assert Path("out/g00.h5").is_file()
    assert not encoded_tiles


def stored_fine_features():
    """The cached features of g21 on the tiles of --fine, which have no cells."""
    for path in Path("cache").rglob("*.h5"):
        header = read_header(path)
        if header.tiling.fine and header.source.endswith("g21.tiff"):
            return path
    raise AssertionError


def test_cached_features_without_cells_are_encoded_again_for_fine_maps(encoded_tiles):
    path = stored_fine_features()
    before, _ = read_bag(path)
    pgcidl.extract("slides/g21.tiff", "out", encoder="tiny-tokens", fine=True, cache="cache")
    assert sum(encoded_tiles) == len(before)
    assert read_header(path).cells and read_header(Path("out/g21.h5")).cells
    np.testing.assert_allclose(read_bag(path)[0], before, atol=1e-5)


def test_a_stored_feature_file_gives_a_map_of_tiles_and_refuses_a_fine_one():
    Path("features").mkdir()
    file = shutil.copy(stored_fine_features(), "features/g21.h5")
    pgcidl.predict("fine", file, "out", device="cpu")
    assert_same_answers("out/predictions.csv", "expected/fine.csv")
    assert Path("out/slides/g21/overview.png").is_file()
    assert not json_of(Path("out/slides/g21/slide.json"))["fine_px"]
    with pytest.raises(pgcidl.PgcidlError, match=r"g21\.h5.*pgcidl extract --fine"):
        pgcidl.predict("fine", file, "asked", device="cpu", fine=True)
    with pytest.raises(pgcidl.PgcidlError, match="has no cells for fine maps"):
        pgcidl.extract("slides/g21.tiff", "features", encoder="tiny-tokens", fine=True)


@pytest.mark.parametrize(("model", "stored"), [("fine", "fine"), ("outlined", "painted")])
def test_a_stored_model_draws_the_stored_fine_map_unasked(model, stored):
    pgcidl.predict(model, "slides/g21.tiff", "out", device="cpu", cache="empty")
    folders = [Path(run, "slides/g21") for run in ("out", stored)]
    found, wanted = (np.asarray(Image.open(own / "fine-factors.png")) for own in folders)
    assert (wanted == 1).any() and (found == wanted).mean() > 0.999
    for name in ("fine-contributions.tiff", "fine-scores.tiff"):
        found, wanted = (tifffile.imread(own / name) for own in folders)
        # Cells are now rounded to bytes.
        np.testing.assert_allclose(found, wanted, atol=0.005 * np.abs(wanted).max())
    found, wanted = (pd.read_csv(own / "tiles.csv") for own in folders)
    pd.testing.assert_frame_equal(found, wanted, atol=1e-4)


@pytest.mark.parametrize("folder", ["survival", "number"])
def test_scoring_again_gives_the_stored_metrics(folder):
    stored = json_of(Path(folder, "metrics.json"))
    metrics = pgcidl.evaluate(folder, "outcomes.csv").metrics
    main = "c_index" if folder == "survival" else "pearson_r"
    assert metrics[main]["value"] == pytest.approx(stored[main]["value"])
    if folder == "survival":
        added = (own["covariates"]["added"]["value"] for own in (metrics, stored))
        assert next(added) == pytest.approx(next(added))
    else:
        assert metrics["across_folds"][main] == pytest.approx(stored["across_folds"][main])


FINISHED = [*RUNS, "painted", "targets/targets/BRAF", "targets/targets/old"]


@pytest.mark.parametrize("folder", FINISHED)
def test_every_finished_run_is_shown_and_scored_again(folder):
    assert finished_runs() == set(FINISHED)
    if folder in ("fine", "outlined", "end-to-end", "painted"):
        assert_shown_and_scored_again(folder, "labels.csv", ["slides"])
    else:
        assert_shown_and_scored_again(folder, "outcomes.csv", ["bags"])


def test_stored_targets_are_scored_again_together():
    stored = json_of(Path("targets/targets.json"))["targets"]
    found = pgcidl.evaluate("targets", "outcomes.csv").metrics["targets"]
    assert [row["target"] for row in found] == ["BRAF", "old"]
    assert [row["auc"] for row in found] == pytest.approx([row["auc"] for row in stored])


def test_stored_corrections_are_shown_and_learnt_from():
    with viewing(Path("fine"), slides=[Path("slides")], cache=Path("cache")) as link:
        model = f"{slide_path(link, 'g21')}/models/0"
        (stroke,) = ask(link, f"{model}/corrections", {"reader": "a test"})["strokes"]
        assert request(link, f"api/{model}/fine/factors").content.startswith(b"\x89PNG")
    assert stroke["factor"] == "tumour" and set(stroke["ring"]) == {100, 170}
    (strokes,) = Path("fine/corrections").iterdir()
    run_again("fine", f"--outlines={strokes}", "--device=cpu", out="taught")
    uses = {row["slide_id"]: row["used_for"] for row in rows_of(Path("taught/inputs.csv"))}
    assert "train" in uses["g21"]
    rows = {row["slide_id"]: row for row in rows_of(Path("taught/predictions.csv"))}
    assert rows["g21"]["seen_in_training"] == "slide"
    assert Path("taught/slides/g21/fine-factors.png").is_file()
    flow = json_of(Path("taught/metrics.json"))["flow"]
    assert "seen_slide" not in flow["excluded"]
    assert flow["scored"] == sum(not row["seen_in_training"] for row in rows.values())


def test_the_viewer_and_qupath_give_a_stored_fine_map_the_measured_area():
    row = next(row for row in rows_of(Path("fine/measurements.csv")) if row["slide_id"] == "g21")
    measured = pytest.approx(float(row["tumour_mm2"]), abs=1e-5)
    with viewing(Path("fine"), slides=[Path("slides")]) as link:
        shown = ask(link, f"{slide_path(link, 'g21')}/models/0")
    assert shown["factors"]["tumour"]["area_mm2"] == measured
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["qupath", "fine", "--out=export"])
    tumour, *_ = json_of(Path("export/regions/g21.geojson"))["features"]
    assert tumour["properties"]["measurements"]["Area mm^2"] == measured


def test_a_stored_model_still_states_how_often_its_map_shows_tumour_on_normal_slides():
    pgcidl.predict("fine", "slides/g21.tiff", "out", maps="none", device="cpu", cache="empty")
    model = json_of(Path("out/run.json"))["model"]
    assert model["false_alarms"] == json_of(Path("fine/run.json"))["false_alarms"] == 0.04
    assert not model["map_follows_answer"]


def test_a_baselines_run_on_other_tools_features_is_still_the_same_run(capsys):
    run_again("grades", "--model=mean", "--epochs=1", out="mean")
    run = json_of(Path("mean/run.json"))
    run["settings"]["filters"] = json_of(Path("grades/run.json"))["settings"]["filters"]
    Path("mean/run.json").write_text(json.dumps(run))
    run_again("grades", "--model=mean", "--epochs=1", out="mean")
    assert "already holds this run" in capsys.readouterr().err
