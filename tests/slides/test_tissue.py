import io
import zipfile

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support import GLASS, STROMA, shared_file, write_slide

from pgcidl._units import Tiling
from pgcidl.slides.reader import SlideReader
from pgcidl.slides.tiling import tile_slide

# Drawn at 4 µm/px, so a tile of 96 µm is 24 pixels.
MPP, TILE = 4, 24
PENS = {
    "green": (30, 130, 70),
    "teal": (20, 120, 130),
    "blue": (30, 50, 170),
    "light blue": (110, 160, 225),
    "black": (25, 25, 30),
}


def canvas(glass=GLASS):
    image = Image.new("RGB", (20 * TILE, 16 * TILE), glass)
    return image, ImageDraw.Draw(image)


def box(left, top, right, bottom):
    return left * TILE, top * TILE, right * TILE - 1, bottom * TILE - 1


def cells(left, top, right, bottom):
    return {(x, y) for x in range(left, right) for y in range(top, bottom)}


def cells_of(path, mpp, tile_um=96, **options):
    with SlideReader(path) as reader:
        slide = tile_slide(reader, mpp, Tiling(tile_um, 96, **options))
    return set(map(tuple, (slide.coords // slide.side_px).tolist()))


@pytest.fixture
def kept(tmp_path):
    def found(image, noise=2, **options):
        pixels = np.asarray(image) + np.random.default_rng(0).normal(
            0, noise, (*image.size[::-1], 3)
        )
        path = write_slide(tmp_path / "a.tiff", pixels.clip(0, 255).astype(np.uint8), MPP)
        return cells_of(path, MPP, **options)

    return found


@pytest.mark.parametrize("glass", [GLASS, (255,) * 3, (205, 208, 218), (238, 230, 215)])
@pytest.mark.parametrize(
    "absorbed",
    [(0.02, 0.08, 0.03), (0.25, 0.22, 0.12), (0.3, 0.5, 0.65), (0.7, 0.85, 0.55)],
    ids=["faded eosin", "haematoxylin alone", "DAB", "lymphocytes"],
)
def test_every_stain_is_found_on_every_glass(kept, glass, absorbed):
    image, draw = canvas(glass)
    draw.rectangle(box(3, 4, 11, 9), tuple(np.rint(glass * (1 - np.array(absorbed))).astype(int)))
    assert kept(image) == cells(3, 4, 11, 9)


def test_fat_is_kept_and_the_hole_of_a_ring_is_not(kept):
    image, draw = canvas()
    draw.rectangle(box(1, 1, 8, 8), STROMA)
    draw.rectangle(box(3, 3, 6, 6), GLASS)
    for x, y in cells(0, 0, 8, 10):  # cells of 96 µm with walls of 4
        corner = np.array([10 * TILE + x * TILE, 3 * TILE + y * TILE])
        draw.ellipse([*corner, *(corner + TILE - 1)], outline=(228, 190, 215))
    assert kept(image) == cells(1, 1, 8, 8) - cells(3, 3, 6, 6) | cells(10, 3, 18, 13)


def test_tiny_fragments_are_kept_and_dust_and_shadows_are_not(kept):
    image, draw = canvas()
    draw.rectangle(box(0, 12, 20, 16), (215, 215, 215))
    for x, y in np.random.default_rng(0).integers(0, 380, (30, 2)).tolist():
        draw.rectangle((x, y, x + 1, y + 1), (150, 130, 150))
    corners = [(1, 1), (6, 2), (12, 1), (16, 5), (3, 8), (9, 7)]
    for x, y in corners:
        draw.rectangle(box(x, y, x + 3, y + 3), STROMA)  # 0.3 mm
    assert kept(image) == set().union(*(cells(x, y, x + 3, y + 3) for x, y in corners))


@pytest.mark.parametrize("opacity", [1, 0.75])
@pytest.mark.parametrize("width", [8, 60])
@pytest.mark.parametrize("pen", PENS)
def test_no_tile_holds_pen_and_tissue_away_from_it_stays(kept, pen, width, opacity):
    image, draw = canvas()
    draw.rectangle(box(4, 4, 16, 12), STROMA)
    mark = Image.new("L", image.size)
    ImageDraw.Draw(mark).ellipse(box(0, 0, 20, 16), outline=int(255 * opacity), width=width)
    if pen != "light blue":  # which, thinly over eosin, is the colour of haematoxylin
        ImageDraw.Draw(mark).line((0, 150, 480, 200), int(255 * opacity), 8)
    image.paste(PENS[pen], mask=mark)
    inked = np.asarray(mark).reshape(16, TILE, 20, TILE).any((1, 3))
    found = kept(image)
    assert not any(inked[y, x] for x, y in found)
    assert cells(6, 9, 14, 11) <= found <= cells(4, 4, 16, 12)


def test_a_blue_stain_can_be_kept(kept):
    image, draw = canvas()
    draw.rectangle(box(2, 2, 6, 6), STROMA)
    draw.rectangle(box(8, 2, 12, 6), (60, 120, 200))
    assert kept(image) == cells(2, 2, 6, 6)
    assert kept(image, keep_ink=True) == cells(2, 2, 6, 6) | cells(8, 2, 12, 6)


@pytest.mark.parametrize(("kind", "share"), [("ADIPOSE", 0.9), ("LYMPHO", 1), ("DEBRIS", 0.97)])
def test_a_mosaic_of_real_tissue_is_kept(tmp_path, kind, share):
    image = Image.new("RGB", (1500, 1500), GLASS)
    with zipfile.ZipFile(shared_file("tiles/kather2016.zip")) as archive:
        names = sorted(name for name in archive.namelist() if kind in name)[::9]
        for name, (x, y) in zip(names, sorted(cells(1, 1, 9, 9)), strict=False):
            image.paste(Image.open(io.BytesIO(archive.read(name))), (150 * x, 150 * y))
    found = cells_of(write_slide(tmp_path / "a.tiff", np.asarray(image)), 0.495, 74.25)
    assert found <= cells(1, 1, 9, 9)
    assert len(found) >= share * 64


def test_the_pale_fragments_of_a_real_slide_are_found_and_little_else():
    found = cells_of(shared_file("slides/1065626.svs"), 0.5026)
    centres = {(15, 9), (25, 33), (28, 34), (22, 36), (38, 37), (42, 38)}  # model-labelled
    assert centres <= found
    assert all(min(max(abs(x - a), abs(y - b)) for a, b in centres) <= 3 for x, y in found)


@pytest.mark.parametrize("side", [96, 192, 384])
def test_neither_shade_of_a_real_slides_glass_is_tissue(side):
    path = shared_file("slides/tcga-cr-7395-01a-01-ts1.svs")
    found, columns, rows = cells_of(path, 96 / side), 4443 // side, 3567 // side
    with SlideReader(path) as reader:
        pixels, _ = reader.read_reduced((columns * side, rows * side), (columns * 24, rows * 24))
    is_pink = pixels[..., 0].astype(int) - pixels[..., 1] > 20
    stained = is_pink.reshape(rows, 24, columns, 24).mean((1, 3))
    assert all(stained[y, x] > 0 for x, y in found)
    assert {(x, y) for y, x in np.argwhere(stained > 0.4).tolist()} <= found
