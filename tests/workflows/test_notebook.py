"""DataFrames in, and arrays and AnnData out."""

import shutil
import sys
from types import SimpleNamespace

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import tifffile
from other_tools import write_h5
from PIL import Image
from support import contents_of, json_of, probabilities_of, read_rows, train_on_bags, write_table

import pgcidl
from pgcidl import PgcidlError
from pgcidl._options import Frame
from pgcidl.settings import TrainSettings
from pgcidl.viewer.catalogue import ViewedRun
from pgcidl.viewer.retraining import training_again

TABLE = """slide_id,label,patient_id,site,fold,age,seen,date
007,0,11,1,0,61.5,True,2020-01-31
a b,1,,2,1,,False,
"c,d",,12,,,70.25,,2021-02-01
"""


def _frames(path):
    frame = pd.read_csv(path, parse_dates=["date"])
    yield frame
    yield frame.convert_dtypes()
    yield frame.astype("category")
    yield frame.convert_dtypes().astype("category")
    yield frame.astype(object)
    yield frame.astype({"age": "float32", "label": "Float32"})
    yield frame.set_index("slide_id")
    yield frame.set_index("slide_id", drop=False)
    yield frame.set_index("slide_id").rename_axis(None)
    yield frame.set_index(["patient_id", "slide_id"])
    yield frame.set_axis([5, 5, 2])
    yield frame.set_axis(["x", "y", "z"])
    yield frame.assign(slide_id=frame.slide_id.map(str.encode), notes='two\n"lines"\r')
    yield pd.read_csv(path, dtype=str)


def test_every_form_of_a_dataframe_gives_the_rows_of_its_file(tmp_path):
    path = tmp_path / "labels.csv"
    path.write_text(TABLE)
    wanted = read_rows(path, covariates="age,seen,date")
    assert [(row.slide_id, row.label) for row in wanted] == [
        ("007", "0"),
        ("a b", "1"),
        ("c,d", ""),
    ]
    for frame in _frames(path):
        before = frame.copy()
        rows = read_rows(Frame(frame), covariates="age,seen,date")
        assert rows == wanted
        assert [row.line for row in rows] == [2, 3, 4]
        pd.testing.assert_frame_equal(frame, before)


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (pd.DataFrame(), "DataFrame has no slide_id column"),
        (pd.DataFrame({"label": ["a", "b"]}), "DataFrame has no slide_id column"),
        (pd.DataFrame({"slide_id": [], "label": []}), "no rows"),
        (pd.DataFrame({("slide_id", "a"): ["s00"]}), "several rows of column names"),
        (pd.DataFrame([["s00", 1, 2]], columns=["slide_id", "label", "label"]), "could each be"),
        (pd.DataFrame({"slide_id": ["s00"], "label": 1, "split": "x"}), "line 2: the split is 'x'"),
        (pd.DataFrame({"slide_id": ["s00"], "label": "a" * 200_000}), "letters in a cell"),
    ],
)
def test_a_dataframe_that_cannot_be_used_names_its_cause(frame, cause, train, tmp_path):
    with pytest.raises(PgcidlError, match=cause):
        train(tmp_path / "run", labels=frame)


def test_a_run_from_dataframes_is_the_run_from_their_file(train, trained, cohort, tmp_path):
    frame = pd.read_csv(cohort.labels)
    patients = write_table(
        tmp_path / "patients.csv", frame[["slide_id", "patient_id"]].to_dict("records")
    )
    tables = [frame.set_index("slide_id").label, patients, frame[["slide_id", "split"]]]
    out = train(tmp_path / "run", labels=tables, epochs=20).out
    assert probabilities_of(out) == probabilities_of(trained)
    assert json_of(out / "run.json")["digests"] == json_of(trained / "run.json")["digests"]
    recorded = json_of(out / "origins.json")["options"]["labels"]
    assert recorded == ["DataFrame", str(patients), "DataFrame"]
    assert "DataFrame" in TrainSettings.of(inputs="in", labels=frame, out="out").as_flags()
    corrections = SimpleNamespace(folder=trained / "slides/s17", learnt=False)
    again = training_again(out, ViewedRun.open(out), corrections, [])
    assert f"--labels DataFrame --labels {patients}" in again["commands"][0]
    assert again["notes"][0].startswith("Save the labels as CSV")
    assert "moved" not in str(again["notes"])
    before = contents_of(out)
    for labels in (cohort.labels, frame):
        train(out, labels=labels, epochs=20)
    assert contents_of(out) == before
    with pytest.raises(PgcidlError, match="other slides, labels"):
        train(out, labels=frame.assign(label=frame.label.to_numpy()[::-1]), epochs=20)


@pytest.mark.usefixtures("no_comparison_figures")
def test_the_other_commands_take_a_dataframe(trained, cohort, tmp_path):
    frame = pd.read_csv(cohort.labels, index_col="slide_id")
    slides = cohort.test_slides
    assert pgcidl.inspect(slides, frame) == pgcidl.inspect(slides, cohort.labels)
    predicted = pgcidl.predict(trained, slides, tmp_path / "out", labels=frame, maps="none")
    assert predicted.metrics["auc"] == json_of(trained / "metrics.json")["auc"]
    swapped = frame.assign(label=frame.label.to_numpy()[::-1])
    scored = pgcidl.evaluate(predicted.out, swapped, by="patient_id")
    assert scored.metrics["auc"]["value"] == 1 - predicted.metrics["auc"]["value"]
    named = pd.DataFrame({"slide_id": ["first"], "path": [slides[0]]})
    out = pgcidl.extract(slides[0], tmp_path / "features", labels=named, encoder="tiny").out
    assert (out / "first.h5").is_file()
    options = {"models": "mean,max", "encoder": "tiny", "epochs": 1, "workers": 1}
    compared = pgcidl.compare(cohort.slides, frame, tmp_path / "compared", **options)
    assert compared.map("s17", run="max").factors is None
    with pytest.raises(PgcidlError, match="Choose from: max, mean"):
        compared.map("s17")


def test_numbers_find_the_ids_and_classes_that_they_were(tmp_path):
    bags = np.random.default_rng(0).normal(size=(24, 8, 4))
    rows = [{"slide_id": f"{n:03d}", "label": f"{n % 2}.0", "ward": n % 3} for n in range(24)]
    (tmp_path / "bags").mkdir()
    for row, bag in zip(rows, bags, strict=True):
        write_h5(tmp_path / f"bags/{row['slide_id']}.h5", {"features": bag})
    labels = write_table(tmp_path / "labels.csv", rows)
    run = pgcidl.train(tmp_path / "bags", labels, tmp_path / "run", folds=2, maps="none")
    frame = pd.read_csv(labels)
    assert pgcidl.evaluate(run.out, frame).predictions.label.tolist() == ["0.0", "1.0"] * 12
    slides = pd.DataFrame({"slide_id": [7], "patient_id": [3]})
    patients = write_table(tmp_path / "patients.csv", [{"patient_id": "03", "label": "a"}])
    (found,) = pgcidl.inspect(tmp_path / "bags", [slides, patients])["slides"]
    assert (found["slide_id"], found["patient_id"], found["label"]) == ("007", "03", "a")
    shutil.copy(tmp_path / "bags/007.h5", tmp_path / "bags/7.h5")
    with pytest.raises(PgcidlError, match="could mean 007 or 7"):
        pgcidl.inspect(tmp_path / "bags", frame)


def test_a_list_gets_the_answer_of_predict_for_a_patient(cross_validated, cohort, tmp_path):
    slides = cohort.test_slides[:2]
    patient = pd.DataFrame({"slide_id": ["s16", "s17"], "patient_id": "new"})
    options = {"labels": patient, "level": "patient", "include_seen": True}
    result = pgcidl.predict(cross_validated, slides, tmp_path / "out", **options)
    model = pgcidl.load(cross_validated)
    answer = model(pd.Series(slides[::-1]))
    wanted = probabilities_of(result.out)["s16"]
    assert [*answer.probabilities.values()] == pytest.approx(wanted)
    assert repr(answer).startswith("s16 and s17: predicted")
    assert answer._repr_html_().count("<img") == 2
    for name, slide in answer.slides.items():
        np.testing.assert_allclose(slide.map().scores, result.map(name).scores, 1e-5, 1e-5)
        np.testing.assert_array_equal(slide.map().factors, result.map(name).factors)
    parts = [slide.to_anndata() for slide in answer.slides.values()]
    from_arrays = model([p.X for p in parts], coords=[p.obs[["x", "y"]] for p in parts])
    assert [*from_arrays.probabilities.values()] == pytest.approx(wanted)
    assert from_arrays.vector == pytest.approx(answer.vector)
    assert answer.to_anndata().obs.slide_id.tolist() == answer.tiles.slide_id.tolist()
    assert model(parts[0].X.tolist()).tiles.shape[0] == len(parts[0])


def test_a_map_has_each_tile_in_its_cell(train, trained):
    found = train(trained, epochs=20, maps="all").map("s17")
    tiles = pd.read_csv(trained / "slides/s17/tiles.csv")
    record = json_of(trained / "slides/s17/slide.json")
    side = record["tile_size"]
    assert (found.cell_px, found.cell_um, found.origin) == (side, side * record["mpp"], (0, 0))
    cells = tiles.y // side, tiles.x // side
    assert np.take(found.factor_names, found.factors[cells]).tolist() == tiles.factor.tolist()
    assert found.scores[cells] == pytest.approx(tiles.score)
    assert found.contributions["tumour"][cells] == pytest.approx(tiles.contribution_tumour)
    assert np.isfinite(found.scores).sum() == np.count_nonzero(found.factors) == len(tiles)


def test_a_fine_map_is_that_of_the_files(train_fine, fine_run, glands):
    result = train_fine(fine_run)
    name = result.predictions.query("label == 'tumour'").slide_id.iloc[0]
    folder = fine_run / "slides" / name
    record = json_of(folder / "slide.json")
    answer = pgcidl.load(fine_run)(next(glands.slides.glob(f"{name}.*")))
    for found in (result.fine_map(name), answer.fine_map()):
        np.testing.assert_array_equal(found.factors, Image.open(folder / "fine-factors.png"))
        scores = tifffile.imread(folder / "fine-scores.tiff")
        np.testing.assert_allclose(np.nan_to_num(found.scores), scores, 1e-4, 1e-4)
        assert found.cell_um == record["fine_px"] * record["mpp"]
        for output, plane in found.contributions.items():
            logit = plane.sum() + record["bias"][output]
            assert logit == pytest.approx(record["logits"][output], abs=1e-3)


@pytest.mark.parametrize(("step", "shift"), [(96, 0), (96, 37), (48, 5), (200, -20)])
def test_tiles_off_the_grid_keep_their_places_and_their_sum(trained, step, shift):
    coords = np.argwhere(np.ones((4, 3))) * step + shift
    coords[-1] = coords[-2] + 3
    features = np.random.default_rng(0).normal(size=(12, 12))
    answer = pgcidl.load(trained)(features, coords=coords, mpp=0.5)
    found = answer.map()
    tiles = answer.tiles
    centres = tiles[["x", "y"]].to_numpy() + tiles["size"][0] / 2
    columns, rows = ((centres - found.origin) // found.cell_px).astype(int).T
    assert found.scores[rows, columns][:10] == pytest.approx(tiles.score[:10])
    assert found.contributions["tumour"].sum() == pytest.approx(tiles.contribution_tumour.sum())
    assert found.cell_um == found.cell_px / 2


def test_tiles_as_anndata_can_be_stored(train, trained, cohort, tmp_path):
    file = pgcidl.extract(cohort.test_slides[1], tmp_path, encoder="tiny").out / "s17.h5"
    with h5py.File(file) as stored:
        features = stored["features"][()]
        coords = stored["coords"][()]
    columns = [*pd.read_csv(trained / "slides/s17/tiles.csv"), "slide_id"]
    model = pgcidl.load(trained)
    result = train(trained, epochs=20, maps="all")
    for tiles in (model(file).to_anndata(), result.to_anndata("s17"), model(features).to_anndata()):
        tiles.write_h5ad(tmp_path / "tiles.h5ad")
        read = anndata.read_h5ad(tmp_path / "tiles.h5ad")
        np.testing.assert_allclose(read.X, features, atol=1e-6)
        assert list(read.obs) == columns
        if read.obs.x.notna().all():
            centres = coords + read.obs["size"].iloc[0] / 2
            np.testing.assert_array_equal(read.obsm["spatial"], centres)
    assert "spatial" not in read.obsm


def test_what_is_missing_is_named(tmp_path, monkeypatch):
    bags = np.random.default_rng(0).normal(size=(12, 9, 4))
    rows = [{"label": ("normal", "tumour")[n % 2]} for n in range(12)]
    result = train_on_bags(tmp_path, rows, bags, folds=2, model="abmil", epochs=1, maps="all")
    answer = pgcidl.load(result.out)(bags[0])
    answer.to_anndata().write_h5ad(tmp_path / "tiles.h5ad")
    file = write_h5(tmp_path / "new.h5", {"features": bags[0]})
    unplaced = pgcidl.predict(result.out, file, tmp_path / "out")
    np.testing.assert_allclose(unplaced.to_anndata("new").obs.score, answer.tiles.score, 1e-5)
    (tmp_path / "bags/s001.h5").unlink()
    monkeypatch.setitem(sys.modules, "anndata", None)
    for call, cause in [
        (answer.map, "no positions"),
        (lambda: unplaced.map("new"), "no positions"),
        (lambda: pgcidl.evaluate(result.out, []), "--labels is empty"),
        (lambda: pgcidl.inspect([]), "list of inputs is empty"),
        (answer.to_anndata, r"pip install 'pgcidl\[anndata\]'"),
        (lambda: result.fine_map("s000"), "fine=True"),
        (lambda: result.map("s0001"), "Did you mean s001"),
        (lambda: result.to_anndata("s001"), "no longer in"),
    ]:
        with pytest.raises(PgcidlError, match=cause):
            call()
