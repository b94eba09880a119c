import hashlib

import pytest
from PIL import Image
from slides.helpers import (
    TILING,
    pixels,
)
from support import (
    LESION,
    STROMA,
)

from pgcidl._errors import SlideError
from pgcidl._units import Tiling
from pgcidl.slides.tiling import tile_folder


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
