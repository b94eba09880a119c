import io
import zipfile

import numpy as np
import pytest
from PIL import Image
from slides.helpers import (
    TILE,
    box,
    canvas,
    cells,
    cells_of,
    tiled,
    tiled_canvas,
)
from support import (
    GLASS,
    STROMA,
    shared_file,
    write_slide,
)

from pgcidl._errors import SlideError
from pgcidl._units import Tiling
from pgcidl.slides.reader import SlideReader


@pytest.mark.parametrize("glass", [GLASS, (255,) * 3, (205, 208, 218), (238, 230, 215)])
@pytest.mark.parametrize(
    "absorbed",
    [(0.02, 0.08, 0.03), (0.25, 0.22, 0.12), (0.3, 0.5, 0.65), (0.7, 0.85, 0.55)],
    ids=["faded eosin", "haematoxylin alone", "DAB", "lymphocytes"],
)
def test_every_stain_is_found_on_every_glass(tmp_path, glass, absorbed):
    image, draw = canvas(glass)
    draw.rectangle(box(3, 4, 11, 9), tuple(np.rint(glass * (1 - np.array(absorbed))).astype(int)))
    assert cells_of(tiled_canvas(tmp_path, image)) == cells(3, 4, 11, 9)


def test_fat_is_kept_and_the_hole_of_a_ring_is_not(tmp_path):
    image, draw = canvas()
    draw.rectangle(box(1, 1, 8, 8), STROMA)
    draw.rectangle(box(3, 3, 6, 6), GLASS)
    for x, y in cells(0, 0, 8, 10):  # cells of 96 µm with walls of 4
        corner = np.array([10 * TILE + x * TILE, 3 * TILE + y * TILE])
        draw.ellipse([*corner, *(corner + TILE - 1)], outline=(228, 190, 215))
    assert cells_of(tiled_canvas(tmp_path, image)) == cells(1, 1, 8, 8) - cells(3, 3, 6, 6) | cells(
        10, 3, 18, 13
    )


def test_tiny_fragments_are_kept_and_dust_and_shadows_are_not(tmp_path):
    image, draw = canvas()
    draw.rectangle(box(0, 12, 20, 16), (215, 215, 215))
    for x, y in np.random.default_rng(0).integers(0, 380, (30, 2)).tolist():
        draw.rectangle((x, y, x + 1, y + 1), (150, 130, 150))
    corners = [(1, 1), (6, 2), (12, 1), (16, 5), (3, 8), (9, 7)]
    for x, y in corners:
        draw.rectangle(box(x, y, x + 3, y + 3), STROMA)  # 0.3 mm
    assert cells_of(tiled_canvas(tmp_path, image)) == set().union(
        *(cells(x, y, x + 3, y + 3) for x, y in corners)
    )


@pytest.mark.parametrize(
    ("colour", "grain"),
    [(STROMA, 0), ((236, 218, 230), 5), ((200, 200, 200), 20)],
    ids=["eosin", "faded eosin", "grey"],
)
def test_a_slide_that_is_all_tissue_keeps_every_tile(tmp_path, colour, grain):
    """A pale colour without any texture would be tinted glass."""
    texture = np.random.default_rng(0).normal(0, grain, (128, 160, 1)).repeat(3, 0).repeat(3, 1)
    image = Image.fromarray((colour + texture).clip(0, 255).astype(np.uint8))
    assert len(tiled_canvas(tmp_path, image)) == 20 * 16


@pytest.mark.parametrize("colour", [(228, 150, 150), (130, 190, 200), (110, 70, 160)])
def test_single_cells_are_kept(tmp_path, colour):
    image, draw = canvas()
    draw.rectangle(box(1, 1, 5, 5), STROMA)
    lone = {(x, y) for x in range(7, 20, 3) for y in range(1, 16, 3)}
    for x, y in lone:
        draw.circle(((x + 0.5) * TILE, (y + 0.5) * TILE), 3, colour)  # 28 µm across
    assert cells_of(tiled_canvas(tmp_path, image)) == cells(1, 1, 5, 5) | lone


@pytest.mark.parametrize(
    "cast", [(1, 0.9, 0.7), (0.78, 0.9, 1), (0.8, 1, 0.85), (1, 0.88, 0.94), (0.5, 0.5, 0.5), None]
)
def test_the_tissue_is_the_same_whatever_the_glass(tmp_path, cast):
    with SlideReader(shared_file("slides/cmu-1-small-region.svs")) as reader:
        skin = reader.thumbnail(1483)  # at 1 µm/px

    def found_in(image):
        path = write_slide(tmp_path / "a.tiff", image.astype(np.uint8))
        return cells_of(tiled(path, 1, Tiling(96, 96)))

    changed = skin * cast if cast else skin * (skin.min(2, keepdims=True) <= 225)
    usual = found_in(skin)
    assert len(usual ^ found_in(changed)) <= len(usual) / 10


@pytest.mark.parametrize(
    "colour", [(240, 232, 195), (255, 238, 250)], ids=["old mounting medium", "JPEG smear"]
)
def test_tinted_glass_is_not_tissue_and_a_small_hole_is(tmp_path, colour):
    image, draw = canvas()
    draw.rectangle(box(1, 1, 8, 8), STROMA)
    draw.rectangle(box(4, 4, 5, 5), GLASS)
    draw.rectangle(box(12, 2, 16, 6), colour)
    assert cells_of(tiled_canvas(tmp_path, image)) == cells(1, 1, 8, 8)


def test_a_tile_is_kept_if_a_quarter_of_it_is_tissue(tmp_path):
    image = np.full((256, 320, 3), GLASS, np.uint8)
    image[64:192, 64 - 8 : 192 + 4] = STROMA  # a quarter of column 1, and an eighth of column 6
    assert cells_of(tiled(write_slide(tmp_path / "a.tiff", image))) == cells(1, 2, 6, 6)


@pytest.mark.parametrize(("kind", "share"), [("ADIPOSE", 0.9), ("LYMPHO", 1), ("DEBRIS", 0.97)])
def test_a_mosaic_of_real_tissue_is_kept(tmp_path, kind, share):
    image = Image.new("RGB", (1500, 1500), GLASS)
    with zipfile.ZipFile(shared_file("tiles/kather2016.zip")) as archive:
        names = sorted(name for name in archive.namelist() if kind in name)[::9]
        for name, (x, y) in zip(names, sorted(cells(1, 1, 9, 9)), strict=False):
            image.paste(Image.open(io.BytesIO(archive.read(name))), (150 * x, 150 * y))
    found = cells_of(
        tiled(write_slide(tmp_path / "a.tiff", np.asarray(image)), 0.495, Tiling(74.25, 96))
    )
    assert found <= cells(1, 1, 9, 9)
    assert len(found) >= share * 64


def test_the_pale_fragments_of_a_real_slide_are_found_and_little_else():
    found = cells_of(tiled(shared_file("slides/1065626.svs"), 0.5026, Tiling(96, 96)))
    # Model-labelled. The last is a crumb of stained debris.
    centres = {(15, 9), (25, 33), (28, 34), (22, 36), (38, 37), (42, 38), (6, 22)}
    assert centres <= found
    assert all(min(max(abs(x - a), abs(y - b)) for a, b in centres) <= 3 for x, y in found)


@pytest.mark.parametrize("side", [96, 192, 384])
def test_neither_shade_of_a_real_slides_glass_is_tissue(side):
    path = shared_file("slides/tcga-cr-7395-01a-01-ts1.svs")
    found = cells_of(tiled(path, 96 / side, Tiling(96, 96)))
    columns, rows = 4443 // side, 3567 // side
    with SlideReader(path) as reader:
        pixels, _ = reader.read_reduced((columns * side, rows * side), (columns * 24, rows * 24))
    is_pink = pixels[..., 0].astype(int) - pixels[..., 1] > 20
    stained = is_pink.reshape(rows, 24, columns, 24).mean((1, 3))
    assert all(stained[y, x] > 0 for x, y in found)
    assert {(x, y) for y, x in np.argwhere(stained > 0.4).tolist()} <= found


def test_a_real_slides_tiles_hold_its_stained_pixels():
    path = shared_file("slides/cmu-1-small-region.svs")
    slide = tiled(path, 0.499, Tiling(96, 96))
    with SlideReader(path) as reader:
        whole = reader.read((0, 0, 2220, 2967), (2220, 2967)).astype(int)
    stained = whole[..., 0] - whole[..., 1] > 25
    inside = [stained[y : y + 192, x : x + 192].sum() for x, y in slide.coords]
    assert sum(inside) > 0.9 * stained.sum()
    is_dark = whole[..., 1] < 200  # a crumb at the edge is blue
    assert min(is_dark[y : y + 192, x : x + 192].mean() for x, y in slide.coords) > 0.02


@pytest.mark.parametrize("colour", [(31, 23, 90), (80, 30, 12)], ids=["haematoxylin", "DAB"])
def test_a_field_full_of_a_dense_stain_is_no_fluorescence_but_spots_on_black_are(tmp_path, colour):
    assert len(tiled_canvas(tmp_path, canvas(colour)[0])) == 20 * 16
    image, draw = canvas((3, 3, 3))
    draw.rectangle(box(0, 0, 10, 16), colour)
    with pytest.raises(SlideError, match="mostly black"):
        tiled_canvas(tmp_path, image)
