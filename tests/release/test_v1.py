"""What commit a185fe0 stored must keep working. Never make these fixtures again."""

import dataclasses
import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import h5py
import pytest
from browsing import ask, request, slide_path, viewing
from shapely.geometry import shape
from stored import (
    assert_same_answers,
    assert_shown_and_scored_again,
    finished_runs,
    refusal_of,
    run_advised,
    run_again,
    unpack,
)
from support import contents_of, json_of, rows_of, write_table

import pgcidl
from pgcidl.cli.app import main
from pgcidl.encoders import registry
from pgcidl.training.encoder_trainer import Checkpoint

HERE = Path(__file__).parent
DIGEST = "41d51c46587e5e0bc9a6c5dc30ca8400d3a8ce1a8154a3fba4e6e87156ce16d2"
MODELS = ["pgcidl-v1", "pgcidl-paper", "baseline", "grades", "end-to-end", "comparison/mean"]
FINISHED = ["features", *MODELS[:-1], "predicted", "comparison"]


@pytest.fixture(autouse=True)
def _stored(tmp_path, monkeypatch):
    unpack(HERE / "v1.tar.xz", tmp_path, monkeypatch)
    spec = dataclasses.replace(registry.local_encoder(tmp_path / "encoder"), name="stored-tiny")
    monkeypatch.setitem(registry.PRESETS, spec.name, spec)


def test_the_archive_is_the_original():
    assert hashlib.sha256((HERE / "v1.tar.xz").read_bytes()).hexdigest() == DIGEST


@pytest.mark.parametrize("folder", MODELS)
def test_a_stored_model_predicts_as_it_did(folder):
    inputs = json_of(Path("commands.json"))["predicts"][folder]
    pgcidl.predict(folder, inputs, "out", maps="none", device="cpu", cache="empty")
    assert_same_answers("out/predictions.csv", f"expected/{folder.replace('/', '-')}.csv")


@pytest.mark.parametrize("folder", ["features", "pgcidl-paper", "baseline", "predicted"])
def test_the_same_command_finds_its_folder_finished(folder):
    before = contents_of(Path(folder))
    run_again(folder)
    assert contents_of(Path(folder)) == before


@pytest.mark.parametrize(
    "folder", ["pgcidl-v1", "grades", "end-to-end", "unfinished", "unfinished-end-to-end"]
)
def test_a_run_of_the_retired_model_is_refused_and_left_as_it_is(folder, capsys):
    state = "an unfinished" if folder.startswith("unfinished") else "a finished"
    message = refusal_of(folder, capsys)
    assert f"{folder} holds {state} run of pgcidl-v1" in message
    assert "delete" not in message


def test_the_advised_command_trains_anew_and_encodes_nothing(capsys, encoded_tiles):
    run_advised(refusal_of("unfinished", capsys, "--model=pgcidl-v1", "--device=cpu"))
    card = json_of(Path("unfinished-new/model/model.json"))
    assert (card["model"], card["members"]) == ("pgcidl-v3", 3)
    assert not encoded_tiles


def test_the_advised_command_names_the_encoder_that_was_the_default(encoded_tiles):
    with pytest.raises(pgcidl.PgcidlError, match="--encoder stored-tiny") as refusal:
        pgcidl.train("slides", "split.csv", "pgcidl-v1", maps="none", cache="cache", workers=1)
    run_advised(str(refusal.value))
    assert not encoded_tiles


def test_the_retired_model_cannot_be_trained_in_a_new_folder(capsys):
    run_again("pgcidl-v1", "--model=pgcidl-v1", out="new", status=2)
    assert "pgcidl-v1 can no longer be trained" in capsys.readouterr().err
    run_again("comparison", "--models=pgcidl-v1,mean", out="new", status=2)
    assert "pgcidl-v1 can no longer be trained" in capsys.readouterr().err
    assert not Path("new").exists()


@pytest.mark.parametrize("folder", ["pgcidl-paper", "baseline"])
def test_training_again_encodes_nothing_and_gives_the_stored_answers(
    folder, encoded_tiles, request
):
    # One step of this fit magnifies rounding: with Intel's own kernels, the release too ends 0.003
    # away. MKL rounds alike on all processors if it is told to before its first use.
    if folder == "pgcidl-paper" and os.environ.get("MKL_CBWR") != "COMPATIBLE":
        this_test = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", request.node.nodeid]
        portable = os.environ | {"MKL_CBWR": "COMPATIBLE"}
        subprocess.run(this_test, cwd=request.config.rootpath, env=portable, check=True)
        return
    run_again(folder, "--device=cpu", "--maps=none", f"--splits={folder}", out="again")
    assert not encoded_tiles
    for table in ("predictions.csv", "patients.csv"):
        assert_same_answers(f"again/{table}", f"{folder}/{table}")


def test_a_stored_encoder_serves_another_run():
    pgcidl.extract("new-slides", "out", encoder="end-to-end", cache="empty")
    assert b"local:vit_tiny_patch16_224+tuned" in Path("out/new.h5").read_bytes()


def test_scoring_again_gives_the_stored_metrics():
    stored = json_of(Path("pgcidl-v1/metrics.json"))
    metrics = pgcidl.evaluate("pgcidl-v1", "split.csv", annotations="outlines").metrics
    for name in ("auc", "brier", "dice", "tile_auc", "faithfulness"):
        assert metrics[name]["value"] == pytest.approx(stored[name]["value"])
    assert metrics["warnings"] == [
        "The predictions are not clearly better than chance. The maps may mean nothing.",
        "The metrics rest on only 1 patient, so they are less sure than they look.",
    ]
    for name in ("flow", "confusion", "outlines_sha256"):
        assert metrics[name] == stored[name]


TABLES = {
    **dict.fromkeys(("pgcidl-v1", "baseline", "end-to-end"), "split.csv"),
    **dict.fromkeys(("comparison/mean", "comparison/pgcidl"), "split.csv"),
    **{"pgcidl-paper": "labels.csv", "grades": "grades.csv", "predicted": "new.csv"},
}


@pytest.mark.parametrize("folder", TABLES)
def test_every_finished_run_is_shown_and_scored_again(folder):
    assert finished_runs() == TABLES.keys()
    write_table(Path("new.csv"), [{"slide_id": "new", "label": "tumour"}])
    inputs = {"grades": ["other-features"], "baseline": ["slides", "features"]}
    places = inputs.get(folder, ["slides", "new-slides"])
    assert_shown_and_scored_again(folder, TABLES[folder], places)


def shown_labels():
    with viewing(Path("pgcidl-v1"), slides=[Path("slides")]) as link:
        return {slide["id"]: slide["label"] for slide in ask(link, "overview")["slides"]}


def test_the_labels_of_an_earlier_evaluate_hold_until_the_next():
    path = Path("pgcidl-v1/evaluated.json")
    assert json_of(path) == {"format": 1, "labels": {"s14": "normal", "s15": "tumour"}}
    path.write_text(path.read_text().replace('"normal"', '"tumour"'))  # as a corrected table did
    assert shown_labels() == {"s14": "tumour", "s15": "tumour"}
    assert pgcidl.evaluate("pgcidl-v1", "split.csv").metrics["confusion"] == [[1, 0], [0, 1]]
    assert not path.exists()
    assert shown_labels() == {"s14": "normal", "s15": "tumour"}


@pytest.mark.usefixtures("no_comparison_figures")
def test_a_stored_comparison_takes_other_models_and_keeps_its_own(capsys):
    message = refusal_of("comparison", capsys)
    assert "run of pgcidl-v1" in message and "write pgcidl-v3" in message
    stored = [Path("comparison/mean"), Path("comparison/pgcidl")]
    kept = [*map(contents_of, stored)]
    run_again("comparison", "--models=pgcidl-v3,mean,max", "--device=cpu")
    assert [row["status"] for row in rows_of(Path("comparison/comparison.csv"))] == ["ok"] * 3
    assert [*map(contents_of, stored)] == kept


@pytest.mark.parametrize("folder", FINISHED[1:])
def test_the_viewer_shows_the_stored_answer_and_can_work_it_out_again(folder):
    inputs = {"grades": ["other-features"], "baseline": ["slides", "features"]}
    places = list(map(Path, inputs.get(folder, ["slides", "new-slides"])))
    run = Path(folder, "pgcidl" if folder == "comparison" else "")
    slide_id = rows_of(run / "predictions.csv")[-1]["slide_id"]
    stored = json_of(run / "slides" / slide_id / "slide.json")["probabilities"]
    with viewing(Path(folder), slides=places, cache=Path("cache")) as link:
        slide = slide_path(link, slide_id)
        assert ask(link, f"{slide}/models/0")["probabilities"] == stored
        again = ask(link, f"{slide}/models/0/what-if", [])
        assert again["probabilities"] == pytest.approx(stored, abs=1e-4)
        assert again["prediction"] == max(stored, key=stored.get)
        if folder != "grades":  # which has features alone
            assert request(link, f"api/{slide}/tiles/0/0/0").content.startswith(b"\xff\xd8")


def test_the_viewer_has_the_stored_map_outline_and_review():
    shutil.rmtree("cache")
    tiles = rows_of(Path("pgcidl-v1/slides/s15/tiles.csv"))
    with viewing(Path("pgcidl-v1"), slides=[Path("slides")]) as link:
        shown = ask(link, f"{slide_path(link, 's15')}/models/0")
        ((review,),) = ask(link, "reviews")
        assert request(link, "reviews.csv").content == Path("pgcidl-v1/reviews.csv").read_bytes()
    assert shown["tiles"]["score"] == [float(tile["score"]) for tile in tiles]
    assert sorted(set(shown["outline"][0])) == [64, 160, 192]
    assert (review["slide_id"], review["comment"]) == ("s15", "=synthetic, é")


def test_stored_maps_export_to_qupath():
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["qupath", "pgcidl-v1", "--out=export"])
    stored = json_of(Path("pgcidl-v1/slides/s15/factors.geojson"))
    exported = json_of(Path("export/regions/s15.geojson"))
    for ours, theirs in zip(exported["features"], stored["features"], strict=True):
        assert shape(ours.pop("geometry")).equals(shape(theirs.pop("geometry")))
    assert exported == stored


def as_from_a_newer_release(path):
    if path.suffix == ".h5":
        with h5py.File(path, "r+") as file:
            file.attrs["pgcidl"] = file.attrs["pgcidl"].replace('"format": 1', '"format": 9')
        return
    pattern = rb'(format\\?": ?"?)1'  # in JSON, also where that is a string in other JSON
    content, changes = re.subn(pattern, rb"\g<1>9", path.read_bytes(), count=1)
    assert changes
    path.write_bytes(content)


PREDICT, TRAIN = "predict {} new-slides --out=out", "AS-IT-WAS-MADE"


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("pgcidl-v1/run.json", TRAIN),
        ("baseline/metrics.json", TRAIN),
        ("comparison/comparison.json", f"{TRAIN} --models=mean"),
        ("baseline/model/model.json", PREDICT),
        ("baseline/model/head-0.safetensors", PREDICT),
        ("baseline/model/profile-0.safetensors", PREDICT),
        ("baseline/model/calibration-0.json", PREDICT),
        ("end-to-end/model/encoder-0.safetensors", PREDICT),
        ("features/s00.h5", "predict baseline {}/s00.h5 --out=out"),
        ("pgcidl-v1/slides/s15/slide.json", "evaluate {} --labels=split.csv"),
        ("pgcidl-v1/origins.json", "qupath {} --out=out"),
    ],
)
def test_a_file_from_a_newer_release_is_refused_by_name(file, command, capsys):
    path = Path(file)
    as_from_a_newer_release(path)
    folder = path.parts[0]
    made = json_of(Path("commands.json"))["made"][folder] + " --out={} --cache=cache"
    if "--models" in command:
        made = re.sub(r" --models[ =]\S+", "", made)
    with pytest.raises(SystemExit, match=r"^2$"):
        main(command.replace(TRAIN, made).format(folder).split())
    wanted = rf"{path} has format 9, and this pgcidl reads up to \d\. Upgrade pgcidl\."
    assert re.search(wanted, capsys.readouterr().err)


def test_a_checkpoint_from_a_newer_release_is_refused_by_name():
    (path,) = Path("unfinished-end-to-end").rglob("checkpoint.safetensors")
    as_from_a_newer_release(path)
    with pytest.raises(pgcidl.PgcidlError, match=f"{path} has format 9"):
        Checkpoint(path.parent).restore(SimpleNamespace())
