import json
from dataclasses import replace

import numpy as np
import pytest
import shapely
import tifffile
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
from pgcidl._units import FIRST_FILTERS, NEWEST_FILTERS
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
    image[64:96, 30:310] = 30, 130, 70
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


@pytest.mark.parametrize("filters", [FIRST_FILTERS, NEWEST_FILTERS])
@pytest.mark.parametrize("name", ["Ignore*", "Exclusion", "_2"])
def test_exclusions_alone_are_taken_from_what_the_usual_filters_keep(tmp_path, name, filters):
    image = scene().copy()
    image[64:96, 30:310] = 30, 130, 70
    path = write_slide(tmp_path / "a.tiff", image)
    tiling = replace(TILING, filters=filters)
    box = shapely.box(0, 4.5 * SIDE, 3 * SIDE, 8 * SIDE).__geo_interface__
    mask = tmp_path / "a.geojson"
    mask.write_text(json.dumps({"type": "Feature", "geometry": box, "properties": {"name": name}}))
    usual = tiled(path, tiling=tiling)
    slide = tiled(path, tiling=tiling, mask=mask)
    assert usual.count("ink")
    assert cells_of(slide) == cells_of(usual) - cells(0, 4, 3, 8) != cells_of(usual)
    assert slide.notices == usual.notices


@pytest.mark.parametrize(
    ("zooms", "options"),
    [
        ((8, 1), {"tile": (64, 64)}),
        ((8, 1), {"tile": (64, 64), "subifds": 1}),
        ((8, 4), {"tile": (64, 64)}),
        ((8,), {"tile": (48, 48)}),
        ((8,), {"rowsperstrip": 7}),
        ((8,), {"tile": (64, 64), "photometric": "rgb", "planarconfig": "separate"}),
    ],
    ids=["a step of 8", "sub-IFD", "no small level", "one level", "strips", "planes"],
)
def test_a_mask_too_large_to_decode_whole_is_read(tmp_path, monkeypatch, zooms, options):
    monkeypatch.setattr("pgcidl._images.MAX_UNTILED_PIXELS", 100_000)
    monkeypatch.setattr("pgcidl.outlines.marks.MAX_UNTILED_PIXELS", 100_000)
    monkeypatch.setattr("pgcidl.outlines.marks._MAX_MASK_PIXELS", 50_000)
    labels = np.zeros((64, 80), np.uint8)
    labels[16:32, 16:40] = 1
    with tifffile.TiffWriter(mask := tmp_path / "mask.tif") as file:
        for zoom in zooms:
            level = labels.repeat(zoom, 0).repeat(zoom, 1)
            level = np.array([level] * 3) if "planarconfig" in options else level
            file.write(level, subfiletype=int(zoom < 8), metadata=None, **options)
            options = {"tile": (64, 64)}
    slide = tiled(write_slide(tmp_path / "a.tiff", scene()), mask=mask)
    assert cells_of(slide) == cells(2, 2, 5, 4)
