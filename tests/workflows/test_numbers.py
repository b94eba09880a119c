import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import LESION, STROMA, json_of, rows_of, scene, write_slide, write_table

import pgcidl
from pgcidl import PgcidlError
from pgcidl.workflows.qupath import qupath

SURVIVAL = {"time_column": "months", "event_column": "died"}
SIZE = {"label_column": "size", "regression": True}


def assert_maps_are_exact(out, column):
    for row in rows_of(out / "predictions.csv"):
        folder = out / "slides" / row["slide_id"]
        slide, tiles = json_of(folder / "slide.json"), pd.read_csv(folder / "tiles.csv")
        total = slide["bias"]["value"] + tiles.contribution_value.sum()
        assert total == pytest.approx(slide["logits"]["value"], abs=1e-3)
        assert total == pytest.approx(float(row[column]), abs=1e-3)
        assert (tiles.contribution_value[tiles.factor == "raises"] > 0).all()
        assert (tiles.contribution_value[tiles.factor == "lowers"] < 0).all()


def test_survival_is_scored_by_patient_and_mapped_exactly(survival_run, outcomes):
    metrics, patients = (
        json_of(survival_run / "metrics.json"),
        pd.read_csv(survival_run / "patients.csv"),
    )
    assert (metrics["level"], metrics["n"]) == ("patient", 60)
    assert metrics["c_index"]["ci"][0] > 0.65 and metrics["hazard_ratio"]["ci"][0] > 1.5
    groups = [
        stats.CensoredData.right_censored(own.time, own.event == 0)
        for _, own in patients.groupby("risk_group")
    ]
    assert metrics["log_rank"]["statistic"] == pytest.approx(
        stats.logrank(*groups).statistic ** 2 / 2
    )
    assert metrics["log_rank"]["p"] < 0.01
    assert patients.groupby("fold").risk.std().between(0.6, 1.5).all()
    for group in metrics["calibration"]:
        assert group["observed"]["value"] == pytest.approx(group["predicted"], abs=0.2)
    assert_maps_are_exact(survival_run, "risk")
    tiles = pd.concat(
        pd.read_csv(survival_run / f"slides/{name}/tiles.csv").assign(marked=marked)
        for name, marked in outcomes.marked.items()
    )
    marked = tiles.groupby("factor").marked.mean()
    assert marked["raises"] > 0.9 > marked["neutral"] > 0.1 > marked["lowers"]
    report = (survival_run / "report.html").read_text()
    assert "Raises the risk" in report and "Lowers the risk" in report and "Tumour" not in report


def test_the_slides_add_to_a_weak_covariate_and_not_to_the_cause(
    survival_run, fit, outcomes, tmp_path
):
    found = json_of(survival_run / "metrics.json")["covariates"]
    assert found["added"]["ci"][0] > 0
    gap = found["together"]["value"] - found["covariates_alone"]["value"]
    assert found["added"]["value"] == pytest.approx(gap)
    found = fit(tmp_path / "run", label_column="BRAF", covariates="size").metrics["covariates"]
    assert found["covariates_alone"]["value"] > 0.95 and found["added"]["ci"][0] <= 0


@pytest.mark.parametrize("target", [SURVIVAL, SIZE])
def test_a_folds_test_patients_change_none_of_its_files(fit, outcomes, tmp_path, target):
    changed = {"months": 1, "died": 1, "size": 1234, "age": 5, "stage": "IV"}
    rows = [row | changed if row["fold"] == 0 else row for row in outcomes.rows]
    first, second = (
        fit(tmp_path / name, own, **target, covariates="age,stage").out
        for name, own in (("a", outcomes.rows), ("b", rows))
    )
    for name, is_same in {
        "head-0.safetensors": 1,
        "covariates-0.json": 1,
        "head-1.safetensors": 0,
    }.items():
        assert (
            (first / "model" / name).read_bytes() == (second / "model" / name).read_bytes()
        ) == is_same
    before, after = (
        pd.read_csv(out / "predictions.csv").query("fold == 0") for out in (first, second)
    )
    columns = ["risk", "risk_group"] if target is SURVIVAL else ["prediction", "low", "high"]
    assert before[columns].equals(after[columns])


def test_predict_and_evaluate_find_the_columns_again(survival_run, outcomes, tmp_path):
    slides = sorted(outcomes.bags.iterdir())[:14]
    new = pgcidl.predict(
        survival_run, slides, tmp_path / "a", labels=outcomes.labels, include_seen=True
    )
    assert new.metrics["c_index"]["value"] > 0.6 and new.metrics["covariates"]["columns"] == [
        "age",
        "stage",
    ]
    assert_maps_are_exact(new.out, "risk")
    rows = [row | {"months": 200 - row["months"], "died": 1} for row in outcomes.rows]
    assert (
        pgcidl.evaluate(new.out, write_table(tmp_path / "t.csv", rows)).metrics["c_index"]["value"]
        < 0.4
    )
    ids = write_table(tmp_path / "ids.csv", [{"slide_id": "s01a", "label": "7", "site": "a"}])
    assert (
        pgcidl.predict(survival_run, slides[2], tmp_path / "b", labels=ids, maps="none").metrics[
            "n"
        ]
        == 0
    )
    with pytest.raises(PgcidlError, match="model for survival"):
        pgcidl.evaluate(new.out, outcomes.labels, label_column="BRAF")


def test_a_number_comes_in_its_own_unit_with_intervals(fit, tmp_path):
    run = fit(tmp_path / "run", **SIZE, maps="all", error_rate=0.2)
    table = pd.read_csv(run.out / "predictions.csv")
    assert run.metrics["pearson_r"]["value"] == pytest.approx(table.label.corr(table.prediction))
    assert run.metrics["mean_absolute_error"]["value"] < 6  # always answering the mean gives 23
    covered = table.label.between(table.low, table.high).mean()
    assert run.metrics["conformal"]["coverage"]["value"] == pytest.approx(covered)
    assert 0.7 < covered < 1
    assert_maps_are_exact(run.out, "prediction")


def test_compare_takes_survival_and_leaves_out_models_that_cannot(outcomes, tmp_path):
    options = {**SURVIVAL, "epochs": 3, "maps": "none", "workers": 1}
    result = pgcidl.compare(
        outcomes.bags, outcomes.labels, tmp_path / "c", models="pgcidl,ablation-steps", **options
    )
    first, second = rows_of(result.out / "comparison.csv")
    assert (first["model"], second["model"], first["level"]) == ("pgcidl", "mean", "patient")
    gap = float(second["c_index"]) - float(first["c_index"])
    assert float(second["c_index_difference"]) == pytest.approx(gap)
    with pytest.raises(PgcidlError, match="dsmil learns only classes"):
        pgcidl.compare(outcomes.bags, outcomes.labels, tmp_path / "d", models="dsmil", **options)


@pytest.mark.parametrize("target", [SURVIVAL, SIZE])
def test_end_to_end_and_the_export_for_qupath(train, tmp_path, target):
    rows = []
    for index, share in enumerate(np.random.default_rng(0).permutation(np.linspace(0, 1, 20))):
        colour = tuple(share * np.array(LESION) + (1 - share) * np.array(STROMA))
        write_slide(tmp_path / "slides" / f"s{index}.tiff", scene(index, colour))
        rows.append({"slide_id": f"s{index}", "size": share, "months": 2 - share, "died": 1})
    table = write_table(tmp_path / "labels.csv", rows)
    run = train(tmp_path / "run", tmp_path / "slides", table, **target, end_to_end=True, maps="all")
    assert run.metrics["c_index" if target is SURVIVAL else "pearson_r"]["value"] > 0.8
    assert [e["end_to_end"] for e in json_of(run.out / "run.json")["history"]["0"]] == [0, 1]
    assert_maps_are_exact(run.out, "risk" if target is SURVIVAL else "prediction")
    exported = qupath(folder=run.out, out=tmp_path / "qupath").out / "regions"
    regions = [region for path in exported.iterdir() for region in json_of(path)["features"]]
    name = "risk" if target is SURVIVAL else "value"
    assert f"pgcidl: Raises the {name}" in {region["properties"]["name"] for region in regions}


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (
            lambda r: {"months": 7} if r["slide_id"] == "s00b" else {},
            {},
            r"p00 .* on lines [23] and [23]",
        ),
        (lambda r: {"died": 0} if r["fold"] == 1 else {}, {}, "Fold 1 has no event to test"),
        (lambda r: {"died": 0}, {}, "No training patient has an event"),
        (
            lambda r: {"age": ">89"} if r["slide_id"] == "s01a" else {},
            {"covariates": "age"},
            "line 4: in age",
        ),
        (lambda r: {}, {"covariates": "months"}, "named twice"),
        (lambda r: {}, {"covariates": "sex"}, "no sex column"),
        (lambda r: {}, {"horizon": 9000}, "after the last time"),
        (lambda r: {}, {"class_weighting": True}, "is for classes"),
        (lambda r: {}, {"maps": "errors"}, "never simply wrong"),
    ],
)
def test_bad_outcomes_are_refused_before_anything_is_written(
    fit, outcomes, tmp_path, change, options, message
):
    with pytest.raises(PgcidlError, match=message):
        fit(tmp_path / "run", [row | change(row) for row in outcomes.rows], **SURVIVAL, **options)
    assert not (tmp_path / "run").exists()


def test_a_patient_can_have_the_grade_of_the_worst_slide(fit, outcomes, tmp_path):
    grades = {"ordinal": True, "classes": "none,mild,bad", "model": "mean"}
    rows = [
        row | {"label": "bad" if row["slide_id"][-1] == "b" else ("none", "mild")[row["BRAF"]]}
        for row in outcomes.rows
    ]
    for name, options in {"bag": {"level": "patient"}, "slides": {"worst_slide": True}}.items():
        out = fit(tmp_path / name, rows, **grades, **options).out
        patients = pd.read_csv(out / "patients.csv", index_col="patient_id")
        assert list(patients.index[patients.label == "bad"]) == [f"p{n}0" for n in range(6)]
    slides = pd.read_csv(out / "predictions.csv")
    worst = slides.prediction.map(["none", "mild", "bad"].index).groupby(slides.patient_id).max()
    assert worst.equals(patients.prediction.map(["none", "mild", "bad"].index))
