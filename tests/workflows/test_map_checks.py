"""What a run says of its own maps: their names, how often they are red, and when they fail."""

import dataclasses

import pytest
from pgcidl.runs.map_checks import check_maps
from support import json_of, rows_of, write_table

import pgcidl
from pgcidl.runs.run import Run
from pgcidl.viewer.catalogue import open_runs
from pgcidl.viewer.routes import overview
from pgcidl.workflows.qupath import qupath


@pytest.fixture(scope="module")
def run(train, cohort, tmp_path_factory):
    out = tmp_path_factory.mktemp("alarms")
    options = {"false_alarms": 0.04}
    return train(out, labels=cohort.unsplit, folds=2, maps="all", model_options=options).out


def test_the_report_counts_the_slides_that_have_tumour_tiles(run, cohort):
    red = [
        any(
            t["factor"] == "tumour" for t in rows_of(run / "slides" / row["slide_id"] / "tiles.csv")
        )
        for row in cohort.rows
    ]
    metrics, page = json_of(run / "metrics.json"), (run / "report.html").read_text()
    alarms = sum(red[::2])
    assert all(red[1::2]) and alarms <= 2  # each fold's threshold comes from five normal slides
    assert metrics["slides_with_tumour"] == {
        "normal": {"n": 10, "count": alarms, "value": alarms / 10},
        "lesion": {"n": 10, "count": 10, "value": 1},
    }
    assert f"{alarms} of 10" in page and "about 4% of normal slides" in page
    methods = (run / "methods.txt").read_text()
    assert "about 4% of normal slides" in methods and "hospitals" not in methods
    assert not [warning for warning in metrics["warnings"] if "map" in warning]


def test_red_normal_slides_and_missed_lesions_are_warned_of(run, cohort, tmp_path):
    other = {"normal": "tumour", "tumour": "normal"}
    rows = [{"slide_id": row["slide_id"], "label": other[row["label"]]} for row in cohort.rows]
    out = pgcidl.predict(run, cohort.slides, tmp_path / "out", maps="none", workers=1).out
    metrics = pgcidl.evaluate(out, write_table(tmp_path / "a.csv", rows), include_seen=True).metrics
    said = " ".join(metrics["warnings"])
    assert "10 of 10 normal slides show tumour" in said and "Only 0 of 10 slides" in said


@pytest.mark.parametrize(("agreement", "is_doubted"), [(0.5, True), (0.9, False)])
def test_folds_that_disagree_are_warned_of(run, agreement, is_doubted):
    record = Run.read_finished(run)
    tumour = record.slide("s01").factors["tumour"]
    assert tumour.agreement == 1
    _, doubts = check_maps([("tumour", dataclasses.replace(tumour, agreement=agreement))], record)
    assert ("together disagree" in " ".join(doubts)) == is_doubted


def test_without_a_normal_class_nothing_is_called_tumour_but_the_stored_factor(
    train, cohort, tmp_path, caplog
):
    rows = [
        row | {"label": "ab"[n % 2], "site": f"site {n % 3}"} for n, row in enumerate(cohort.rows)
    ]
    labels = write_table(tmp_path / "labels.csv", rows)
    with caplog.at_level("INFO"):
        out = train(tmp_path / "run", labels=labels, epochs=20, maps="all").out
    assert "features that differ between the 3 hospitals" in caplog.text
    assert "between the training hospitals" in (out / "methods.txt").read_text()
    qupath(folder=out, out=tmp_path / "export", tiles=True)
    for path in (out / "slides/s17/factors.geojson", tmp_path / "export/tiles/s17.geojson"):
        assert "Class marker" in path.read_text() and "Tumo" not in path.read_text()
    page = (out / "report.html").read_text()
    assert "Class marker" in page and "Tumour" not in page and "“tumour”" not in page
    assert overview(out, open_runs(out), [])["factors"][0]["name"] == "Class marker"
    assert "tumour" in {tile["factor"] for tile in rows_of(out / "slides/s17/tiles.csv")}
    assert json_of(out / "metrics.json")["slides_with_tumour"] is None
