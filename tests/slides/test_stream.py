"""Reading the tiles of slides and of tile folders."""

import dataclasses
import hashlib

import numpy as np
import pytest
from PIL import Image
from slides.helpers import (
    IMAGE,
    TILING,
    TISSUE,
    cells,
    cells_of,
    pixels,
    tiled,
)
from support import (
    LESION,
    SIDE,
    STROMA,
    damage_tiles,
    write_slide,
)

from pgcidl._errors import SlideError
from pgcidl._units import Tiling
from pgcidl.slides.reader import SlideReader
from pgcidl.slides.stream import among, stain_of, tile_batches, undamaged
from pgcidl.slides.tiling import tile_folder


@pytest.mark.parametrize(("batch_size", "workers"), [(1, 1), (7, 3), (100, 2)])
def test_tiles_are_the_tissues_own_pixels_in_the_order_of_the_coords(tmp_path, batch_size, workers):
    slide = tiled(write_slide(tmp_path / "a.tiff", IMAGE))
    assert slide.coords.tolist() == TISSUE
    wanted = [IMAGE[y : y + SIDE, x : x + SIDE] for x, y in TISSUE]
    np.testing.assert_array_equal(pixels(slide, batch_size, workers), wanted)


def test_rows_of_joined_slides_are_split_by_slide(tmp_path):
    tiles = tiled(write_slide(tmp_path / "a.tiff", IMAGE)).tiles
    parts = among([tiles[:3], tiles[10:12], tiles[20:24]], np.array([0, 2, 5, 8]))
    assert [(part.coords.tolist(), place) for part, place in parts] == [
        ([TISSUE[0], TISSUE[2]], slice(0, 2)),
        ([TISSUE[20], TISSUE[23]], slice(2, 4)),
    ]


def test_a_stain_normalisation_reaches_the_pixels(tmp_path):
    slide = tiled(write_slide(tmp_path / "a.tiff", IMAGE))
    stain = stain_of(slide.tiles, "reinhard")
    normalised = pixels(dataclasses.replace(slide, stain=stain))
    np.testing.assert_array_equal(normalised, stain(pixels(slide)))
    assert not np.array_equal(normalised, pixels(slide))


def test_unreadable_tiles_are_dropped_until_with_earlier_losses_they_are_too_many(tmp_path):
    tiles = tiled(path := write_slide(tmp_path / "a.tiff", IMAGE)).tiles
    damage_tiles(path, 0, [6])  # from (64, 64) to (128, 128)
    left = undamaged(tiles, lost_before=12)
    assert cells_of(tiles) - cells_of(left) == cells(2, 2, 4, 4)
    with pytest.raises(SlideError, match="in 17 of 61 tiles"):
        undamaged(tiles, lost_before=13)


def test_only_one_batch_for_each_worker_is_read_ahead(tmp_path, monkeypatch):
    tiles, boxes, read = tiled(write_slide(tmp_path / "a.tiff", IMAGE)).tiles, [], SlideReader.read
    monkeypatch.setattr(SlideReader, "read", lambda *args: boxes.append(args[1]) or read(*args))
    batches = tile_batches(tiles, batch_size=4, workers=2)
    next(batches)
    batches.close()
    assert len(boxes) == 12


def test_images_are_tiles_in_the_order_of_their_names_and_a_cut_one_is_padded(tmp_path):
    Image.new("RGB", (32, 32), LESION).save(tmp_path / "b.png")
    Image.new("RGB", (16, 16), STROMA).save(tmp_path / "a.png")
    (tmp_path / "notes.txt").touch()
    folder = tile_folder(tmp_path, Tiling(None, 32))
    assert (folder.coords.tolist(), folder.side_px) == ([[0, 0], [1, 0]], 32)
    assert folder.layers["kept"].tolist() == [[True, True]]
    assert folder.tiles.cells is None
    assert folder.sha256 == hashlib.sha256(b"None32\xc0").hexdigest()
    cut, whole = pixels(folder)
    assert (whole == LESION).all() and (cut[:16, :16] == STROMA).all() and (cut[16:] == 255).all()


def test_a_folder_fails_only_if_no_image_opens(tmp_path):
    (tmp_path / "a.png").write_text("junk")
    with pytest.raises(SlideError, match="its images cannot be opened"):
        tile_folder(tmp_path, TILING)
    Image.new("RGB", (20, 20)).save(tmp_path / "b.png")
    assert tile_folder(tmp_path, TILING).side_px == 20
