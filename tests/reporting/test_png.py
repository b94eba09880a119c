import io

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from pgcidl.reporting.panel_row import png_bytes


@pytest.mark.parametrize("size", [(1, 1), (37, 300)])
def test_pillow_and_libpng_read_the_same_pixels(size):
    pixels = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    png = png_bytes(pixels)
    Image.open(io.BytesIO(png)).verify()
    np.testing.assert_array_equal(Image.open(io.BytesIO(png)), pixels)
    np.testing.assert_array_equal(imagecodecs.png_decode(png), pixels)
