import numpy as np
import pytest
from PIL import Image
from slides.helpers import (
    IMAGE,
    inspected,
)
from support import (
    SIDE,
)

from pgcidl.slides.reader import SlideReader


@pytest.mark.parametrize("suffix", [".png", ".JPG", ".bmp", ".webp"])
def test_a_plain_image_is_a_slide_once_its_scale_is_given(tmp_path, suffix):
    Image.fromarray(IMAGE).save(tmp_path / f"a{suffix}", quality=95)
    assert inspected(tmp_path)["status"] in ("no_scale", "bad_scale")
    assert inspected(tmp_path, slide_mpp=1, tile_um=SIDE)["tiles"] == 48


def test_the_reduced_sizes_of_a_jpeg_show_the_same_place(tmp_path):
    Image.fromarray(IMAGE[:251, :315]).save(tmp_path / "a.jpg", quality=95)
    with SlideReader(tmp_path / "a.jpg") as reader:
        for size in (64, 32, 16, 8):
            found = reader.read((64, 64, 128, 128), (size, size)).mean((0, 1))
            np.testing.assert_allclose(found, IMAGE[64:128, 64:128].mean((0, 1)), atol=4)


def test_dots_per_inch_are_the_stated_scale(tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "a.png", dpi=(50800, 25400))
    with SlideReader(tmp_path / "a.png") as reader:
        assert reader.stated_mpp == pytest.approx((0.5, 1))
