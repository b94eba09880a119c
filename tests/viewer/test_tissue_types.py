import io
import shutil
from urllib.parse import parse_qs

import pytest
from browsing import (
    SEEN,
    ask,
    colour_at,
    inaccessible,
    on_screen,
    opened,
    request,
    settle,
    slide_path,
    viewing,
)
from PIL import Image, ImageColor
from playwright.sync_api import expect
from support import rows_of, write_table

import pgcidl
from pgcidl.reporting.style import TYPE_COLOURS
from pgcidl.runs.tissue_types import read_names, write_names

MARKUP = '=<img src=x>, "né" <b>'


@pytest.fixture(scope="module")
def explored(cohort, tmp_path_factory):
    """Read-only. One of its slides has failed."""
    folder = tmp_path_factory.mktemp("explored")
    (folder / "broken.tiff").write_bytes(b"no image")
    labels = write_table(
        folder / "labels.csv", [*cohort.rows, cohort.rows[0] | {"slide_id": "broken"}]
    )
    inputs = [cohort.slides, folder / "broken.tiff"]
    options = {"encoder": "tiny", "device": "cpu", "workers": 1}
    return pgcidl.explore(inputs, labels=labels, out=folder / "out", **options).out


def tile_at(folder, slide_id, x, y):
    """The row of the tile with this corner, and its type."""
    tiles = rows_of(folder / "slides" / slide_id / "tiles.csv")
    row = [(int(tile["x"]), int(tile["y"])) for tile in tiles].index((x, y))
    return row, int(tiles[row]["tissue_type"])


def test_an_exploration_shows_its_types_and_nothing_of_a_model(browser, explored):
    _, number = tile_at(explored, "s17", 96, 96)
    (shares,) = (row for row in rows_of(explored / "tissue_types.csv") if row["slide_id"] == "s17")
    with viewing(explored) as link, opened(browser, f"{link}#slide=s17") as page:
        settle(page)
        expect(page.locator("#layer option")).to_have_text(["Tissue types"])
        expect(page.locator("#label")).to_have_text("Labelled tumour")
        expect(page.locator(".card, #reader, #draw, #brush").locator("visible=true")).to_have_count(
            0
        )
        page.locator("#opacity").fill("1")
        assert tuple(colour_at(page, 112, 112)) == ImageColor.getrgb(TYPE_COLOURS[number - 1])
        shown = [float(text.strip("%")) for text in page.locator(".share").all_inner_texts()]
        stored = [100 * float(shares[name]) for name in shares if name.startswith("type_")]
        assert shown == pytest.approx(stored, abs=0.51)
        page.mouse.move(*on_screen(page, 112, 112))
        expect(page.get_by_role("tooltip")).to_have_text(f"Type {number}")
        for key in "rwcduys":
            page.keyboard.press(key)
        expect(page.locator("#similar-tiles button")).to_have_count(12)
        expect(page.locator("#notice")).to_be_hidden()
        assert not inaccessible(page)

        page.locator("#search").fill("failed")
        page.keyboard.press("Enter")
        expect(page.locator("#title")).to_have_text("broken")
        expect(page.locator("#notice")).to_contain_text("broken.tiff")


def test_a_click_finds_similar_tiles_and_leads_to_them(browser, trained):
    row, number = tile_at(trained, "s17", 96, 96)
    with viewing(trained) as link, opened(browser, f"{link}#slide=s17") as page:
        settle(page)
        page.mouse.move(*on_screen(page, 112, 112))
        expect(page.get_by_role("tooltip").locator("b")).to_have_text(["Tumour", f"Type {number}"])
        whole = page.evaluate(SEEN)[0]
        page.mouse.dblclick(*on_screen(page, 112, 112))
        page.mouse.down()
        page.mouse.move(*on_screen(page, 90, 90), steps=3)
        page.mouse.up()
        settle(page)
        assert page.evaluate(SEEN)[0][2] < whole[2]
        expect(page.locator("#similar")).to_be_hidden()

        switch = page.get_by_role("checkbox", name="Tumour")
        box = switch.bounding_box()
        page.mouse.click(*on_screen(page, 112, 112))
        found = ask(link, f"{slide_path(link, 's17')}/models/0/similar/{row}")["tiles"]
        ids = [ask(link, "overview")["slides"][tile["slide"]]["id"] for tile in found]
        expect(page.locator("#similar-tiles button")).to_have_text(ids)
        assert set(ids[:3]) <= {f"s{index:02d}" for index in range(1, 16, 2)} | {"s19"}
        assert switch.bounding_box() == box
        switch.uncheck()
        expect(page.locator(".what-if")).to_contain_text("predicts")

        page.locator("#similar-tiles button").first.click()
        expect(page.locator("#title")).to_have_text(ids[0])
        settle(page)
        tile = rows_of(trained / "slides" / ids[0] / "tiles.csv")[found[0]["row"]]
        place = parse_qs(page.url)
        assert [int(place[axis][0]) - 16 for axis in "xy"] == [int(tile["x"]), int(tile["y"])]
        page.keyboard.press("Escape")
        expect(page.locator("#similar")).to_be_hidden()


@pytest.mark.parametrize("kind", ["explored", "trained"])
def test_a_name_is_stored_beside_others_and_reaches_the_report(browser, kind, request, tmp_path):
    folder = shutil.copytree(request.getfixturevalue(kind), tmp_path / "out")
    _, number = tile_at(folder, "s17", 96, 96)
    other = 2 if number == 1 else 1
    names = read_names(folder)
    with viewing(folder) as link, opened(browser, f"{link}#slide=s17&layer=types") as page:
        settle(page)
        page.get_by_label(f"Name of type {number}", exact=True).press_sequentially(MARKUP)
        names[other - 1] = "edited meanwhile"
        write_names(folder, names)
        page.keyboard.press("Enter")
        expect(page.locator(".types p")).to_have_text("Saved, also in the report.")
        expect(page.get_by_label(f"Name of type {other}", exact=True)).to_have_value(
            names[other - 1]
        )
        page.mouse.move(*on_screen(page, 112, 112))
        expect(page.locator(".hover b").first).to_have_text(f"Type {number}: {MARKUP}")
    names[number - 1] = MARKUP
    assert read_names(folder) == names
    report = (folder / "report.html").read_text()
    assert "&lt;img src=x&gt;" in report
    assert "<img src=x>" not in report
    with viewing(folder) as link:
        assert ask(link, "slides/0/models/0")["types"]["names"] == names


def test_bad_names_and_a_damaged_file_of_names_lose_nothing(explored, tmp_path):
    folder = shutil.copytree(explored, tmp_path / "out")
    with viewing(folder) as link:
        path = "slides/0/models/0"
        assert request(link, f"api/{path}/types/0", {"name": "a"}).status == 404
        assert request(link, f"api/{path}/types/99", {"name": "a"}).status == 404
        assert request(link, f"api/{path}/types/1", {"name": "a" * 201}).status == 400
        assert not any(read_names(folder))
        (folder / "tissue_type_names.csv").write_text("type,name\n1,a\n1,b\n")
        shown = ask(link, path)
        assert shown["tiles"]["type"]
        assert "Mend it" in shown["types"]["problem"]
        assert "Mend it" in ask(link, f"{path}/types/1", {"name": "c"})["problem"]
        assert "1,b" in (folder / "tissue_type_names.csv").read_text()
        assert ask(link, "progress", {"reader": "A reader"})["reviews"] == []


def test_a_tile_has_a_picture_only_where_its_pixels_are(explored, tmp_path):
    folder = shutil.copytree(explored, tmp_path / "out")
    origins = folder / "origins.json"
    origins.write_text(origins.read_text().replace("s01.tiff", "moved.tiff"))
    row, _ = tile_at(folder, "s17", 96, 96)
    with viewing(folder) as link:
        path = slide_path(link, "s17")
        picture = request(link, f"api/{path}/models/0/pictures/{row}").content
        assert picture == request(link, f"api/{path}/squares/96/96/32").content
        assert Image.open(io.BytesIO(picture)).size == (160, 160)
        assert request(link, f"api/{slide_path(link, 's01')}/models/0/pictures/0").status == 204
        assert request(link, f"api/{path}/models/0/similar/48").status == 404


def test_a_comparison_of_runs_with_different_slides(browser, trained, cohort, tmp_path):
    slides = [cohort.test_slides[:3], cohort.test_slides[1:]]
    runs = [tmp_path / "first", tmp_path / "second"]
    for inputs, out in zip(slides, runs, strict=True):
        pgcidl.predict(trained, inputs, out, maps="all", device="cpu", workers=1)
        pgcidl.evaluate(out, cohort.labels)
    paired = pgcidl.compare(runs=runs, out=tmp_path / "paired").out
    with viewing(paired) as link, opened(browser, f"{link}#slide=s19&layer=types") as page:
        settle(page)
        expect(page.locator("#label")).to_have_text("Labelled tumour")
        expect(page.locator(".card").first).to_contain_text("This model did not predict it.")
        page.mouse.click(*on_screen(page, 112, 112, pane=1))
        page.locator("#similar-tiles button").first.click()
        expect(page.locator("#title")).to_have_text("s17")
        expect(page.locator(".types")).to_have_count(2)
    runs[0].rename(tmp_path / "moved")
    with pytest.raises(pgcidl.PgcidlError, match=r"no longer in .*first"), viewing(paired):
        pass


def test_an_evaluated_copy_uses_the_runs_model_and_keeps_its_own_names(trained, cohort, tmp_path):
    copy = pgcidl.evaluate(trained, cohort.labels, out=tmp_path / "copy").out
    with viewing(copy) as link:
        path = f"{slide_path(link, 's17')}/models/0"
        shown = ask(link, path)["probabilities"]
        again = ask(link, f"{path}/what-if", [])["probabilities"]
        assert again == pytest.approx(shown, abs=1e-3)
        assert ask(link, f"{path}/types/1", {"name": "a gland"})["names"][0] == "a gland"
        assert ask(link, f"{path}/report", {}) == {}
    assert "a gland" in (copy / "report.html").read_text()
    assert not (copy / "model").exists()
    assert not any(read_names(trained))


def test_a_run_without_types_offers_none(browser, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    shutil.rmtree(run / "tissue-types")
    with viewing(run) as link, opened(browser, f"{link}#slide=s17&layer=types") as page:
        settle(page)
        page.keyboard.press("s")
        assert "Tissue types" not in page.locator("#layer").inner_text()
        expect(page.locator("#similar, .of-types").locator("visible=true")).to_have_count(0)
