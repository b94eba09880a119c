"""Glass of any colour, red pen, blur, folds and damage, mostly on a real section."""

import json
import shutil

import numpy as np
import pytest
import shapely
from PIL import Image, ImageDraw, ImageFilter
from slides.helpers import (
    box,
    canvas,
    cells,
    cells_of,
    marked,
    tiled,
    tiled_canvas,
)
from support import (
    STROMA,
    damage_tiles,
    json_of,
    rows_of,
    scene,
    shared_file,
    write_slide,
)

import pgcidl
from pgcidl._errors import SlideError
from pgcidl._units import Tiling
from pgcidl.slides.reader import SlideReader

RED = (205, 35, 60)


def tiling(**options):
    return Tiling(96, 96, **options)


@pytest.fixture(scope="module")
def skin():
    """At 1 µm/px."""
    with SlideReader(shared_file("slides/cmu-1-small-region.svs")) as reader:
        return reader.thumbnail(1483)


def tiles_of(folder, pixels, mpp=1, **options):
    return tiled(
        write_slide(folder / "a.tiff", np.asarray(pixels, np.uint8), mpp), mpp, tiling(**options)
    )


@pytest.mark.parametrize(
    "cast", [(1, 0.9, 0.7), (0.78, 0.9, 1), (0.8, 1, 0.85), (1, 0.88, 0.94), None]
)
def test_the_tissue_is_the_same_whatever_the_glass(tmp_path, skin, cast):
    changed = skin * cast if cast else skin * (skin.min(2, keepdims=True) <= 225)
    usual, found = (cells_of(tiles_of(tmp_path, image)) for image in (skin, changed))
    assert len(usual ^ found) <= len(usual) / 10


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
    blood = cells_of(tiles_of(tmp_path, image, 16))
    assert blood == cells(10, 10, 90, 57)
    draw.ellipse((280, 100, 500, 320), outline=RED, width=24)
    found = tiles_of(tmp_path, image, 16)
    assert cells(10, 10, 44, 57) <= cells_of(found)
    assert (65, 18) not in cells_of(found) and (65, 35) in cells_of(found)
    assert found.left_out["ink"].share == pytest.approx(1 - len(found) / len(blood), abs=0.01)


@pytest.mark.parametrize("name", ["pen_green", "pen_red"])
def test_real_ink_is_left_out(name):
    found = tiled(shared_file(f"pen/{name}.png"), 16, tiling())
    kept = found.layers["kept"].repeat(6, 0).repeat(6, 1)
    ink = np.asarray(Image.open(shared_file(f"pen/{name}_mask.png")))[: len(kept), : kept.shape[1]]
    assert kept[ink].mean() < 0.05


def test_smears_on_the_glass_are_no_tissue():
    kept = tiled(shared_file("pen/pen_red.png"), 16, tiling()).layers["kept"]
    assert kept[156:].mean() < 0.01 and kept[30:120, 40:110].mean() > 0.99


def test_real_blood_stays():
    assert (
        tiled(shared_file("pen/thumbnail_00099.jpg"), 16, tiling())
        .layers["kept"][20:32, 68:78]
        .mean()
        > 0.95
    )


def test_only_the_blurred_half_is_left_out_unless_it_is_kept(tmp_path, skin):
    soft = np.asarray(Image.fromarray(skin).filter(ImageFilter.GaussianBlur(4)))
    half = np.vstack([skin[:768], soft[768:]])
    found, every = (tiles_of(tmp_path, half, keep_blur=keep) for keep in (False, True))
    assert cells_of(found) == {(x, y) for x, y in cells_of(every) if y < 8}
    assert found.left_out["blur"].share == pytest.approx(1 - len(found) / len(every), abs=1e-4)
    assert "lose over 25%" in found.notices[0].text
    assert len(tiles_of(tmp_path, half, filters=1)) == len(every)
    with pytest.raises(SlideError, match="--keep-blur"):
        tiles_of(tmp_path, soft[:1400])


def test_a_doubled_streak_is_a_fold_and_a_band_of_nuclei_is_not(tmp_path):
    def with_streak(colour, **options):
        image, draw = canvas()
        draw.rectangle(box(1, 1, 19, 15), STROMA)
        draw.rectangle(box(2, 7, 18, 8), colour)
        return cells(1, 1, 19, 15) - cells_of(tiled_canvas(tmp_path, image, **options))

    doubled = tuple(value**2 // 244 for value in STROMA)
    assert with_streak(doubled) == cells(2, 7, 18, 8)
    assert not with_streak(doubled, keep_folds=True) and not with_streak((90, 60, 150))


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


def damaged_slide(folder, file_tiles):
    """The file has 4 × 5 tiles, each of which covers 2 × 2 of the grid's."""
    path = write_slide(folder / "a.tiff", scene(), factors=(1,))
    damage_tiles(path, 0, file_tiles)
    return path


def test_damaged_tiles_are_left_out_and_counted_even_on_glass(tmp_path):
    slide = tiled(damaged_slide(tmp_path, [0]))
    assert (marked(slide.layers["damage"]), slide.damaged) == (cells(0, 0, 2, 2), 4)
    assert cells_of(slide) == cells(1, 1, 9, 7) - {(1, 1)}


def test_with_a_mask_only_damage_inside_it_counts(tmp_path):
    (mask := tmp_path / "a.json").write_text(shapely.to_geojson(shapely.box(32, 32, 288, 224)))
    slide = tiled(damaged_slide(tmp_path, [0]), mask=mask)
    assert (slide.damaged, len(slide)) == (1, 47)


@pytest.mark.parametrize(
    ("file_tiles", "message"),
    [([6, 7, 8, 11, 12], "in 20 of 48 tiles"), (slice(None), "wherever it may have tissue")],
)
def test_too_much_damage_fails_the_slide(tmp_path, file_tiles, message):
    with pytest.raises(SlideError, match=message) as raised:
        tiled(damaged_slide(tmp_path, file_tiles))
    assert raised.value.status == "corrupt"
