"""What the second release stored and offered must keep working. Never make these fixtures again."""

import hashlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from browsing import ask, request, slide_path, viewing
from glands import stored_token_spec
from PIL import Image
from public_surface import surface
from stored import assert_same_answers, run_again, unpack
from support import contents_of, json_of, rows_of

import pgcidl
from pgcidl.encoders import registry

HERE = Path(__file__).parent
DIGESTS = {
    "second.tar.xz": "ef7c3ce23d4aec3c524b31a7ec0ef2e281f62be44d2aeb90b5e82f6c778c83d3",
    "second-surface.txt": "0f03e0b4934be7596ce17cdd21308ff386962233baccd31d32121348c8807b75",
}
RUNS = ["fine", "outlined", "end-to-end", "grades", "survival", "number"]


@pytest.fixture(autouse=True)
def _stored(tmp_path, monkeypatch):
    unpack(HERE / "second.tar.xz", tmp_path, monkeypatch)
    spec = stored_token_spec(tmp_path / "encoder.safetensors")
    monkeypatch.setitem(registry.PRESETS, spec.name, spec)


def test_the_fixtures_are_the_originals():
    found = {name: hashlib.sha256((HERE / name).read_bytes()).hexdigest() for name in DIGESTS}
    assert found == DIGESTS


def test_nothing_of_the_public_surface_is_gone():
    assert set((HERE / "second-surface.txt").read_text().splitlines()) - set(surface()) == set()


@pytest.mark.parametrize("folder", [*RUNS, "targets/targets/BRAF"])
def test_a_stored_model_predicts_as_it_did_and_quotes_its_score(folder):
    inputs = json_of(Path("commands.json"))["predicts"][folder]
    result = pgcidl.predict(folder, inputs, "out", maps="none", device="cpu", cache="empty")
    assert_same_answers("out/predictions.csv", f"expected/{folder.replace('/', '-')}.csv")
    tested = json_of(Path(folder, "model/tested.json"))
    assert f"{tested['name']} {tested['value']:.2f}" in result.report.read_text()


@pytest.mark.parametrize("folder", [*RUNS, "targets"])
def test_the_same_command_leaves_the_stored_results(folder):
    def results():
        found = contents_of(Path(folder))
        return {name: own for name, own in found.items() if str(name).endswith((".csv", ".json"))}

    before = results()
    run_again(folder)
    assert results() == before


def test_an_end_to_end_run_goes_on_from_its_checkpoint(capsys):
    run_again("unfinished", "--device=cpu")
    assert "Resuming after" in capsys.readouterr().err
    assert_same_answers("unfinished/predictions.csv", "end-to-end/predictions.csv")


@pytest.mark.parametrize(("model", "stored"), [("fine", "fine"), ("outlined", "painted")])
def test_a_stored_model_draws_the_stored_fine_map(model, stored):
    pgcidl.predict(model, "slides/g21.tiff", "out", fine=True, device="cpu", cache="empty")
    folders = [Path(run, "slides/g21") for run in ("out", stored)]
    found, wanted = (np.asarray(Image.open(own / "fine-factors.png")) for own in folders)
    assert (wanted == 1).any() and (found == wanted).mean() > 0.999
    planes = (tifffile.imread(own / "fine-contributions.tiff") for own in folders)
    np.testing.assert_allclose(*planes, atol=1e-4)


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


def test_stored_corrections_are_shown_and_learnt_from():
    with viewing(Path("fine"), slides=[Path("slides")], cache=Path("cache")) as link:
        model = f"{slide_path(link, 'g21')}/models/0"
        (stroke,) = ask(link, f"{model}/corrections", {"reader": "a test"})["strokes"]
        assert request(link, f"api/{model}/fine/factors").content.startswith(b"\x89PNG")
    assert stroke["factor"] == "tumour" and set(stroke["ring"]) == {100, 170}
    (strokes,) = Path("fine/corrections").iterdir()
    run_again("fine", f"--outlines={strokes}", "--maps=none", "--device=cpu", out="taught")
    uses = {row["slide_id"]: row["used_for"] for row in rows_of(Path("taught/inputs.csv"))}
    assert "train" in uses["g21"]
