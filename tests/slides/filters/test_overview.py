import pytest
from support import scene, write_slide

from pgcidl._units import Geometry, Tiling
from pgcidl.slides.filters.overview import Overview
from pgcidl.slides.reader import SlideReader


@pytest.mark.parametrize(("most_pixels", "mpp"), [(8_000_000, 12), (2000, 38.4)])
def test_the_overview_is_at_12_microns_unless_that_is_too_large(
    tmp_path, monkeypatch, most_pixels, mpp
):
    monkeypatch.setattr("pgcidl.slides.filters.overview._MAX_PIXELS", most_pixels)
    with SlideReader(write_slide(tmp_path / "a.tiff", scene())) as reader:
        overview = Overview(reader, Geometry(320, 256, 6.0, 32), Tiling(192.0, 32), None)
    assert overview.mpp == pytest.approx(mpp)
    assert overview.image.shape == (round(256 * 6 / mpp), round(320 * 6 / mpp), 3)
