"""Reading regions, and finding a slide's scale."""

import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image
from support import (
    LESION,
    damage_first_level,
    damage_tiles,
    scene,
    write_slide,
)

from pgcidl._errors import SlideError
from pgcidl.slides.reader import SlideReader, check_damage, resolve_mpp


@pytest.fixture
def regions_read(monkeypatch):
    regions, read_region = [], openslide.OpenSlide.read_region

    def recording(self, location, level, size):
        regions.append((level, size))
        return read_region(self, location, level, size)

    monkeypatch.setattr(openslide.OpenSlide, "read_region", recording)
    return regions


def test_an_overview_of_a_slide_without_a_pyramid_is_read_in_blocks(tmp_path, regions_read):
    small = scene(0, LESION)[::32, ::32]
    path = write_slide(tmp_path / "a.tiff", small.repeat(300, 0).repeat(300, 1), factors=(1,))
    with SlideReader(path) as reader:
        overview = reader.thumbnail(100)
    assert max(max(size) for _, size in regions_read) <= 2050
    np.testing.assert_allclose(overview[5::10, 5::10], small, atol=1)


def test_a_level_a_little_coarser_than_asked_for_still_serves(tmp_path, regions_read):
    with SlideReader(write_slide(tmp_path / "a.tiff", scene())) as reader:
        reader._pyramid.factors = (1.0, 4.004)
        reader.read((0, 0, 128, 128), (32, 32))
        reader.read((0, 0, 96, 96), (32, 32))
    assert [level for level, _ in regions_read] == [1, 0]


def test_unscanned_areas_are_white_and_not_black(tmp_path):
    with SlideReader(write_slide(tmp_path / "a.tiff", scene())) as reader:
        assert (reader.read((1000, 1000, 1032, 1032), (32, 32)) == 255).all()


def test_damaged_pixels_are_a_slide_error(tmp_path):
    damage_first_level(write_slide(tmp_path / "a.tiff", scene()))
    with SlideReader(tmp_path / "a.tiff") as reader, pytest.raises(SlideError, match="damaged"):
        reader.read((0, 0, 32, 32), (32, 32))


def test_coordinates_on_a_level_of_factor_4_004_use_the_true_factor(tmp_path):
    image = np.full((1001, 4004, 3), 240, np.uint8)
    image[400:600, 3800:3900] = 0
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(image, tile=(256, 256), metadata=None)
        small = np.asarray(Image.fromarray(image).resize((1000, 250), Image.Resampling.BOX))
        file.write(small // 2, tile=(256, 256), subfiletype=1, metadata=None)
    with SlideReader(tmp_path / "a.tif") as reader:
        row = reader.read((3700, 480, 3988, 512), (72, 8))[4, :, 0]
    assert row[0] == 120
    assert np.flatnonzero(row < 60).tolist() == list(range(25, 50))


def test_damage_to_a_coarse_level_is_made_up_from_a_finer_one(tmp_path):
    damage_tiles(path := write_slide(tmp_path / "a.tiff", scene()), 1, [0])
    with SlideReader(path) as reader:
        image, lost = reader.read_reduced((320, 256), (80, 64))
    assert not lost.any()
    np.testing.assert_allclose(image[4::8, 4::8], scene()[16::32, 16::32], atol=1)


@pytest.mark.parametrize(("allowed", "whole"), [(50, 1000), (16, 100), (4, 12)])
def test_a_slide_may_lose_5_percent_or_16_tiles_up_to_a_third(allowed, whole):
    check_damage("a.svs", allowed, whole)
    with pytest.raises(SlideError, match=r"a\.svs has damaged"):
        check_damage("a.svs", allowed + 1, whole)


def test_a_reduced_area_starts_at_its_corner(tmp_path):
    with SlideReader(write_slide(tmp_path / "a.tiff", scene())) as reader:
        image, _ = reader.read_reduced((128, 64), (32, 16), corner=(96, 32))
    np.testing.assert_array_equal(image, scene()[32:96:4, 96:224:4])


PRINT = (352.8, 352.8)


@pytest.mark.parametrize(
    ("stated", "column", "flag", "wanted"),
    [
        ((0.5, 0.5), None, None, 0.5),
        ((0.5, 0.5), None, 0.25, 0.5),
        ((0.5, 0.5), 0.3, 0.25, 0.3),
        ((0.5, 0.5078125), None, None, 0.50390625),
        (None, None, 0.25, 0.25),
        (PRINT, None, 0.25, 0.25),
        ((0.5, 0.25), 0.3, None, 0.3),
    ],
)
def test_the_column_beats_the_file_and_the_flag_only_fills_gaps(stated, column, flag, wanted):
    assert resolve_mpp("a.svs", stated, column, flag) == wanted


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        (None, "does not state its µm/px. Give the true value with --slide-mpp"),
        (PRINT, "352.8 µm/px, which is a print resolution"),
        ((0.005, 0.005), "finer than any light microscope"),
        ((0.5, 0.25), "0.5 µm/px across and 0.25 down"),
    ],
)
def test_a_scale_is_never_guessed(stated, message):
    with pytest.raises(SlideError, match=message):
        resolve_mpp("a.svs", stated, None, None)
