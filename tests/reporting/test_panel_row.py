import io

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from pgcidl.reporting import panel_row


@pytest.mark.parametrize("size", [(1, 1), (37, 300)])
def test_pillow_and_libpng_read_the_same_pixels(size):
    pixels = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    png = panel_row.png_bytes(pixels)
    Image.open(io.BytesIO(png)).verify()
    np.testing.assert_array_equal(Image.open(io.BytesIO(png)), pixels)
    np.testing.assert_array_equal(imagecodecs.png_decode(png), pixels)


def test_ids_that_no_font_can_write_still_differ_in_their_pictures(monkeypatch):
    monkeypatch.setattr(panel_row, "_system_fonts", list)

    def titled(text):
        row = panel_row.PanelRow({"Slide": Image.new("RGB", (100, 100))})
        row.write_title(text, "")
        return row.png()

    assert titled("病理") == titled("[U+75C5][U+7406]") != titled("標本")
