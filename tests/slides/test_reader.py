import numpy as np
import openslide
import pytest
from support import LESION, damage_first_level, scene, write_slide

from pgcidl._errors import SlideError
from pgcidl.slides.reader import SlideReader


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


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("junk.svs", "cut off, damaged, or not a slide"),
        ("alone.mrxs", "needs its data folder, alone"),
        ("other.vsi", "does not read .vsi slides"),
    ],
)
def test_a_file_that_cannot_be_opened_is_named_with_the_cause(tmp_path, name, message):
    (tmp_path / name).write_text("not a slide")
    with pytest.raises(SlideError, match=f"{name}.*{message}"):
        SlideReader(tmp_path / name)


def test_damaged_pixels_are_a_slide_error(tmp_path):
    damage_first_level(write_slide(tmp_path / "a.tiff", scene()))
    with SlideReader(tmp_path / "a.tiff") as reader, pytest.raises(SlideError, match="damaged"):
        reader.read((0, 0, 32, 32), (32, 32))
