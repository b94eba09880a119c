import numpy as np
import pytest
import tifffile
from PIL import Image
from slides.helpers import (
    IMAGE,
    inspected,
)
from support import (
    shared_file,
)

from pgcidl._errors import SlideError
from pgcidl.slides.formats import tiff_level
from pgcidl.slides.reader import SlideReader

PER_CM = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER", "metadata": None}
OME = {"PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.5}
PLANES = np.moveaxis(IMAGE, 2, 0)
APERIO = {"description": "Aperio Image Library\n320x256|AppMag = 20|MPP = 0.5", "metadata": None}


@pytest.mark.parametrize(
    ("name", "pixels", "options", "error"),
    [
        ("one-strip.tif", IMAGE, PER_CM, 0),
        ("strips.tif", IMAGE, PER_CM | {"rowsperstrip": 7, "compression": "lzw"}, 0),
        ("jpeg-strips.tif", IMAGE, PER_CM | {"rowsperstrip": 32, "compression": "jpeg"}, 3),
        ("planes.tif", PLANES, PER_CM | {"planarconfig": "separate", "rowsperstrip": 50}, 0),
        ("deep.tif", IMAGE.astype(">u2") * 257, PER_CM | {"byteorder": ">"}, 0),
        ("deep-tiles.tif", IMAGE.astype("u2") * 257, PER_CM | {"tile": (48, 48)}, 0),
        (
            "12-bit.tif",
            IMAGE.astype("u2") << 4,
            PER_CM | {"compression": "jpeg", "bitspersample": 12},
            3,
        ),
        ("webp.tif", IMAGE, PER_CM | {"tile": (48, 48), "compression": "webp"}, 0),
        ("xl.tif", IMAGE, PER_CM | {"tile": (48, 48), "compression": "jpegxl"}, 0),
        ("big.btf", IMAGE, PER_CM | {"bigtiff": True, "compression": "zstd"}, 0),
        ("strips.svs", IMAGE, APERIO, 0),
        ("a.ome.tif", IMAGE, {"tile": (64, 64), "metadata": OME}, 0),
        ("b.ome.tif", PLANES, {"photometric": "minisblack", "metadata": OME | {"axes": "CYX"}}, 0),
        ("ij.tif", IMAGE, {"imagej": True, "resolution": (2, 2), "metadata": {"unit": "um"}}, 0),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_kind_of_tiff_gives_its_pixels_and_scale(tmp_path, name, pixels, options, error):
    tifffile.imwrite(tmp_path / name, pixels, **{"photometric": "rgb"} | options)
    with SlideReader(tmp_path / name) as reader:
        found = reader.read((45, 30, 320, 256), (275, 226))
        assert reader.stated_mpp == pytest.approx((0.5, 0.5))
    assert np.abs(found.astype(int) - IMAGE[30:, 45:]).mean() <= error


def test_an_ome_pyramid_in_sub_ifds_is_read_from_its_small_level(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as file:
        file.write(IMAGE, tile=(64, 64), subifds=1, metadata=OME)
        file.write(np.full((64, 80, 3), 7, np.uint8), tile=(64, 64), subfiletype=1)
        file.write(IMAGE[:50, :50], metadata={"Name": "label", "PhysicalSizeX": 9})
    with SlideReader(tmp_path / "a.ome.tif") as reader:
        assert (reader.width_px, reader.stated_mpp) == (320, (0.5, 0.5))
        assert (reader.thumbnail(80) == 7).all()


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_an_overview_of_strips_decodes_each_once_and_a_few_at_a_time(
    tmp_path, monkeypatch, compression
):
    image = IMAGE.repeat(2, 0).repeat(10, 1)
    strips = {"rowsperstrip": 32} if compression else {}
    tifffile.imwrite(tmp_path / "a.tif", image, compression=compression, **strips)
    heights, as_rgb = [], tiff_level._as_rgb
    monkeypatch.setattr(tiff_level, "_CACHE_BYTES", 10**6)
    monkeypatch.setattr(
        tiff_level, "_as_rgb", lambda a, *how: heights.append(len(a)) or as_rgb(a, *how)
    )
    with SlideReader(tmp_path / "a.tif") as reader:
        reader.thumbnail(400)
    assert heights == [32] * 16


def test_entities_in_ome_metadata_are_not_expanded(tmp_path):
    xml = '<?xml version="1.0"?><!DOCTYPE OME [<!ENTITY a "1">]><OME><Image>&a;</Image></OME>'
    tifffile.imwrite(tmp_path / "a.tif", IMAGE, description=xml, metadata=None)
    with pytest.raises(SlideError, match="EntitiesForbidden"):
        SlideReader(tmp_path / "a.tif")


def test_a_real_ome_tiff_has_the_scale_of_its_metadata():
    slide = inspected(shared_file("slides/OS-1-detail.ome.tif"))
    assert (slide["slide_id"], round(slide["mpp"], 3), slide["tiles"]) == ("OS-1-detail", 0.227, 4)


def test_a_palette_gives_its_colours(tmp_path):
    (image := Image.fromarray(IMAGE).quantize()).save(tmp_path / "a.tif")
    with SlideReader(tmp_path / "a.tif") as reader:
        np.testing.assert_array_equal(reader.thumbnail(320), image.convert("RGB"))
