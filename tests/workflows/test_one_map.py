"""The map says what the answer says, and every output gives it the same numbers."""

import io
import re

import numpy as np
import pandas as pd
import pytest
import shapely
from browsing import ask, request, slide_path, viewing
from glands import HEIGHT, VALUES, WIDTH, picture_of
from other_tools import SIDE_PX, write_h5
from PIL import Image
from support import GLASS, LESION, json_of, rows_of, write_slide, write_table

import pgcidl
from pgcidl.reporting.overview import heatmap_scale
from pgcidl.reporting.panel_row import PanelRow
from pgcidl.runs.run import FinishedRun
from pgcidl.runs.slides import SlideRecords
from pgcidl.workflows.qupath import qupath

POINTS = {
    "likeliest": {},
    "few alarms": {"model_options": {"false_alarms": 0.06}},
    "sensitive": {"sensitivity": 0.95},
}


@pytest.fixture(scope="module")
def faint(tmp_path_factory):
    """Feature files whose lesions range from plain to invisible, so that thresholds matter."""
    folder = tmp_path_factory.mktemp("faint")
    rng = np.random.default_rng(0)
    corners = np.stack(np.divmod(np.arange(24), 4), 1) * SIDE_PX
    tiling = {"coords": {"patch_size": SIDE_PX, "patch_level": 0}}
    rows = []
    for number in range(100):
        features = rng.normal(size=(24, 6)).astype(np.float32)
        features[:6, 0] += number % 2 * rng.uniform(0, 4)
        write_h5(folder / f"bags/s{number}.h5", {"features": features, "coords": corners}, tiling)
        rows.append(
            {
                "slide_id": f"s{number}",
                "label": "tumour" if number % 2 else "normal",
                "patient_id": f"p{number // 4}-{number % 2}",
                "split": "test" if number >= 80 else "train",
            }
        )
    write_table(folder / "labels.csv", rows)
    return folder


@pytest.fixture(scope="module")
def faint_runs(faint):
    def run(name):
        inputs = faint / "bags", faint / "labels.csv", faint / name
        return pgcidl.train(*inputs, workers=1, **POINTS[name]).out

    return {name: run(name) for name in POINTS}


@pytest.fixture
def legends(monkeypatch):
    """The texts of each legend that is drawn, by its panel."""
    drawn = {}
    draw = PanelRow.draw_legend

    def recording(self, column, colours, first_line=0):
        drawn[column] = list(colours)
        draw(self, column, colours, first_line)

    monkeypatch.setattr(PanelRow, "draw_legend", recording)
    return drawn


def slides_of(out):
    records = SlideRecords(FinishedRun.open(out))
    rows = rows_of(out / "predictions.csv")
    return [records.with_map(row["slide_id"]) for row in rows if row["status"] == "ok"]


def called_lesions(out):
    rows = rows_of(out / "predictions.csv")
    return {row["slide_id"] for row in rows if row["prediction"] not in ("normal", "")}


def regions_of(path):
    features = json_of(path)["features"]
    return {feature["properties"]["classification"]["name"]: feature for feature in features}


def showing_tumour(out):
    """The slides that show tumour. All of a slide's files must agree on that."""
    measured = {row["slide_id"]: row for row in rows_of(out / "measurements.csv")}
    found = set()
    for slide in slides_of(out):
        tumour = slide.factors["tumour"]
        signs = {
            tumour.tiles > 0,
            tumour.weight > 0,
            (slide.table["factor"] == "tumour").any(),
            float(measured[slide.slide_id]["tumour_share"]) > 0,
            "Tumor" in regions_of(out / "slides" / slide.slide_id / "factors.geojson"),
        }
        if slide.fine:
            signs.add((slide.fine.factors == 1).any())
        assert len(signs) == 1, slide.slide_id
        if signs.pop():
            found.add(slide.slide_id)
    return found


@pytest.mark.parametrize("point", POINTS)
def test_tumour_is_shown_exactly_where_the_answer_is_a_lesion(faint, faint_runs, point, tmp_path):
    run = faint_runs[point]
    lesions = called_lesions(run)
    assert showing_tumour(run) == lesions

    bags = [faint / f"bags/s{number}.h5" for number in range(80, 88)]
    predicted = pgcidl.predict(run, bags, tmp_path / "out", workers=1).out
    assert showing_tumour(predicted) == called_lesions(predicted)
    assert called_lesions(predicted) == lesions & {bag.stem for bag in bags}

    model = pgcidl.load(run)
    for bag in bags:
        answer = model(bag)
        assert (answer.prediction == "tumour") == (bag.stem in lesions)
        assert (answer.tiles["factor"] == "tumour").any() == (bag.stem in lesions)

    qupath(folder=run, out=tmp_path / "export", tiles=True)
    for kind in ("regions", "tiles"):
        files = (tmp_path / "export" / kind).iterdir()
        assert {path.stem for path in files if "Tumor" in regions_of(path)} == lesions


def test_an_operating_point_moves_the_answers_and_the_marked_threshold(faint_runs):
    few, usual, many = (faint_runs[name] for name in ("few alarms", "likeliest", "sensitive"))
    assert called_lesions(few) <= called_lesions(usual) < called_lesions(many)
    thresholds = [slides_of(run)[0].score_threshold for run in (few, usual, many)]
    assert thresholds[0] > thresholds[1] > thresholds[2]
    for slide in (slide for run in (few, usual, many) for slide in slides_of(run)):
        is_above = slide.answer.logits["tumour"] >= slide.score_threshold
        assert is_above == (slide.answer.prediction == "tumour")


def test_a_patient_shows_tumour_exactly_if_the_answer_is_a_lesion(faint, tmp_path):
    inputs = faint / "bags", faint / "labels.csv", tmp_path
    out = pgcidl.train(*inputs, level="patient", sensitivity=0.9, workers=1).out
    patient_of = {row["slide_id"]: row["patient_id"] for row in rows_of(out / "predictions.csv")}
    shown = {patient_of[slide_id] for slide_id in showing_tumour(out)}
    assert shown == {patient_of[slide_id] for slide_id in called_lesions(out)}
    assert set() < shown < set(patient_of.values())


@pytest.mark.parametrize(
    "options", [{}, {"model_options": {"false_alarms": 0.5}}, {"sensitivity": 0.5}], ids=str
)
def test_a_fine_map_shows_tumour_exactly_where_the_answer_is_a_lesion(
    train_fine, glands, tmp_path, options
):
    run = train_fine(tmp_path / "run", **options).out
    assert showing_tumour(run) == called_lesions(run)
    assert (called_lesions(run) == {"g17", "g19", "g21"}) == (not options)


def test_a_fine_map_follows_the_answer_for_grades_that_outlines_taught(
    train_fine, glands, tmp_path
):
    grades = ("normal", "low", "normal", "high")
    rows = [row | {"label": grades[number % 4]} for number, row in enumerate(glands.rows)]
    labels = write_table(tmp_path / "labels.csv", rows)
    run = train_fine(tmp_path / "run", labels=labels, outlines=glands.masks, mask_values=VALUES).out
    assert showing_tumour(run) == called_lesions(run) == {"g17", "g19", "g21"}


def test_a_patients_fine_maps_show_tumour_only_on_the_slides_that_have_it(
    train_fine, glands, tmp_path
):
    # The patients with a lesion also have one slide without it.
    patients = ("with", "with", "without", "with")
    rows = [
        row
        | {
            "patient_id": f"{patients[number % 4]} {number // 4}",
            "label": "normal" if number % 4 == 2 else "tumour",
        }
        for number, row in enumerate(glands.rows[:20])
    ]
    labels = write_table(tmp_path / "labels.csv", rows)
    run = train_fine(tmp_path / "run", labels=labels, level="patient").out
    assert called_lesions(run) == {"g16", "g17", "g19"}
    assert showing_tumour(run) == {"g17", "g19"}


def test_an_unsure_answers_regions_say_so(faint_runs):
    run = faint_runs["likeliest"]
    slides = slides_of(run)
    assert {slide.answer.is_unsure for slide in slides} == {False, True}
    for slide in slides:
        for region in regions_of(run / "slides" / slide.slide_id / "factors.geojson").values():
            assert region["properties"]["name"].endswith("(unsure)") == slide.answer.is_unsure


def test_higher_evidence_never_contributes_less(faint_runs):
    for slide in slides_of(faint_runs["sensitive"]):
        tiles = slide.table.sort_values("score")
        assert (tiles["contribution_tumour"].diff().dropna() >= -1e-7).all()
        assert (np.sign(tiles["contribution_tumour"]) == np.sign(tiles["score"])).all()
        total = slide.bias["tumour"] + tiles["contribution_tumour"].sum()
        assert total == pytest.approx(slide.answer.logits["tumour"], abs=1e-4)


def test_a_models_heatmaps_share_one_scale_that_holds_the_threshold(faint, faint_runs, tmp_path):
    run = faint_runs["sensitive"]
    predicted = pgcidl.predict(run, faint / "bags/s0.h5", tmp_path, workers=1).out
    slides = slides_of(run) + slides_of(predicted)
    ((_, (low, high)),) = {heatmap_scale(slide) for slide in slides}
    (threshold,) = {slide.score_threshold for slide in slides}
    assert low < threshold < high
    assert "All heatmaps share one colour scale" in (run / "report.html").read_text()


def test_the_report_the_viewer_and_qupath_give_the_fine_maps_area(fine_run, tmp_path):
    slide = SlideRecords(FinishedRun.open(fine_run)).with_map("g17")
    area = (slide.fine.factors == 1).sum() * (slide.fine_px / 1000) ** 2
    assert area != pytest.approx(slide.factors["tumour"].tiles * 0.032**2)
    row = next(row for row in rows_of(fine_run / "measurements.csv") if row["slide_id"] == "g17")
    assert float(row["tumour_mm2"]) == pytest.approx(area)

    page = (fine_run / "report.html").read_text().partition("<button>g17</button>")[2]
    assert re.search(r"</i>Tumour</td><td>(.*?)</td>", page)[1] == f"{area:.3f} mm²"

    with viewing(fine_run) as link:
        shown = ask(link, f"{slide_path(link, 'g17')}/models/0")
    assert shown["factors"]["tumour"]["area_mm2"] == pytest.approx(area)

    qupath(folder=fine_run, out=tmp_path)
    region = regions_of(tmp_path / "regions/g17.geojson")["Tumor"]
    assert region["properties"]["measurements"]["Area mm^2"] == pytest.approx(area)


def test_load_gives_a_fine_models_fine_map(fine_run, glands):
    answer = pgcidl.load(fine_run)(glands.slides / "g17.tiff")
    stored = SlideRecords(FinishedRun.open(fine_run)).with_map("g17")
    assert (answer._result.fine.factors == stored.fine.factors).all()
    pd.testing.assert_series_equal(answer.tiles["score"], stored.table["score"], atol=1e-4)


def test_a_fine_model_marks_no_glass_and_says_how_much_is_not_mapped(fine_run, tmp_path, legends):
    rows, columns = np.mgrid[:600, :600] + 0.5
    is_disc = np.hypot(columns - 300, rows - 300) < 75
    picture = np.where(is_disc[..., None], LESION, GLASS).astype(np.uint8)
    slide = write_slide(tmp_path / "disc.tiff", picture)
    out = pgcidl.predict(fine_run, slide, tmp_path / "out", workers=1).out
    (row,) = rows_of(out / "measurements.csv")
    for name in ("tumour_mm2", "tissue_mm2"):
        assert float(row[name]) == pytest.approx(is_disc.sum() / 1e6, rel=0.15)
    assert "Glass or left out: 95% of the image, not mapped" in legends[0]


@pytest.mark.parametrize("number", [16, 17])
def test_the_legend_names_only_what_is_on_the_map(fine_run, glands, tmp_path, legends, number):
    out = pgcidl.predict(fine_run, glands.slides / f"g{number}.tiff", tmp_path, workers=1).out
    (slide,) = slides_of(out)
    names = np.array(["", "Tumour", "Microenvironment", "Other tissue"])
    on_map = names[np.unique(slide.fine.factors)].tolist()
    assert [text.partition(":")[0] for text in legends[1]] == on_map
    assert ("Tumour" in on_map) == (number == 17)


def test_a_lesion_in_the_corners_partial_tile_is_shown_without_mirrored_tissue(fine_run, tmp_path):
    picture = picture_of(16)[:240, :304].copy()
    picture[176:, 240:] = LESION
    slide = write_slide(tmp_path / "corner.tiff", picture)
    out = pgcidl.predict(fine_run, slide, tmp_path / "out", workers=1).out
    assert showing_tumour(out) == called_lesions(out) == {"corner"}

    (result,) = slides_of(out)
    place = [result.coords[example.tile].tolist() for example in result.examples].index([288, 224])
    strip = np.asarray(Image.open(out / "slides/corner/examples.jpg"))
    with viewing(out) as link:
        square = Image.open(io.BytesIO(request(link, "api/slides/0/squares/288/224/32").content))
    for tile in (np.hsplit(strip, len(result.examples))[place], np.asarray(square)):
        quarter = len(tile) // 4
        assert tile[:quarter, :quarter].mean() < 150
        assert tile[-quarter:].min() > 240 and tile[:, -quarter:].min() > 240


def test_fine_tiles_without_cells_train_with_maps_of_tiles_within_the_slide(
    train, glands, tmp_path
):
    features = pgcidl.extract(glands.slides, tmp_path / "features", encoder="tiny", fine=True)
    out = train(tmp_path / "run", features.out, glands.labels, encoder=None, maps="all").out
    assert showing_tumour(out) == called_lesions(out) == {"g17", "g19", "g21"}
    assert not any(slide.fine for slide in slides_of(out))
    assert "among its tokens" not in (out / "methods.txt").read_text()
    regions = regions_of(out / "slides/g17/factors.geojson").values()
    drawn = [shapely.geometry.shape(region["geometry"]).area for region in regions]
    stated = [region["properties"]["measurements"]["Area mm^2"] * 1e6 for region in regions]
    assert sum(drawn) == WIDTH * HEIGHT
    assert stated == pytest.approx(drawn, rel=0.03)


def test_a_slide_of_a_patients_bag_has_its_own_shares(survival_run):
    slides = [slide for slide in slides_of(survival_run) if len(slide.bag) > 1]
    assert slides
    for slide in slides:
        parts = slide.table.groupby("factor")[f"contribution_{slide.score_class}"].sum().abs()
        for name, factor in slide.factors.items():
            assert factor.tiles == (slide.table["factor"] == name).sum()
            assert factor.weight == pytest.approx(parts.get(name, 0) / parts.sum(), abs=1e-4)
