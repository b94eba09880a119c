import numpy as np
import pytest
from PIL import Image, ImageDraw
from slides.helpers import (
    TILE,
    box,
    canvas,
    cells,
    cells_of,
    marked,
    tiled_canvas,
)
from support import (
    STROMA,
)

from pgcidl._notices import Notice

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


def test_a_blue_stain_is_reported_as_ink_and_can_be_kept(tmp_path):
    image, draw = canvas()
    draw.rectangle(box(2, 2, 6, 6), STROMA)
    draw.rectangle(box(8, 2, 12, 6), (60, 120, 200))
    slide, whole = (tiled_canvas(tmp_path, image, keep_ink=keep) for keep in (False, True))
    assert cells_of(slide) == marked(slide.layers["tissue"]) == cells(2, 2, 6, 6)
    assert marked(slide.layers["ink"]) == cells(7, 1, 13, 7)  # with a margin
    assert slide.notices == (
        Notice(
            "pen",
            "Slides whose pen marks are left out",
            "If that is the stain itself, use --keep-ink.",
        ),
    )
    assert cells_of(whole) == cells(2, 2, 6, 6) | cells(8, 2, 12, 6)
    assert not whole.notices


def test_a_speck_of_pigment_is_neither_a_mark_nor_tissue(tmp_path):
    image, draw = canvas()
    draw.rectangle(box(2, 2, 8, 8), STROMA)
    draw.rectangle((100, 100, 115, 115), PENS["black"])  # 64 µm
    draw.rectangle((290, 290, 309, 309), PENS["green"])  # most of a tile of glass
    slide = tiled_canvas(tmp_path, image)
    assert (cells_of(slide), slide.notices) == (cells(2, 2, 8, 8), ())


def test_greenish_glass_is_not_ink(tmp_path):
    image, draw = canvas((222, 240, 232))
    draw.rectangle(box(2, 2, 8, 8), STROMA)
    slide = tiled_canvas(tmp_path, image)
    assert (cells_of(slide), slide.notices) == (cells(2, 2, 8, 8), ())
