import json
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import f1_score
from support import contents_of, json_of, rows_of, write_table

import pgcidl
from pgcidl import PgcidlError


def test_predictions_scored_later_get_the_metrics_that_training_gave(trained, cohort, tmp_path):
    unscored = pgcidl.predict(trained, cohort.test_slides, tmp_path, maps="none", device="cpu")
    assert unscored.metrics["n"] == 0
    assert "ROC curves" not in unscored.report.read_text()
    result = pgcidl.evaluate(tmp_path, cohort.labels)
    assert result.metrics | {"flow": None} == json_of(trained / "metrics.json") | {"flow": None}
    assert (result.metrics["flow"]["given"], result.metrics["flow"]["scored"]) == (4, 4)
    assert "ROC curves" in result.report.read_text()


def test_other_labels_change_only_the_metrics_the_titles_and_the_report(trained, cohort, tmp_path):
    out = shutil.copytree(trained, tmp_path / "run")
    swapped = [r | {"label": "Normal" if r["label"] == "tumour" else "tumour"} for r in cohort.rows]
    result = pgcidl.evaluate(out, write_table(tmp_path / "swapped.csv", swapped))
    assert result.metrics["auc"]["value"] == 0
    changed = dict(contents_of(out).items() - contents_of(trained).items())
    pictures = {f"slides/s{number}/overview.png" for number in range(16, 20)}
    assert set(changed) == {"evaluated.json", "metrics.json", "report.html", *pictures}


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
    assert "left out of the map scores (1): s19" in metrics["warnings"][0]
    with pytest.raises(PgcidlError, match="s17 lies mostly outside"):
        pgcidl.evaluate(out, cohort.labels, annotations=outline(folder, "s17", left=5000))


def test_a_run_without_maps_cannot_be_scored_against_outlines(cross_validated, cohort, tmp_path):
    with pytest.raises(PgcidlError, match="--maps all"):
        pgcidl.evaluate(cross_validated, cohort.labels, annotations=outline(tmp_path, "s17"))
