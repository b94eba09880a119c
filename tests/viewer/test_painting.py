"""Correcting a map: paint, see the preview, train again, and find the slide."""

import base64
import io
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import shapely
from browsing import (
    SEEN,
    TABLET,
    ask,
    colour_at,
    inaccessible,
    on_screen,
    opened,
    settle,
    sign_in,
    slide_path,
    viewing,
)
from glands import lesion_of, mask_of
from PIL import Image
from playwright.sync_api import expect
from support import contents_of, json_of, rows_of, short_default_training

import pgcidl
from pgcidl.cli.app import main
from pgcidl.fine.map import OTHER, FineMap

RED = [0xB2, 0x18, 0x2B]
BOX = 270, 190, 310, 240
IS_DRAWN = """(name) => {
    const canvas = document.querySelector(name);
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return data.some(Boolean);
}"""


@pytest.fixture
def run(fine_run, tmp_path):
    return shutil.copytree(fine_run, tmp_path / "Ann's first run")


def draw(page, left, top, right, bottom):
    page.mouse.move(*on_screen(page, left, top))
    page.mouse.down()
    for corner in ((right, top), (right, bottom), (left, bottom), (left, top)):
        page.mouse.move(*on_screen(page, *corner))
    page.mouse.up()


def paint(page, factor, box):
    page.locator("#brush").select_option(factor)
    draw(page, *box)


def expect_saved(page, run, count):
    expect(page.locator("#painted")).to_contain_text(f"{count} stroke")
    (file,) = run.glob("corrections/*/g17.geojson")
    assert len(json_of(file)["features"]) == count
    return file


def stroke_at(factor, x, y, radius):
    ring = shapely.get_coordinates(shapely.Point(x, y).buffer(radius))
    return {"factor": factor, "ring": ring.ravel().tolist()}


def test_a_reader_paints_trains_by_the_printed_command_and_finds_the_slide(browser, run):
    before = contents_of(run)
    x, y, _ = lesion_of(17)
    with viewing(run) as link, opened(browser, f"{link}#slide=g17", viewport=TABLET) as page:
        settle(page)
        page.locator("#opacity").fill("1")
        assert colour_at(page, x, y).tolist() == RED != colour_at(page, 290, 215).tolist()
        held = []
        page.route("**/preview", lambda route: held.append(route), times=1)
        sign_in(page, "Dr A/B")
        paint(page, "tumour", BOX)
        expect(page.locator("#painted")).to_have_text("Working out the preview…")
        expect(page.locator("#slides [aria-current]")).to_contain_text("✎ painted")
        held[0].continue_()
        file = expect_saved(page, run, 1)
        expect(page.locator(".legend")).to_contain_text("Preview of your corrections")
        assert colour_at(page, 290, 215).tolist() == RED != colour_at(page, 290, 40).tolist()
        page.mouse.move(*on_screen(page, 290, 215))
        expect(page.get_by_role("tooltip")).to_contain_text("Tumour")
        page.get_by_text("Train again with your 1 painted slide").click()
        train, view = map(shlex.split, page.locator("#commands").inner_text().splitlines())
        assert not inaccessible(page)
    (stroke,) = json_of(file)["features"]
    assert shapely.geometry.shape(stroke["geometry"]).bounds == pytest.approx(BOX, abs=1.5)

    with short_default_training(), pytest.raises(SystemExit, match=r"^0$"):
        main(train[1:])
    again = Path(view[2])
    assert again == run.with_name(f"{run.name}-corrected-1")
    assert json_of(again / "run.json")["settings"] == json_of(run / "run.json")["settings"]
    assert before.items() <= contents_of(run).items()
    seen = [r["slide_id"] for r in rows_of(again / "predictions.csv") if r["seen_in_training"]]
    assert sorted(seen) == ["g16", "g17"]

    with viewing(again) as link, opened(browser, link) as page:
        sign_in(page, "dr a/b")
        page.locator("#which").select_option(label="Painted by you")
        found = page.locator("#slides li:visible")
        expect(found).to_contain_text(["seen in training"])
        found.click()
        expect(page.locator(".seen")).to_contain_text("learnt from this slide")
        expect(page.locator("#painted")).to_have_text("This run has learnt from your 1 stroke.")
        expect(page.locator(".legend")).to_contain_text("Tumour")
        expect(page.locator(".legend")).not_to_contain_text("Preview")

        # The next round learns from the first round's strokes too.
        change = {"reader": "Dr A/B", "add": stroke_at("tumour", 50, 50, 20)}
        ask(link, f"{slide_path(link, 'g19')}/models/0/corrections", change)
        train = shlex.split(ask(link, "progress", {"reader": "Dr A/B"})["training"]["commands"][0])
    strokes = Path(train[train.index("--outlines") + 1])
    assert sorted(path.stem for path in strokes.iterdir()) == ["g17", "g19"]
    assert train[train.index("--out") + 1] == f"{run}-corrected-2"


def test_no_stroke_or_comment_is_lost(browser, run):
    with browser.new_page() as page:
        page.on("dialog", lambda dialog: dialog.accept())
        with viewing(run) as link:
            page.goto(f"{link}#slide=g17")
            settle(page)
            paint(page, "tumour", BOX)
            expect(page.locator("#painted")).to_contain_text("Type your name")
            page.reload()
            expect(page.locator(".legend")).to_contain_text("Preview of your corrections")
            sign_in(page, "Ann")
            expect_saved(page, run, 1)

            page.get_by_text("Leave out a region").click()
            draw(page, 20, 20, 100, 100)
            expect(page.locator(".what-if")).to_contain_text("Without")
            page.keyboard.press("u")
            expect(page.locator(".what-if")).to_be_empty()
            file = expect_saved(page, run, 1)
            page.keyboard.press("u")
            expect(page.locator("#progress")).to_contain_text("painted 0")
            assert not file.exists()
            page.reload()
            settle(page)
            page.keyboard.press("y")
            expect_saved(page, run, 1)

        paint(page, "background", (20, 20, 60, 60))
        page.get_by_label("Comment", exact=True).fill("typed while it was down")
        expect(page.locator("#painted")).to_contain_text("Not saved yet, but kept")
        with viewing(run) as later:
            page.goto(f"{later}#slide=g17")
            expect_saved(page, run, 2)
            ((review,),) = ask(later, "reviews")
    assert (review["reader"], review["comment"]) == ("Ann", "typed while it was down")


def test_strokes_hide_the_wheel_zooms_under_a_brush_and_a_top_tile_is_covered_again(browser, run):
    with viewing(run) as link, opened(browser, f"{link}#slide=g17") as page:
        settle(page)
        paint(page, "tumour", BOX)
        for is_drawn in (False, True):
            page.keyboard.press("h")
            assert page.evaluate(IS_DRAWN, "canvas.marks") == is_drawn
        width = page.evaluate(SEEN)[0][2]
        page.mouse.wheel(0, -100)
        settle(page)
        assert page.evaluate(SEEN)[0][2] < width

        page.keyboard.press("Escape")
        page.locator("#opacity").fill("1")
        page.get_by_title("Go to this tile").first.click()
        settle(page)
        box = page.locator(".pane").bounding_box()
        left, top, width = page.evaluate(SEEN)[0]
        centre = left + width / 2, top + width * box["height"] / box["width"] / 2
        assert colour_at(page, *centre).tolist() != RED
        page.mouse.click(*on_screen(page, *centre))
        page.mouse.move(0, 0)
        assert colour_at(page, *centre).tolist() == RED


def preview_of(link, slide_id, *strokes):
    answer = ask(link, f"{slide_path(link, slide_id)}/models/0/preview", strokes)
    picture = base64.b64decode(answer["picture"].partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(picture))), answer["notice"]


def test_a_stroke_changes_only_cells_that_are_near_it_and_like_it(fine_run, run):
    before = FineMap.read(fine_run / "slides/g17").factors
    y, x = 8 * np.indices(before.shape) + 4
    is_lesion = mask_of(17)[y.clip(max=259), x.clip(max=324)] == 1
    middle_x, middle_y, radius = lesion_of(17)
    stroke_x = middle_x + radius - 22
    away = np.hypot(x - stroke_x, y - middle_y)
    stroke = stroke_at("background", stroke_x, middle_y, 20)
    with viewing(run) as link:
        after, _ = preview_of(link, "g17", stroke)
    changed = after != before
    assert (after[away < 19] == OTHER).all()
    assert (changed & (away > 21)).sum() >= 5
    assert away[changed].max() <= 40
    assert is_lesion[changed].mean() > 0.9

    origins = run / "origins.json"
    origins.write_text(origins.read_text().replace(".h5", "-gone.h5"))
    with viewing(run) as link:
        after, notice = preview_of(link, "g17", stroke)
    assert notice.startswith("Only what you painted")
    assert 0 < away[after != before].max() < 21


def test_a_small_stroke_on_a_map_of_tiles_changes_its_tile(trained):
    with viewing(trained) as link:
        model = f"{slide_path(link, 's16')}/models/0"
        tiles = ask(link, model)["tiles"]
        after = ask(link, f"{model}/preview", [stroke_at("tumour", 104, 104, 4)])["tiles"]
    changed = np.flatnonzero(np.not_equal(after, tiles["factor"]))
    assert [(tiles["x"][row], tiles["y"][row]) for row in changed] == [(96, 96)]


def test_a_prediction_gives_the_options_that_it_records(fine_run, glands, tmp_path):
    out = pgcidl.predict(fine_run, glands.slides / "g17.tiff", tmp_path / "new slides").out
    change = {"reader": "Ann", "add": stroke_at("tumour", 50, 50, 20)}
    with viewing(out) as link:
        for _ in range(2):  # as when the first answer was lost
            assert len(ask(link, "slides/0/models/0/corrections", change)["strokes"]) == 1
        training = ask(link, "progress", {"reader": "Ann"})["training"]
    words = shlex.split(training["commands"][0])
    assert {"SLIDES", "LABELS", "--fine", str(out / "corrections/ann")} <= set(words)
    assert "SLIDES and LABELS" in training["notes"][0]
