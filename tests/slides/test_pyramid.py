import numpy as np
import pytest
import tifffile
from PIL import Image
from slides.helpers import (
    IMAGE,
    inspected,
)
from support import (
    SIDE,
    write_with_bounds,
)

from pgcidl import _images
from pgcidl._errors import SlideError
from pgcidl.slides.reader import SlideReader


@pytest.mark.parametrize("kind", ["png", "tiled", "strips", "missing tiles", "black"])
def test_unscanned_areas_are_not_tissue(tmp_path, kind):
    image = np.dstack([IMAGE, np.full(IMAGE.shape[:2], 255, np.uint8)])
    image[:, :128] = 0 if kind == "black" else (120, 0, 120, 0)
    path = tmp_path / ("a.png" if kind in ("png", "black") else "a.tif")
    if path.suffix == ".png":
        Image.fromarray(image[..., :3] if kind == "black" else image).save(path)
    elif kind == "missing tiles":
        write_with_bounds(path, IMAGE, 128, 0)
    else:
        tifffile.imwrite(path, image, tile=(64, 64) if kind == "tiled" else None)
    assert inspected(path, slide_mpp=1, tile_um=SIDE)["tiles"] == 30


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_an_untiled_image_past_the_limit_is_refused_on_opening(tmp_path, monkeypatch, name):
    tifffile.imwrite(tmp_path / "a.tif", IMAGE, compression="zlib", rowsperstrip=256)
    Image.fromarray(IMAGE).save(tmp_path / "a.png")
    monkeypatch.setattr(_images, "MAX_UNTILED_PIXELS", 80_000)
    with pytest.raises(SlideError, match="320 × 256 pixels in one piece, and the limit is 80,000"):
        SlideReader(tmp_path / name)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_a_grey_image_is_not_brightfield(tmp_path, name):
    Image.fromarray(IMAGE[..., 0]).save(tmp_path / name)
    assert inspected(tmp_path, slide_mpp=1)["status"] == "not_brightfield"
