import numpy as np
import pytest
from support import GLASS, LESION, SIDE, scene, shared_file, write_slide

import pgcidl
from pgcidl._errors import SlideError
from pgcidl._units import Tiling
from pgcidl.slides.reader import SlideReader
from pgcidl.slides.stream import tile_batches
from pgcidl.slides.tiling import tile_slide

TILING = Tiling(float(SIDE), SIDE)
TISSUE = [[x * SIDE, y * SIDE] for y in range(1, 7) for x in range(1, 9)]


def tiled(path, mpp=1.0, tiling=TILING):
    with SlideReader(path) as reader:
        return tile_slide(reader, mpp, tiling)


def pixels(slide, batch_size=7, workers=2):
    return np.concatenate(list(tile_batches(slide.tiles, batch_size, workers)))


@pytest.mark.parametrize(("batch_size", "workers"), [(1, 1), (7, 3), (100, 2)])
def test_tiles_are_the_tissues_own_pixels_in_the_order_of_the_coords(tmp_path, batch_size, workers):
    image = scene(0, LESION) - np.random.default_rng(0).integers(0, 4, (256, 320, 1), np.uint8)
    slide = tiled(write_slide(tmp_path / "a.tiff", image))
    assert slide.coords.tolist() == TISSUE
    wanted = [image[y : y + SIDE, x : x + SIDE] for x, y in TISSUE]
    np.testing.assert_array_equal(pixels(slide, batch_size, workers), wanted)


@pytest.mark.parametrize(("zoom", "factors"), [(2, (1, 2, 8)), (2, (1, 4)), (4, (1, 4)), (3, (1,))])
def test_one_scene_at_two_scales_gives_the_same_tiles(tmp_path, zoom, factors):
    image = scene(0, LESION)
    coarse = tiled(write_slide(tmp_path / "coarse.tiff", image))
    enlarged = image.repeat(zoom, 0).repeat(zoom, 1)
    fine = tiled(write_slide(tmp_path / "fine.tiff", enlarged, 1 / zoom, factors), 1 / zoom)
    np.testing.assert_array_equal(fine.coords, coarse.coords * zoom)
    np.testing.assert_allclose(pixels(fine), pixels(coarse), atol=1)


@pytest.mark.parametrize(
    ("tissue", "glass"),
    [((236, 218, 230), GLASS), ((230, 160, 200), (226, 226, 226)), (LESION, (250, 244, 232))],
    ids=["faded stain", "grey glass", "tinted glass"],
)
def test_tissue_is_told_from_glass(tmp_path, tissue, glass):
    image = np.full((256, 320, 3), glass, np.uint8)
    image[SIDE : 7 * SIDE, SIDE : 9 * SIDE] = tissue
    assert tiled(write_slide(tmp_path / "a.tiff", image)).coords.tolist() == TISSUE


def test_a_slide_that_is_all_tissue_keeps_every_tile(tmp_path):
    assert len(tiled(write_slide(tmp_path / "a.tiff", scene()[SIDE:-SIDE, SIDE:-SIDE]))) == 48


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
        reader.read = None
        with pytest.raises(SlideError, match="the limit is 4,000,000"):
            tile_slide(reader, 1.0, TILING)


def test_a_real_slides_tiles_hold_its_stained_pixels():
    path = shared_file("slides/cmu-1-small-region.svs")
    slide = tiled(path, 0.499, Tiling(96, 96))
    with SlideReader(path) as reader:
        whole = reader.read((0, 0, 2220, 2967), (2220, 2967)).astype(int)
    stained = whole[..., 0] - whole[..., 1] > 25
    inside = [stained[y : y + 192, x : x + 192].sum() for x, y in slide.coords]
    assert sum(inside) > 0.9 * stained.sum()
    assert min(inside) > 0.02 * 192**2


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
