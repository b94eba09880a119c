import json
import re
import shutil
from urllib.parse import parse_qs

import numpy as np
import pytest
import tifffile
from browsing import SEEN, colour_at, on_screen, opened, screenshot, settle, sign_in, viewing
from glands import HEIGHT, WIDTH, lesion_of
from PIL import Image
from playwright.sync_api import expect
from support import GLASS, LESION, heeding_bounds, json_of, rows_of, write_table

import pgcidl
from pgcidl.fine.map import FineMap

# The share of the pixels in the middle of the map that have any colour.
TINTED = """() => {
    const canvas = document.querySelector("canvas.map");
    const [x, y] = [canvas.width / 2 - 50, canvas.height / 2 - 50];
    const { data } = canvas.getContext("2d").getImageData(x, y, 100, 100);
    return data.filter((alpha, at) => at % 4 === 3 && alpha).length / 100 ** 2;
}"""


def test_a_reader_zooms_switches_layers_hovers_asks_what_if_and_comments(
    browser, trained, cohort, tmp_path
):
    run = shutil.copytree(trained, tmp_path / "run")
    ring = [[64, 64], [192, 64], [192, 160], [64, 160], [64, 64]]
    outline = {"type": "Polygon", "coordinates": [ring]}
    drawn = {"type": "Feature", "geometry": outline, "properties": {"classification": "Tumor"}}
    (tmp_path / "outlines").mkdir()
    (tmp_path / "outlines" / "s17.geojson").write_text(json.dumps(drawn))
    pgcidl.evaluate(run, cohort.labels, annotations=tmp_path / "outlines")
    tiles = {(int(t["x"]), int(t["y"])): t for t in rows_of(run / "slides/s17/tiles.csv")}
    with viewing(run) as link, opened(browser, f"{link}#slide=s17") as page:
        settle(page)
        whole, bar = page.evaluate(SEEN)[0], page.locator(".scale")
        microns = float(bar.inner_text().removesuffix(" µm"))
        length = on_screen(page, microns, 0)[0] - on_screen(page, 0, 0)[0]
        assert bar.bounding_box()["width"] == pytest.approx(length, abs=1)

        expect(page.locator(".tissue")).to_have_css("filter", "grayscale(1)")
        page.locator("#opacity").fill("1")
        assert colour_at(page, 112, 112).tolist() == [0xB2, 0x18, 0x2B]
        assert colour_at(page, 112, 64)[2] < 30  # the yellow outline
        page.locator("#layer").select_option(label="Heatmap: tumour")
        red, _, blue = colour_at(page, 112, 112)
        assert red > blue + 50
        page.locator("#layer").select_option(label="Heatmap: normal")
        red, _, blue = colour_at(page, 112, 112)
        assert blue > red
        page.keyboard.press("h")
        assert np.abs(colour_at(page, 112, 112) - LESION).max() < 20
        page.keyboard.press("h")

        page.mouse.move(*on_screen(page, 112, 112))
        hover = page.get_by_role("tooltip").inner_text()
        assert hover.startswith("Tumour")
        shown = float(re.search(r"Contribution to tumour: (\S+)", hover)[1])
        assert shown == pytest.approx(float(tiles[96, 96]["contribution_tumour"]), rel=0.01)

        page.get_by_role("checkbox", name="Tumour").uncheck()
        stored = json_of(run / "slides/s17/slide.json")["factors"]["tumour"]["without"]
        expect(page.locator(".what-if")).to_contain_text(f"predicts {stored['prediction']}")
        chance = page.locator(".chances td").last
        expect(chance).to_have_text(f"{stored['probabilities']['tumour']:.1%}")
        page.get_by_text("Put all back").click()
        around = [(60, 60), (196, 60), (196, 164), (60, 164), (60, 70)]
        for stroke, count in ((around, 12), ([(224, 32), (288, 96)], 16)):
            page.get_by_text("Leave out a region").click()
            page.mouse.move(*on_screen(page, *stroke[0]))
            page.mouse.down()
            for point in stroke[1:]:
                page.mouse.move(*on_screen(page, *point))
            page.mouse.up()
            expect(page.locator(".what-if")).to_contain_text(f"Without {count} of 48 tiles")

        page.locator("#reader").fill("A reader")
        page.get_by_label("Wrong").check()
        page.get_by_label("Comment", exact=True).press_sequentially(
            "<b>hnp"
        )  # also the keys of the viewer
        page.get_by_title("Go to this tile").first.click()
        expect(page.locator("output")).to_have_text("Saved.")
        settle(page)
        best, place = max(tiles, key=lambda t: float(tiles[t]["score"])), parse_qs(page.url)
        assert [int(place[axis][0]) - 16 for axis in "xy"] == list(best)
        page.mouse.move(*on_screen(page, *best))
        page.mouse.wheel(0, -100)
        settle(page)
        assert (zoomed := page.evaluate(SEEN)[0])[2] < min(whole[2], 160)

        page.reload()
        settle(page)
        assert page.evaluate(SEEN)[0] == pytest.approx(zoomed, abs=1)
        expect(page.locator("#layer")).to_have_value("score_normal")
        expect(page.get_by_label("Comment", exact=True)).to_have_value("<b>hnp")
        page.locator("#slides button").first.click()
        ids = [text.split()[0] for text in page.locator("#slides button").all_inner_texts()]
        for key, wanted in (("n", ids[1]), ("p", ids[0])):
            page.keyboard.press(key)
            expect(page.locator("#title")).to_have_text(wanted)
    (review,) = rows_of(run / "reviews.csv")
    assert (review["slide_id"], review["verdict"], review["comment"]) == ("s17", "wrong", "<b>hnp")


def write_planted_square(path, bounds):
    """Far to the right, where a factor of 4.004 taken for 4 would be 15 pixels out."""
    image = np.full((1001, 16016, 3), GLASS, np.uint8)
    image[384:768, 15232:15616] = LESION
    with tifffile.TiffWriter(path) as tiff:
        for level in (image, np.asarray(Image.fromarray(image).resize((4000, 250), Image.BOX))):
            reduced = int(level is not image)
            tiff.write(
                level, tile=(128, 128), compression="zlib", subfiletype=reduced, metadata=None
            )
    with tifffile.TiffFile(path, mode="r+") as tiff:
        ys, xs = (corners.ravel() for corners in np.mgrid[:1001:128, :16016:128])
        for tag in (tiff.pages[0].tags[name] for name in ("TileOffsets", "TileByteCounts")):
            tag.overwrite(np.where((xs >= bounds[0]) & (ys >= bounds[1]), tag.value, 0).tolist())


def edges(covered):
    rows, columns = np.nonzero(covered)
    return np.array([columns.min(), rows.min(), columns.max(), rows.max()])


@pytest.mark.parametrize(("bounds", "density"), [((0, 0), 1), ((1024, 128), 2)])
@heeding_bounds()
def test_the_overlay_lies_on_the_tissue_within_a_pixel(browser, trained, tmp_path, bounds, density):
    write_planted_square(tmp_path / "square.tiff", bounds)
    out = pgcidl.predict(trained, tmp_path / "square.tiff", tmp_path / "out", slide_mpp=0.25).out
    assert json_of(out / "slides/square/slide.json")["bounds_origin"] == list(bounds)
    only = ".pane > :not(.{}) {{ visibility: hidden }} .map {{ opacity: 1 !important }}"
    with viewing(out) as link, opened(browser, link, device_scale_factor=density) as page:
        for width in (16000, 4700 * density, 900):  # the middle one shows the second level
            page.evaluate(
                f"location.hash = 'slide=square&x={15400 - width // 4}&y=555&width={width}'"
            )
            settle(page)
            clip = page.locator(".pane").bounding_box()
            tissue = screenshot(page, only.format("tissue"), clip=clip)[..., 1] < 147
            overlay = np.abs(screenshot(page, only.format("map"), clip=clip) - 244).max(2) > 30
            assert np.abs(edges(tissue) - edges(overlay)).max() <= 1
            assert np.ptp(edges(tissue)[::2]) == pytest.approx(
                384 * density * clip["width"] / width, abs=2.5
            )


@pytest.mark.usefixtures("no_comparison_figures")
def test_two_models_move_together_and_users_text_stays_text(browser, cohort, tmp_path):
    label, name = "<img src=x onerror=alert(1)>", '"><u>&#?/'
    rows = [row | {"path": f"{row['slide_id']}.tiff"} for row in cohort.rows[:18]]
    rows = [row | {"label": label} if row["label"] == "tumour" else row for row in rows]
    rows[17]["slide_id"] = name
    (tmp_path / "broken.tiff").write_text("not a slide")
    rows.append(rows[16] | {"slide_id": "broken", "path": "broken.tiff"})
    out = pgcidl.compare(
        [cohort.slides, tmp_path / "broken.tiff"],
        write_table(tmp_path / "labels.csv", rows),
        tmp_path / "out",
        **{"models": "pgcidl,abmil", "encoder": "tiny", "epochs": 1, "workers": 1},
    ).out
    with viewing(out) as link, opened(browser, link) as page:
        page.locator("#slides button", has_text="broken").click()
        expect(page.locator("#notice")).to_contain_text("broken.tiff")
        page.locator("#slides button", has_text=name).click()
        expect(page.locator("#label")).to_have_text(f"Labelled {label}")
        expect(page.locator(".pane > .model")).to_contain_text(["pgcidl", "abmil"])
        settle(page)
        for pane in (1, 0):
            before = page.evaluate(SEEN)[pane]
            page.mouse.dblclick(*on_screen(page, 150, 100, pane))
            settle(page)
            left, right = page.evaluate(SEEN)
            assert left[2] < before[2]
            assert left == pytest.approx(right, abs=0.5)
        page.set_viewport_size({"width": 1280, "height": 720})
        settle(page)
        left, right = page.evaluate(SEEN)
        assert left == pytest.approx(right, abs=0.5)
        page.reload()
        expect(page.locator("#title")).to_have_text(name)
        for side, key, verdict in ((1, "w", "Wrong"), (0, "r", "Right")):
            page.locator(".pane").nth(side).hover()
            page.keyboard.press(key)
            chosen = page.locator(".card").nth(side).get_by_label(verdict)
            expect(chosen).to_be_checked()
            expect(chosen).to_be_in_viewport()
        sign_in(page, "Ann")
        page.locator("#brush").select_option("tumour")
        settle(page)
        page.keyboard.press("d")
        expect(page.locator("#commands")).to_contain_text("--encoder tiny")
        expect(page.locator("#commands")).to_contain_text(f"--out {out}-corrected-1")
        page.get_by_label("Second model").select_option(label="none")
        expect(page.locator(".pane")).to_have_count(1)
        assert not page.locator("u, img[src=x]").count()


def test_the_reports_table_sorts_filters_and_unfolds(browser, trained, cohort, tmp_path):
    run, rows = shutil.copytree(trained, tmp_path / "run"), cohort.rows[16:]
    wrong = write_table(tmp_path / "labels.csv", [*rows[:3], rows[3] | {"label": "normal"}])
    with opened(browser, pgcidl.evaluate(run, wrong).report.as_uri()) as page:
        slides = page.locator("#slide-table > tbody:visible td button")
        assert slides.first.inner_text() == "s19"
        page.get_by_role("button", name="Slide", exact=True).click()
        expect(slides).to_have_text(["s16", "s17", "s18", "s19"])
        page.get_by_role("button", name="Chance of tumour").click(click_count=2)
        chances = {row["slide_id"]: row["prob_tumour"] for row in rows_of(run / "predictions.csv")}
        expect(slides).to_have_text(sorted(chances, key=lambda name: -float(chances[name])))
        page.get_by_label("Which slides").select_option("misclassified")
        expect(slides).to_have_text(["s19"])
        page.get_by_label("Which slides").select_option("")
        page.get_by_role("searchbox").fill("S17")
        expect(page.locator(".reasons:visible")).to_have_count(0)
        slides.click()
        expect(page.locator(".reasons:visible")).to_contain_text("Prediction without it")


def test_a_risk_is_shown_as_a_number_that_falls_without_what_raises_it(browser, survival_run):
    with viewing(survival_run) as link, opened(browser, link) as page:
        expect(page.locator(".verdict")).to_contain_text("high risk")
        expect(page.locator(".legend")).to_contain_text("Lowers the risk")
        slide_id = page.locator("#title").inner_text()
        row = next(
            r for r in rows_of(survival_run / "predictions.csv") if r["slide_id"] == slide_id
        )
        spared = round(100 * float(row["survival_at_horizon"]))
        outlook = f"expects {spared} to have had no event by time 20 (“months”)"
        expect(page.locator(".outlook")).to_contain_text(outlook)
        expect(page.locator("#label")).to_contain_text(f"time {float(row['time']):g} (“months”)")
        expect(page.locator(".trust")).to_have_text("One slide's estimate is rough.")
        page.get_by_label("Raises the risk").uncheck()
        expect(page.locator(".what-if")).to_contain_text("Of 100 such patients")
        expect(page.locator(".what-if")).to_contain_text("the risk changes by -")
        assert "%" not in page.locator(".chances").inner_text()


def test_the_card_the_tooltip_and_the_legend_describe_the_fine_map(browser, fine_run):
    fine = FineMap.read(fine_run / "slides/g17")
    row = next(row for row in rows_of(fine_run / "measurements.csv") if row["slide_id"] == "g17")
    x, y, _ = lesion_of(17)
    column, line = int(x // 8), int(y // 8)
    with viewing(fine_run) as link, opened(browser, f"{link}#slide=g17") as page:
        settle(page)
        expect(page.locator(".factors")).to_contain_text(f"{float(row['tumour_mm2']):.3f} mm²")
        expect(page.locator(".legend")).to_contain_text("Tumour")
        page.mouse.move(*on_screen(page, 8 * column + 4, 8 * line + 4))
        score = float(f"{fine.scores[line, column]:.3g}")
        told = rf"^TumourType \d+{re.escape(f'Heatmap: {score:+g}')}$"
        expect(page.locator(".hover")).to_have_text(re.compile(told))

        # Beside the slide there is no cell to ask for, and the page must log no error.
        page.get_by_role("button", name="Zoom out").click()
        settle(page)
        page.mouse.move(*on_screen(page, WIDTH + 12, HEIGHT / 2))
        expect(page.locator(".hover")).to_be_hidden()

        page.locator("#layer").select_option("fine-heatmap")
        expect(page.locator(".legend")).to_contain_text("The line is the answer's threshold")
        scale = page.locator(".legend .ends").inner_text()
        page.goto(f"{link}#slide=g16&layer=fine-heatmap")
        page.reload()
        settle(page)
        assert page.locator(".legend .ends").inner_text() == scale
        page.locator("#layer").select_option("fine")
        expect(page.locator(".legend")).to_have_text("Other tissue")


def test_an_unsure_answers_map_is_hatched(browser, train_fine, tmp_path):
    run = train_fine(tmp_path, model_options={"false_alarms": 0.9}).out
    alarm, *_ = (
        row for row in rows_of(run / "predictions.csv") if row["prediction"] != row["label"]
    )
    with viewing(run) as link, opened(browser, f"{link}#slide={alarm['slide_id']}") as page:
        settle(page)
        expect(page.locator(".legend")).to_contain_text("Hatched: the answer is unsure")
        assert 0.4 < page.evaluate(TINTED) < 0.7
