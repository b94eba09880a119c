import numpy as np
import pytest
from slides.helpers import (
    TILING,
    box,
    canvas,
    cells,
    cells_of,
    marked,
    pixels,
    tiled,
    tiled_canvas,
)
from support import (
    GLASS,
    LESION,
    SIDE,
    STROMA,
    scene,
    shared_file,
    write_slide,
)

import pgcidl
from pgcidl._errors import SlideError
from pgcidl._notices import Notice
from pgcidl._units import NEWEST_FILTERS, Tiling
from pgcidl.slides.reader import SlideReader
from pgcidl.slides.tiling import _FILTERS, tile_slide


@pytest.mark.parametrize(("zoom", "factors"), [(2, (1, 2, 8)), (2, (1, 4)), (4, (1, 4)), (3, (1,))])
def test_one_scene_at_two_scales_gives_the_same_tiles(tmp_path, zoom, factors):
    image = scene(0, LESION)
    coarse = tiled(write_slide(tmp_path / "coarse.tiff", image))
    enlarged = image.repeat(zoom, 0).repeat(zoom, 1)
    fine = tiled(write_slide(tmp_path / "fine.tiff", enlarged, 1 / zoom, factors), 1 / zoom)
    np.testing.assert_array_equal(fine.coords, coarse.coords * zoom)
    np.testing.assert_allclose(pixels(fine), pixels(coarse), atol=1)


@pytest.mark.parametrize(
    ("colour", "tile_um", "status"),
    [
        (GLASS, 32, "no_tissue"),
        ((0, 20, 0), 32, "not_brightfield"),
        (LESION, 500, "too_small"),
        (LESION, 2, "too_coarse"),
    ],
)
def test_a_slide_without_tiles_says_why(tmp_path, colour, tile_um, status):
    path = write_slide(tmp_path / "a.tiff", np.full((256, 320, 3), colour, np.uint8))
    with pytest.raises(SlideError, match=r"a\.tiff") as raised:
        tiled(path, tiling=Tiling(tile_um, SIDE))
    assert raised.value.status == status


def test_a_grid_past_the_limit_is_refused_before_any_pixel_is_read(tmp_path):
    with SlideReader(write_slide(tmp_path / "a.tiff", scene())) as reader:
        reader.width_px = reader.height_px = 10**6
        reader.read_reduced = None
        with pytest.raises(SlideError, match="the limit is 4,000,000"):
            tile_slide(reader, 1.0, TILING)


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("cmu-1-small-region.svs", "ok"),
        ("CMU-1-Small-Region.webp.tiff", "bad_scale"),
        ("sm_image.dcm", "too_small"),
        ("CMU-1-Small-Region.jpeg.tiff", "bad_scale"),
        ("tcga-cr-7395-01a-01-ts1.svs", "no_scale"),
        ("test3-TRITC 2 (560).ndpi", "not_brightfield"),
    ],
)
def test_real_slides(name, status):
    (slide,) = pgcidl.inspect(shared_file(f"slides/{name}"))["slides"]
    assert (slide["status"], slide["tiles"] > 0) == (status, status == "ok")


def leave_out_left_edge(overview):
    tiles = overview.kept.copy()
    tiles[:, 3:] = False
    overview.leave_out("left edge", tiles)
    overview.notices.append(Notice("left_edge", "Slides with a left edge", "Turn them."))


def test_one_more_filter_in_the_list_adds_a_layer_and_a_notice(tmp_path, monkeypatch):
    path = write_slide(tmp_path / "a.tiff", scene())
    before = tiled(path)
    monkeypatch.setitem(_FILTERS, NEWEST_FILTERS, (*_FILTERS[NEWEST_FILTERS], leave_out_left_edge))
    after = tiled(path)
    assert after.layers.keys() - before.layers.keys() == {"left edge"}
    assert marked(after.layers["left edge"]) == cells(1, 1, 3, 7)
    assert cells_of(after) == cells(3, 1, 9, 7)
    assert after.notices == (Notice("left_edge", "Slides with a left edge", "Turn them."),)
    assert after.sha256 != before.sha256


def test_a_small_scan_in_a_black_field_is_still_brightfield(tmp_path):
    image, draw = canvas((0, 0, 0))
    draw.rectangle(box(2, 2, 9, 9), GLASS)
    draw.rectangle(box(4, 4, 7, 7), STROMA)
    assert cells_of(tiled_canvas(tmp_path, image)) == cells(4, 4, 7, 7)
