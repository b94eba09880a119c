import numpy as np
import openslide
import pytest
import simplejpeg
import tifffile
from support import shared_file

from pgcidl._errors import SlideError
from pgcidl.slides.pyramid import on_glass
from pgcidl.slides.reader import SlideReader
from pgcidl.slides.stream import Tiles, tile_batches
from pgcidl.slides.synthetic import draw_slide


@pytest.fixture
def decoded(monkeypatch):
    tiles, decode = [], simplejpeg.decode_jpeg
    monkeypatch.setattr(
        simplejpeg, "decode_jpeg", lambda data, **o: tiles.append(data) or decode(data, **o)
    )
    return tiles


def write_jpeg_slide(path, **options):
    image = draw_slide(np.random.default_rng(0), lesion=True)[150:600, 200:700]
    tifffile.imwrite(path, image, tile=(112, 128), compression="jpeg", metadata=None, **options)
    return path


def assert_as_openslide_reads_it(path):
    slide, rng = openslide.OpenSlide(path), np.random.default_rng(0)
    with SlideReader(path) as reader:
        for x, y in (rng.random((25, 2)) * slide.dimensions).astype(int).tolist():
            wanted = on_glass(slide.read_region((x, y), 0, (150, 90)))
            np.testing.assert_array_equal(reader.read((x, y, x + 150, y + 90), (150, 90)), wanted)


@pytest.mark.parametrize(
    "options", [{}, {"subsampling": (1, 1)}, {"compressionargs": {"outcolorspace": "rgb"}}]
)
def test_drawn_jpeg_tiles_are_read_as_openslide_reads_them(tmp_path, decoded, options):
    assert_as_openslide_reads_it(write_jpeg_slide(tmp_path / "a.tiff", **options))
    assert len(decoded) > 5


@pytest.mark.parametrize("name", ["cmu-1-small-region.svs", "CMU-1-Small-Region.jpeg.tiff"])
def test_real_ones_too(decoded, name):
    assert_as_openslide_reads_it(shared_file(f"slides/{name}"))
    assert len(decoded) > 5


def test_each_stored_tile_is_decoded_once(tmp_path, decoded):
    coords = 48 * np.stack(np.divmod(np.arange(90), 10)[::-1], 1)
    list(tile_batches(Tiles(write_jpeg_slide(tmp_path / "a.tiff"), 48, 32, True, coords), 7, 1))
    assert len(decoded) == 16


def test_an_absent_tile_is_glass_and_one_that_a_decoder_would_paint_over_is_damage(tmp_path):
    with tifffile.TiffFile(path := write_jpeg_slide(tmp_path / "a.tiff"), mode="r+") as tiff:
        page = tiff.pages[0]
        middle = page.dataoffsets[5] + page.databytecounts[5] // 2
        for tag in (page.tags[name] for name in ("TileOffsets", "TileByteCounts")):
            tag.overwrite([0, *tag.value[1:]])
    with path.open("r+b") as file:
        file.seek(middle)
        file.write(b"\xff\xd9")  # the marker for an image's end
    with SlideReader(path) as reader:
        assert reader.read((0, 0, 100, 100), (100, 100)).min() == 255
        assert reader.read((256, 112, 356, 212), (100, 100)).min() < 150
        with pytest.raises(SlideError, match="damaged"):
            reader.read((128, 112, 228, 212), (100, 100))


def test_tiles_that_decode_to_other_colours_are_left_to_openslide(tmp_path, monkeypatch):
    decode = simplejpeg.decode_jpeg
    monkeypatch.setattr(simplejpeg, "decode_jpeg", lambda data, **o: decode(data, "BGR", **o))
    assert_as_openslide_reads_it(write_jpeg_slide(tmp_path / "a.tiff"))
