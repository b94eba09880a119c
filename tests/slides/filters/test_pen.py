import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw
from slides.helpers import TILE, box, canvas, cells, cells_of, marked, tiled, tiled_canvas
from support import STROMA, json_of, rows_of, scene, shared_file, write_slide

import pgcidl
from pgcidl._units import Tiling

RED = (205, 35, 60)
PENS = {
    "green": (30, 130, 70),
    "teal": (20, 120, 130),
    "blue": (30, 50, 170),
    "light blue": (110, 160, 225),
    "black": (25, 25, 30),
}


@pytest.mark.parametrize("opacity", [1, 0.75])
@pytest.mark.parametrize("width", [8, 60])
@pytest.mark.parametrize("pen", PENS)
@pytest.mark.parametrize("filters", [1, 2])
def test_no_tile_holds_pen_and_tissue_away_from_it_stays(tmp_path, pen, width, opacity, filters):
    image, draw = canvas()
    draw.rectangle(box(4, 4, 16, 12), STROMA)
    mark = Image.new("L", image.size)
    ImageDraw.Draw(mark).ellipse(box(0, 0, 20, 16), outline=int(255 * opacity), width=width)
    if pen != "light blue":  # which, thinly over eosin, is the colour of haematoxylin
        ImageDraw.Draw(mark).line((0, 150, 480, 200), int(255 * opacity), 8)
    image.paste(PENS[pen], mask=mark)
    inked = np.asarray(mark).reshape(16, TILE, 20, TILE).any((1, 3))
    found = cells_of(tiled_canvas(tmp_path, image, filters=filters))
    assert not any(inked[y, x] for x, y in found)
    assert cells(6, 9, 14, 11) <= found <= cells(4, 4, 16, 12)


def test_an_even_blue_patch_is_reported_as_ink_and_can_be_kept(tmp_path):
    image, draw = canvas()
    draw.rectangle(box(2, 2, 6, 6), STROMA)
    draw.rectangle(box(8, 2, 12, 6), (60, 120, 200))
    slide, whole = (tiled_canvas(tmp_path, image, keep_ink=keep) for keep in (False, True))
    assert cells_of(slide) == marked(slide.layers["tissue"]) == cells(2, 2, 6, 6)
    assert marked(slide.layers["ink"]) == cells(7, 1, 13, 7)  # with a margin
    assert [notice.code for notice in slide.notices] == ["pen"]
    assert cells_of(whole) == cells(2, 2, 6, 6) | cells(8, 2, 12, 6)
    assert not whole.notices


def test_a_speck_is_no_mark_and_is_ink_only_on_a_slide_with_that_pen(tmp_path):
    image, draw = canvas()
    draw.rectangle(box(2, 2, 8, 8), STROMA)
    draw.rectangle((100, 100, 115, 115), PENS["black"])  # 64 µm
    draw.rectangle((290, 290, 309, 309), PENS["green"])  # as large as a few cells of a Pap smear
    slide = tiled_canvas(tmp_path, image)
    assert (cells_of(slide), slide.notices) == (cells(2, 2, 8, 8) | {(12, 12)}, ())
    draw.line((420, 20, 420, 360), PENS["green"], 40)
    assert cells_of(tiled_canvas(tmp_path, image)) == cells(2, 2, 8, 8)


def test_a_pen_on_a_green_stain_costs_only_the_tiles_that_it_touches(tmp_path):
    image, draw = canvas()
    grain = np.random.default_rng(0).uniform(0.6, 1.3, (48, 48, 1)).repeat(5, 0).repeat(5, 1)
    image.paste(Image.fromarray((grain * (90, 160, 150)).astype(np.uint8)), (2 * TILE, 2 * TILE))
    draw.line((420, 20, 420, 360), PENS["green"], 30)
    assert cells_of(tiled_canvas(tmp_path, image)) == cells(2, 2, 12, 12)


def test_greenish_glass_is_not_ink(tmp_path):
    image, draw = canvas((222, 240, 232))
    draw.rectangle(box(2, 2, 8, 8), STROMA)
    slide = tiled_canvas(tmp_path, image)
    assert (cells_of(slide), slide.notices) == (cells(2, 2, 8, 8), ())


@pytest.mark.parametrize("colour", [(46, 27, 122), (88, 71, 149), (25, 8, 89), (109, 95, 197)])
def test_dark_haematoxylin_is_no_pen_though_it_was_for_older_models(tmp_path, colour):
    image, draw = canvas()
    draw.rectangle(box(2, 2, 12, 12), STROMA)
    draw.rectangle(box(4, 4, 9, 9), colour)
    assert cells_of(tiled_canvas(tmp_path, image)) == cells(2, 2, 12, 12)
    assert (6, 6) not in cells_of(tiled_canvas(tmp_path, image, filters=1))


def test_a_red_stroke_is_left_out_and_a_pool_of_the_same_red_stays(tmp_path):
    image = Image.new("RGB", (600, 400), (244, 244, 244))  # at 16 µm/px
    draw = ImageDraw.Draw(image)
    draw.rectangle((60, 60, 539, 339), STROMA)
    draw.ellipse((90, 90, 210, 180), RED)
    blood = cells_of(
        tiled(write_slide(tmp_path / "a.tiff", np.asarray(image), 16), 16, Tiling(96, 96))
    )
    assert blood == cells(10, 10, 90, 57)
    draw.ellipse((280, 100, 500, 320), outline=RED, width=24)
    found = tiled(write_slide(tmp_path / "a.tiff", np.asarray(image), 16), 16, Tiling(96, 96))
    assert cells(10, 10, 44, 57) <= cells_of(found)
    assert (65, 18) not in cells_of(found) and (65, 35) in cells_of(found)
    assert found.left_out["ink"].share == pytest.approx(1 - len(found) / len(blood), abs=0.01)


@pytest.mark.parametrize("name", ["pen_green", "pen_red"])
def test_real_ink_is_left_out(name):
    found = tiled(shared_file(f"pen/{name}.png"), 16, Tiling(96, 96))
    kept = found.layers["kept"].repeat(6, 0).repeat(6, 1)
    ink = np.asarray(Image.open(shared_file(f"pen/{name}_mask.png")))[: len(kept), : kept.shape[1]]
    assert kept[ink].mean() < 0.05


def test_smears_on_the_glass_are_no_tissue():
    kept = tiled(shared_file("pen/pen_red.png"), 16, Tiling(96, 96)).layers["kept"]
    assert kept[156:].mean() < 0.01 and kept[30:120, 40:110].mean() > 0.99


def test_real_blood_stays():
    assert (
        tiled(shared_file("pen/thumbnail_00099.jpg"), 16, Tiling(96, 96))
        .layers["kept"][20:32, 68:78]
        .mean()
        > 0.95
    )


def test_what_is_left_out_reaches_the_results_also_through_feature_files(trained, tmp_path):
    image = scene(17)
    image[100:130, 20:300] = (30, 130, 70)
    slide = write_slide(tmp_path / "inked.tiff", image)
    files = pgcidl.extract(slide, tmp_path / "features", encoder="tiny").out
    for name, inputs in (("pixels", slide), ("files", files)):
        out = pgcidl.predict(trained, inputs, tmp_path / name).out
        (row,), stored = rows_of(out / "inputs.csv"), json_of(out / "slides/inked/slide.json")
        assert (
            float(row["ink_share"])
            == stored["left_out"]["ink"]["share"]
            == pytest.approx(1 - stored["tiles"] / 48, abs=1e-3)
        )
    found = pgcidl.inspect(slide, encoder="tiny", preview=tmp_path / "sheet.png")
    assert found["slides"][0]["left_out"]["ink"] == float(row["ink_share"])


def test_a_stored_model_keeps_the_filters_that_it_was_trained_with(trained, tmp_path):
    old = shutil.copytree(trained / "model", tmp_path / "model")
    card = json_of(old / "model.json")
    card["format"] = 1
    del card["tiling"]["filters"]
    (old / "model.json").write_text(json.dumps(card))
    slide = write_slide(tmp_path / "dark.tiff", scene(17, (100, 90, 180)))
    outs = (pgcidl.predict(run, slide, tmp_path / f"by-{run.name}").out for run in (old, trained))
    first, newest = (json_of(out / "slides/dark/slide.json")["tiles"] for out in outs)
    assert first < newest == 48


@pytest.mark.parametrize(
    ("number", "inked"), [(3, 3288), (19, 2621), (67, 1781), (99, 1670), (211, 2087), (307, 1943)]
)
def test_real_pens_of_each_colour_are_found(number, inked):
    """`inked` is the number of tiles that the colour alone marks."""
    found = tiled(shared_file(f"pen/thumbnail_{number:05}.jpg"), 16, Tiling(96, 96))
    assert found.count("ink") == pytest.approx(inked, rel=0.05)
