import numpy as np
import pytest
import shapely
from PIL import Image
from slides.helpers import (
    TILING,
    cells,
    cells_of,
    marked,
    tiled,
)
from support import (
    SIDE,
    damage_tiles,
    scene,
    write_slide,
)

from pgcidl._errors import SlideError
from pgcidl._notices import Notice
from pgcidl.slides.filters.mask import find_masks
from pgcidl.slides.reader import SlideReader
from pgcidl.slides.tiling import tile_slide

GLASS_NOTICE = Notice(
    "mask_on_glass",
    "Slides whose mask covers mostly glass",
    "In a mask, tissue must be white on black.",
)


def outline(folder, *corners):
    """A mask over a box of tiles."""
    (folder / "a.geojson").write_text(shapely.to_geojson(shapely.box(*np.multiply(corners, SIDE))))
    return folder / "a.geojson"


@pytest.mark.parametrize("kind", ["outline", "ones.png", "noisy.jpg", "transparent.png"])
def test_a_mask_replaces_the_detector_and_the_search_for_ink(tmp_path, kind):
    image = np.pad(scene(), ((0, 28), (0, 28), (0, 0)), "edge")  # the grid stops short of the edge
    image[64:96, 100:300] = 30, 130, 70
    inside = np.zeros((71, 87), np.uint8)
    inside[:48, 48:72] = 1
    masks = {
        "ones.png": inside,
        "noisy.jpg": 20 + 200 * inside,
        "transparent.png": np.dstack([255 + 0 * inside] * 3 + [255 * inside]),
    }
    if kind in masks:
        Image.fromarray(masks[kind]).save(mask := tmp_path / kind)
    else:
        mask = outline(tmp_path, 6, 0, 9, 6)
    slide = tiled(write_slide(tmp_path / "a.tiff", image), mask=mask)
    assert cells_of(slide) == marked(slide.layers["mask"]) == cells(6, 0, 9, 6)
    assert not slide.notices


@pytest.mark.parametrize(("right", "notices"), [(2, ()), (1, (GLASS_NOTICE,))], ids=["half", "all"])
def test_a_mask_over_more_glass_than_tissue_is_reported(tmp_path, right, notices):
    path = write_slide(tmp_path / "a.tiff", scene())
    assert tiled(path, mask=outline(tmp_path, 0, 1, right, 7)).notices == notices


def test_damaged_tiles_do_not_count_as_glass(tmp_path):
    path = write_slide(tmp_path / "a.tiff", scene(), factors=(1,))
    damage_tiles(path, 0, [6])
    slide = tiled(path, mask=outline(tmp_path, 0, 0, 4, 4))  # 7 of glass, 5 of tissue, 4 damaged
    assert slide.notices == (GLASS_NOTICE,)
    assert not tiled(path, mask=outline(tmp_path, 0, 0, 5, 5)).notices  # 9, 12 and 4


def test_a_mask_that_does_not_fit_or_open_fails_its_slide(tmp_path):
    path = write_slide(tmp_path / "a.tiff", scene())
    Image.new("1", (64, 80), 1).save(tmp_path / "turned.png")
    for name in ("junk.png", "junk.xml"):
        (tmp_path / name).write_text("junk")
    problems = {
        tmp_path / "turned.png": "not the shape of its slide",
        tmp_path / "junk.png": "cannot be read",
        tmp_path / "junk.xml": "is damaged",
        outline(tmp_path, 6, 0, 16, 8): "lies mostly outside",
    }
    for mask, problem in problems.items():
        with pytest.raises(SlideError, match=problem) as raised:
            tiled(path, mask=mask)
        assert raised.value.status == "bad_mask"


def test_masks_may_lie_among_the_slides(tmp_path):
    for name in ("a.png", "a_mask.png", "b.png"):
        (tmp_path / name).touch()
    slides = {name: tmp_path / f"{name}.png" for name in "ab"}
    assert find_masks(tmp_path, slides) == {"a": tmp_path / "a_mask.png"}


def test_a_qupath_outline_counts_from_the_scanned_bounds(tmp_path):
    with SlideReader(write_slide(tmp_path / "a.tiff", scene())) as reader:
        reader.bounds_origin = 2 * SIDE, SIDE
        slide = tile_slide(reader, 1.0, TILING, outline(tmp_path, 0, 0, 3, 3))
    assert cells_of(slide) == cells(2, 1, 5, 4)
