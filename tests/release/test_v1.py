"""What commit a185fe0 stored and offered must keep working. Never make these fixtures again."""

import dataclasses
import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import pytest
from browsing import ask, request, slide_path, viewing
from public_surface import surface
from stored import assert_same_answers, run_again, unpack
from support import contents_of, json_of, rows_of

import pgcidl
from pgcidl.cli.app import main
from pgcidl.encoders import registry

HERE = Path(__file__).parent
DIGESTS = {
    "v1.tar.xz": "41d51c46587e5e0bc9a6c5dc30ca8400d3a8ce1a8154a3fba4e6e87156ce16d2",
    "v1-surface.txt": "694ecd90cb708d12c031404c44ba4bdef012082978b4cfaeaa54bad17693b3e2",
}
MODELS = ["pgcidl-v1", "pgcidl-paper", "baseline", "grades", "end-to-end", "comparison/mean"]
FINISHED = ["features", *MODELS[:-1], "predicted", "comparison"]


@pytest.fixture(autouse=True)
def _stored(tmp_path, monkeypatch):
    unpack(HERE / "v1.tar.xz", tmp_path, monkeypatch)
    spec = dataclasses.replace(registry.local_encoder(tmp_path / "encoder"), name="stored-tiny")
    monkeypatch.setitem(registry.PRESETS, spec.name, spec)


@pytest.mark.parametrize("name", DIGESTS)
def test_the_fixtures_are_the_originals(name):
    assert hashlib.sha256((HERE / name).read_bytes()).hexdigest() == DIGESTS[name]


def test_nothing_of_the_public_surface_is_gone():
    assert set((HERE / "v1-surface.txt").read_text().splitlines()) - set(surface()) == set()


@pytest.mark.parametrize("folder", MODELS)
def test_a_stored_model_predicts_as_it_did(folder):
    inputs = json_of(Path("commands.json"))["predicts"][folder]
    pgcidl.predict(folder, inputs, "out", maps="none", device="cpu", cache="empty")
    assert_same_answers("out/predictions.csv", f"expected/{folder.replace('/', '-')}.csv")


@pytest.mark.parametrize("folder", FINISHED)
def test_the_same_command_finds_its_folder_finished(folder):
    before = contents_of(Path(folder))
    run_again(folder)
    assert contents_of(Path(folder)) == before


def test_an_unfinished_run_keeps_its_first_fold_and_ends_as_it_would_have():
    first = Path("unfinished/model/head-0.safetensors")
    written = first.stat().st_mtime_ns
    run_again("unfinished", "--device=cpu")
    assert first.stat().st_mtime_ns == written
    assert_same_answers("unfinished/predictions.csv", "expected/unfinished.csv")


def test_an_end_to_end_run_goes_on_from_its_checkpoint(capsys):
    run_again(folder := "unfinished-end-to-end", "--device=cpu")
    assert "Resuming after 0 epochs and 10 steps" in capsys.readouterr().err
    assert_same_answers(f"{folder}/predictions.csv", f"expected/{folder}.csv")


@pytest.mark.parametrize("folder", ["pgcidl-v1", "pgcidl-paper", "baseline", "grades"])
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
    model = json_of(Path(folder, "run.json"))["settings"]["model"]  # `pgcidl` has moved on
    run_again(folder, f"--model={model}", "--device=cpu", "--maps=none", out="again")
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
    stored["warnings"] = [text.replace(" 1 patients", " 1 patient") for text in stored["warnings"]]
    for name in ("flow", "confusion", "warnings", "outlines_sha256"):
        assert metrics[name] == stored[name]


@pytest.mark.usefixtures("no_comparison_figures")
def test_a_stored_comparison_takes_another_model():
    kept = contents_of(Path("comparison/mean"))
    run_again("comparison", "--models=pgcidl,mean,max", "--device=cpu")
    assert [row["status"] for row in rows_of(Path("comparison/comparison.csv"))] == ["ok"] * 3
    assert contents_of(Path("comparison/mean")) == kept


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
        assert again == {"probabilities": pytest.approx(stored, abs=1e-4)}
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
    assert json_of(Path("export/regions/s15.geojson")) == stored


@pytest.mark.parametrize("folder", ["pgcidl-v1", "comparison", "unfinished"])
def test_a_run_keeps_its_model_when_pgcidl_stands_for_a_newer_one(folder):
    before = contents_of(Path(folder))
    run_again(folder, "--device=cpu")
    if folder == "unfinished":
        assert_same_answers("unfinished/predictions.csv", "expected/unfinished.csv")
        run_again(folder, "--epochs=1", "--folds=2", "--device=cpu", out="new")
        assert json_of(Path("new/model/model.json"))["model"] == "pgcidl-v2"
    else:
        assert contents_of(Path(folder)) == before


def as_from_a_newer_release(path):
    if path.suffix == ".h5":
        with h5py.File(path, "r+") as file:
            file.attrs["pgcidl"] = file.attrs["pgcidl"].replace('"format": 1', '"format": 9')
        return
    pattern = rb'(format\\?": ?"?)1'  # in JSON, also where that is a string in other JSON
    content, changes = re.subn(pattern, rb"\g<1>9", path.read_bytes(), count=1)
    assert changes
    path.write_bytes(content)


PREDICT, TRAIN = "predict {} new-slides --out=out", "as it was made"


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("pgcidl-v1/run.json", TRAIN),
        ("pgcidl-v1/metrics.json", TRAIN),
        ("comparison/comparison.json", TRAIN),
        ("unfinished-end-to-end/checkpoints/*/checkpoint.safetensors", TRAIN),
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
    (path,) = Path().glob(file)
    as_from_a_newer_release(path)
    folder = path.parts[0]
    made = json_of(Path("commands.json"))["made"][folder] + " --out={} --cache=cache"
    with pytest.raises(SystemExit, match=r"^2$"):
        main((made if command == TRAIN else command).format(folder).split())
    wanted = f"{path} has format 9, and this pgcidl reads up to 1. Upgrade pgcidl."
    assert wanted in capsys.readouterr().err
