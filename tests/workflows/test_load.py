import re
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from other_tools import write_h5
from support import contents_of, json_of, probabilities_of, rows_of, train_on_bags, write_table

import pgcidl
from pgcidl import PgcidlError


def test_a_slide_a_feature_file_and_an_array_get_the_answer_of_predict(
    cross_validated, trained, cohort, tmp_path, monkeypatch
):
    slide = cohort.test_slides[1]
    out = pgcidl.predict(cross_validated, slide, tmp_path / "out").out
    file = pgcidl.extract(slide, tmp_path / "features", encoder="tiny").out / "s17.h5"
    with h5py.File(file) as stored:
        features, coords = stored["features"][()], stored["coords"][()]
    monkeypatch.setenv("PGCIDL_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    before, model = contents_of(tmp_path), pgcidl.load(cross_validated / "model")
    wanted = pd.read_csv(out / "slides/s17/tiles.csv")
    for answer in (model(slide), model(str(file)), model(torch.tensor(features), coords=coords)):
        assert [*answer.probabilities.values()] == pytest.approx(probabilities_of(out)["s17"])
        pd.testing.assert_frame_equal(answer.tiles, wanted, check_dtype=False, atol=1e-5)
        assert isinstance(answer.plot(), Figure) and "<img" in answer._repr_html_()
    assert contents_of(tmp_path) == before and not (tmp_path / "cache").exists()
    assert answer.vector.shape == pgcidl.load(trained)(slide).vector.shape
    assert model.vectors(cohort.test_slides).loc["s17"].to_numpy() == pytest.approx(answer.vector)


def test_a_risk_is_that_of_predict(survival_run, outcomes, tmp_path):
    file = min(outcomes.bags.iterdir())
    (row,) = pgcidl.predict(survival_run, file, tmp_path / "out").predictions.itertuples()
    answer = pgcidl.load(survival_run)(file)
    assert (answer.value, answer.probabilities) == (pytest.approx(row.risk), None)


def test_an_end_to_end_model_takes_slides_alone(train, cohort, tmp_path):
    run = train(tmp_path / "run", end_to_end=True, epochs=1, model="mean").out
    model = pgcidl.load(run)
    found = model(cohort.test_slides[0]).probabilities
    assert [*found.values()] == pytest.approx(probabilities_of(run)["s16"], abs=1e-5)
    with pytest.raises(PgcidlError, match="needs pixels"):
        model(np.ones((4, 12)))


@pytest.mark.parametrize(
    ("given", "options", "cause"),
    [
        (np.ones((4, 5)), {}, "5 values a tile"),
        (np.full((4, 12), np.nan), {}, "not finite"),
        (np.ones((4, 12)), {"coords": np.ones((3, 2))}, "coords of shape"),
        (np.ones((4, 12)), {"mpp": 250}, "mpp cannot be 250"),
        ("absent.svs", {"mpp": "0.5"}, "mpp cannot be '0.5'"),
        ("absent.svs", {}, "does not exist"),
    ],
)
def test_bad_input_names_its_cause(trained, given, options, cause):
    with pytest.raises(PgcidlError, match=cause):
        pgcidl.load(trained)(given, **options)


def test_results_hold_tables_and_draw_themselves(train, trained, fit, tmp_path):
    result = train(trained, epochs=20, maps="all")
    table = result.predictions
    assert [*table] == [*rows_of(trained / "predictions.csv")[0]]
    assert table.prob_tumour.tolist() == [own[1] for own in probabilities_of(trained).values()]
    assert (result.measurements.tumour_mm2 > 0).tolist() == (table.label == "tumour").tolist()
    assert (
        "right on 2 of 2 slides labelled normal and 2 of 2 labelled tumour" in result._repr_html_()
    )
    assert result.plot()._repr_png_().startswith(b"\x89PNG")
    ages = fit(tmp_path / "run", label_column="age", regression=True)
    assert ages.predictions.label.dtype.kind in "if"
    assert ages.plot().axes[0].get_xlabel() == "True age"


def test_the_models_folder_has_a_card_and_names_no_one(train, cohort, tmp_path):
    rows = [
        row
        | {
            "path": f"{row['slide_id']}.tiff",
            "slide_id": f"secret-{n}",
            "patient_id": f"secret-p{n}",
        }
        for n, row in enumerate(cohort.rows)
    ]
    result = train(tmp_path / "secret", labels=write_table(tmp_path / "secret.csv", rows))
    model = shutil.copytree(result.out / "model", tmp_path / "given")
    assert not any(re.search(rb"secret|\.tiff", own) for own in contents_of(model).values())
    card = (model / "README.md").read_text()
    assert f"| AUC | {result.metrics['auc']['value']:.3f} |" in card and "16 slides" in card
    predicted = pgcidl.predict(model, cohort.test_slides[0], tmp_path / "out")
    assert "When it was tested, the model had AUC" in predicted.report.read_text()


def test_corrected_labels_give_one_story(trained, cohort, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    (tmp_path / "s17.geojson").write_text((run / "slides/s17/factors.geojson").read_text())
    dice = pgcidl.evaluate(run, cohort.labels, annotations=tmp_path).metrics["dice"]
    before = (run / "slides/s16/overview.png").read_bytes()
    rows = [row | {"label": "other"} if row["slide_id"] == "s16" else row for row in cohort.rows]
    result = pgcidl.evaluate(run, write_table(tmp_path / "new.csv", rows))
    assert result.metrics["dice"] == dice == json_of(run / "metrics.json")["dice"]
    assert (run / "slides/s16/overview.png").read_bytes() != before
    assert "misclassified" not in result.report.read_text()


def test_an_array_without_positions_gets_the_answer_and_the_notices_of_predict(tmp_path):
    bags = np.random.default_rng(0).normal(size=(41, 64, 4))
    bags[1::2, :16, 0] += 2  # faint and in one piece, so that neighbours help
    rows = [{"label": ("normal", "tumour")[n % 2]} for n in range(40)]
    run = train_on_bags(tmp_path, rows, bags[:40], folds=2).out
    file = write_h5(tmp_path / "new.h5", {"features": bags[40]})
    out = pgcidl.predict(run, file, tmp_path / "out", maps="none").out
    answer = pgcidl.load(run)(bags[40])
    assert [*answer.probabilities.values()] == pytest.approx(probabilities_of(out)["new"])
    assert "these have no positions" in answer.warnings[0]
    warned = [text.replace(" (1): new", "") for text in json_of(out / "run.json")["warnings"]]
    assert set(answer.warnings) <= set(warned)
    assert not pgcidl.load(run)(tmp_path / "bags/s000.h5").warnings
