"""What 0.3.0 stored must keep working. Never make these fixtures again."""

import hashlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from browsing import ask, slide_path, viewing
from glands import stored_token_spec
from PIL import Image
from stored import assert_same_answers, assert_shown_and_scored_again, run_again, unpack
from support import contents_of, json_of, rows_of

import pgcidl
from pgcidl.cli.app import main
from pgcidl.encoders import registry

HERE = Path(__file__).parent
DIGEST = "31a8fffa58d2ecb959d2ab906dba31d1a7504b94ffdfb922eb37b2da8f317f19"
ON_BAGS = ["revised", "baseline", "survival", "number", "targets/targets/BRAF"]


@pytest.fixture(autouse=True)
def _stored(tmp_path, monkeypatch):
    unpack(HERE / "third.tar.xz", tmp_path, monkeypatch)
    spec = stored_token_spec(tmp_path / "encoder.safetensors")
    monkeypatch.setitem(registry.PRESETS, spec.name, spec)


def test_the_archive_is_the_original():
    assert hashlib.sha256((HERE / "third.tar.xz").read_bytes()).hexdigest() == DIGEST


@pytest.mark.parametrize("folder", [*ON_BAGS, "fine", "end-to-end", "regions", "embeddings"])
def test_a_stored_model_predicts_as_it_did(folder):
    inputs = json_of(Path("commands.json"))["predicts"][folder]
    with pytest.raises(SystemExit, match=r"^0$"):
        main(f"predict {folder} {inputs} --maps none --device cpu --cache empty --out out".split())
    assert_same_answers("out/predictions.csv", f"expected/{folder.replace('/', '-')}.csv")


@pytest.mark.parametrize("folder", ["revised", "survival", "targets", "embeddings"])
def test_a_finished_runs_own_command_changes_nothing(folder):
    before = contents_of(Path(folder))
    run_again(folder)
    assert contents_of(Path(folder)) == before


def test_an_unfinished_run_is_finished():
    run_again("unfinished", "--device=cpu")
    assert json_of(Path("unfinished/run.json"))["finished"]


def test_a_run_is_shown_and_scored_again_with_its_names_reviews_and_strokes():
    before = json_of(Path("fine/metrics.json"))["tissue_types"]
    assert_shown_and_scored_again("fine", "labels.csv", ["slides"])
    after = json_of(Path("fine/metrics.json"))["tissue_types"]
    assert after["name"][0] == "stroma" and after["share"] == pytest.approx(before["share"])
    with viewing(Path("fine"), slides=[Path("slides")], cache=Path("cache")) as link:
        model = f"{slide_path(link, 'g21')}/models/0"
        (stroke,) = ask(link, f"{model}/corrections", {"reader": "a test"})["strokes"]
    assert set(stroke["ring"]) == {100, 170}
    assert [row["comment"] for row in rows_of(Path("fine/reviews.csv"))] == ["é"]


def test_repeats_the_curve_and_the_groups_are_scored_again():
    before = json_of(Path("revised/metrics.json"))
    after = pgcidl.evaluate("revised", "outcomes.csv", out="again").metrics
    assert after["repeats"]["mean"] == pytest.approx(before["repeats"]["mean"])
    assert len(after["learning_curve"]["points"]) == len(before["learning_curve"]["points"]) > 1
    assert list(after["groups"]["stage"]) == ["I", "II"]
    rows = pgcidl.compare(runs=["revised", "baseline"], out="paired-again").metrics["models"]
    stored = json_of(Path("paired/comparison.json"))["models"]
    assert [row["auc"] for row in rows] == pytest.approx([row["auc"] for row in stored])


def test_a_stored_feature_file_gives_the_stored_fine_map_and_types():
    pgcidl.predict("fine", "features/g21.h5", "out", device="cpu")
    folders = [Path(run, "slides/g21") for run in ("out", "fine")]
    found, wanted = (np.asarray(Image.open(folder / "fine-factors.png")) for folder in folders)
    assert (wanted == 1).any() and (found == wanted).mean() > 0.999
    found, wanted = (pd.read_csv(folder / "tiles.csv").tissue_type for folder in folders)
    assert found.equals(wanted)


def test_an_exploration_is_reported_again_and_shown():
    Path("explored/report.html").unlink()
    run_again("explored", "--device=cpu")
    assert "Type 1: stroma" in Path("explored/report.html").read_text()
    with viewing(Path("explored"), slides=[Path("slides")], cache=Path("cache")) as link:
        assert ask(link, f"{slide_path(link, 'g21')}/models/0")["tiles"]
