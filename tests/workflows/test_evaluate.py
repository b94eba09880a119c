import json
import shutil

import numpy as np
import pytest
from agreement import console_of, lead_of, text_of
from PIL import Image
from sklearn.metrics import f1_score
from support import contents_of, json_of, rows_of, train_on_bags, write_table

import pgcidl
from pgcidl import PgcidlError


def test_predictions_scored_later_get_the_metrics_that_training_gave(trained, cohort, tmp_path):
    unscored = pgcidl.predict(trained, cohort.test_slides, tmp_path, maps="none", device="cpu")
    assert unscored.metrics["n"] == 0
    assert "ROC curves" not in unscored.report.read_text()
    result = pgcidl.evaluate(tmp_path, cohort.labels)
    wanted = json_of(trained / "metrics.json") | {"table": "labels.csv", "flow": None}
    wanted["mean_features"] = None  # only training fits that model
    wanted["tissue_types"] = None  # they need maps
    assert result.metrics | {"flow": None} == wanted
    assert (result.metrics["flow"]["given"], result.metrics["flow"]["scored"]) == (4, 4)
    assert "ROC curves" in result.report.read_text()


def test_other_labels_change_all_that_has_a_label_or_a_score(trained, cohort, tmp_path):
    out = shutil.copytree(trained, tmp_path / "run")
    swapped = [r | {"label": "Normal" if r["label"] == "tumour" else "tumour"} for r in cohort.rows]
    result = pgcidl.evaluate(out, write_table(tmp_path / "swapped.csv", swapped))
    assert result.metrics["auc"]["value"] == 0
    changed = dict(contents_of(out).items() - contents_of(trained).items())
    pictures = {f"slides/s{number}/overview.png" for number in range(16, 20)}
    tables = {"predictions.csv", "predictions_before_evaluate.csv", "warnings.csv"}
    pages = {"metrics.json", "report.html", "methods.txt", "model/README.md", "model/tested.json"}
    names = "roc", "calibration", "thresholds", "decision-curve"
    figures = {f"figures/{name}.{kind}" for name in names for kind in ("svg", "csv")}
    tables |= {"operating_points.csv", "checklist.md"}
    assert set(changed) == tables | pages | pictures | figures


def test_a_table_for_other_slides_loses_nothing(trained, cohort, tmp_path):
    out = shutil.copytree(trained, tmp_path / "run")
    with pytest.raises(PgcidlError, match="The predicted slides are: s16"):
        pgcidl.evaluate(out, write_table(tmp_path / "other.csv", cohort.rows[:4]))
    assert contents_of(out) == contents_of(trained)


def outline(folder, slide_id, left=64, name="Tumor"):
    """The drawn lesion, when `left` is 64."""
    ring = [[left, 64], [left + 128, 64], [left + 128, 160], [left, 160]]
    geometry = {"type": "Polygon", "coordinates": [ring]}
    feature = {"type": "Feature", "geometry": geometry, "properties": {"classification": name}}
    folder.mkdir(exist_ok=True)
    (folder / f"{slide_id}.geojson").write_text(json.dumps(feature))
    return folder


def dice_of_tiles(run, slide_id, left):
    tiles = rows_of(run / "slides" / slide_id / "tiles.csv")
    inside = [0 <= float(t["x"]) - left < 128 and 64 <= float(t["y"]) < 160 for t in tiles]
    return f1_score(inside, [tile["factor"] == "tumour" for tile in tiles])


def test_maps_are_scored_against_outlines_which_are_then_drawn(trained, cohort, tmp_path):
    out = shutil.copytree(trained, tmp_path / "run")
    outline(tmp_path / "outlines", "s17", name="DCIS")
    folder = outline(tmp_path / "outlines", "s19", left=128, name="DCIS")
    with pytest.raises(PgcidlError, match="Which classes mean tumour"):
        pgcidl.evaluate(out, cohort.labels, annotations=folder)
    assert contents_of(out) == contents_of(trained)

    result = pgcidl.evaluate(out, cohort.labels, annotations=folder, tumour_classes="dcis")
    dices = dice_of_tiles(out, "s17", left=64), dice_of_tiles(out, "s19", left=128)
    assert dices[0] > 0.9 and result.metrics["dice"]["value"] == pytest.approx(np.mean(dices))
    assert result.metrics["dice_all_tissue"]["value"] == pytest.approx(2 * 12 / (48 + 12))
    assert result.metrics["n_without_lesion"] == 2
    assert result.metrics["tumour_on_normal"]["value"] == 0
    assert "Maps against outlines" in result.report.read_text()
    assert "<b>0.000</b></td><td><small>too few" in result.report.read_text()
    for run, drawn in ((trained, False), (out, True)):
        with Image.open(run / "slides" / "s17" / "overview.png") as picture:
            assert (np.asarray(picture)[..., :3] == (255, 230, 0)).all(2).any() == drawn


def test_an_outline_that_is_no_longer_scored_leaves_the_picture(trained, cohort, tmp_path):
    out = shutil.copytree(trained, tmp_path / "run")
    folder = outline(tmp_path / "outlines", "s17")
    pgcidl.evaluate(out, cohort.labels, annotations=outline(folder, "s19"))
    pgcidl.evaluate(out, cohort.labels, annotations=outline(folder, "s17", name="Stroma"))
    assert json_of(out / "slides/s17/outline.json")["rings"] == []
    with Image.open(out / "slides/s17/overview.png") as picture:
        assert not (np.asarray(picture) == (255, 230, 0)).all(2).any()


def test_a_missing_outline_is_not_taken_for_no_lesion(trained, cohort, tmp_path):
    out, folder = shutil.copytree(trained, tmp_path / "run"), outline(tmp_path / "outlines", "s17")
    metrics = pgcidl.evaluate(out, cohort.labels, annotations=folder).metrics
    assert (metrics["n_with_lesion"], metrics["n_without_lesion"]) == (1, 2)
    assert any("left out of the map scores (1): s19" in text for text in metrics["warnings"])
    with pytest.raises(PgcidlError, match="s17 lies mostly outside"):
        pgcidl.evaluate(out, cohort.labels, annotations=outline(folder, "s17", left=5000))


def test_a_run_without_maps_cannot_be_scored_against_outlines(cross_validated, cohort, tmp_path):
    with pytest.raises(PgcidlError, match="--maps all"):
        pgcidl.evaluate(cross_validated, cohort.labels, annotations=outline(tmp_path, "s17"))


def corrected(rows):
    return [rows[0] | {"label": "tumour"}, *rows[1:]]


@pytest.mark.parametrize(
    ("change", "scored"),
    [(corrected, 20), (lambda rows: rows[:8], 8), (lambda rows: rows[::2], 10)],
    ids=["a corrected label", "a subgroup", "one class"],
)
def test_another_table_is_named_and_the_runs_own_restores_everything(
    train, cross_validated, cohort, tmp_path, change, scored
):
    out = shutil.copytree(cross_validated, tmp_path / cross_validated.name)
    rows = change(rows_of(cohort.unsplit))
    result = pgcidl.evaluate(out, write_table(tmp_path / "later.csv", rows))
    assert (result.metrics["n"], result.metrics["flow"]["excluded"]) == (scored, {})
    labelled = [row for row in rows_of(out / "predictions.csv") if row["label"]]
    assert [row["label"] for row in labelled] == [row["label"] for row in rows]
    kept = out / "predictions_before_evaluate.csv"
    assert kept.read_bytes() == (cross_validated / "predictions.csv").read_bytes()

    train(out, labels=cohort.unsplit, folds=3)
    assert "The labels are from later.csv" in console_of(out)
    assert "a later table" in (out / "model/README.md").read_text()

    pgcidl.evaluate(out, cohort.unsplit)
    found = contents_of(out)
    wanted = contents_of(cross_validated)
    assert text_of(found.pop("report.html").decode()) == text_of(wanted.pop("report.html").decode())
    for name in wanted:
        assert found[name] == wanted[name] or name.endswith(".svg")  # these tests draw none
    assert found.keys() == wanted.keys()


def test_patients_that_a_mended_table_divides_are_named(tmp_path):
    rows = [{"label": "ab"[n % 2], "patient_id": f"P{n}"} for n in range(24)]
    bags = np.random.default_rng(0).normal(size=(24, 8, 4))
    bags[1::2] += 3
    out = train_on_bags(tmp_path, rows, bags, folds=2).out
    assert not lead_of(out).startswith("Do not rely")
    mended = [
        row | {"patient_id": f"P{n % 12}"} for n, row in enumerate(rows_of(tmp_path / "labels.csv"))
    ]
    pgcidl.evaluate(out, write_table(tmp_path / "mended.csv", mended))

    folds = [row["fold"] for row in rows_of(out / "predictions.csv")]
    divided = {f"P{n}" for n in range(12) if folds[n] != folds[n + 12]}
    assert divided
    assert {row["name"] for row in rows_of(out / "warnings.csv")} == divided
    assert lead_of(out).startswith("Do not rely on it. The splits divide some patients")
    assert "divide some patients" in repr(pgcidl.load(out))


def test_an_empty_cell_of_another_site_column_stays_empty(tmp_path):
    rows = [
        {"label": "ab"[n % 2], "site": f"H{n % 3}", "agegroup": ("young", "old", "")[n // 6]}
        for n in range(18)
    ]
    bags = np.random.default_rng(0).normal(size=(18, 8, 4))
    out = train_on_bags(tmp_path, rows, bags, folds=2).out
    metrics = pgcidl.evaluate(out, tmp_path / "labels.csv", site_column="agegroup").metrics
    assert list(metrics["sites"]) == ["old", "young"]
    assert [row["site"] for row in rows_of(out / "predictions.csv")] == [
        row["agegroup"] for row in rows
    ]
