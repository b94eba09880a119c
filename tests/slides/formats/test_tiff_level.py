"""One picture, stored in every way: its colours come back, or the refusal names the cause."""

import itertools

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms
from slides.helpers import pixels, tiled
from support import LESION, scene, shared_file

from pgcidl._errors import SlideError
from pgcidl._units import Tiling
from pgcidl.slides.reader import SlideReader

PICTURE = scene(0, LESION)
SCALE = {"resolution": (1e4, 1e4), "resolutionunit": "CENTIMETER"}
LOSSLESS = None, "zlib", "lzw", "zstd", "packbits", "lzma"  # these can hold any samples
CODECS = *LOSSLESS, "png", "jpeg", "jpeg2000", "webp", "jpegxl", "jpegxr", 33003, 33005
CAUSES = "not RGB of 8 or 16 bits|not in red, green and blue"


def converted(mode):
    return np.asarray(Image.fromarray(PICTURE).convert(mode))


def paletted(scale):
    image = Image.fromarray(PICTURE).quantize(256)
    colours = np.resize(image.getpalette(), (256, 3)).T.astype(np.uint16) * scale
    return np.asarray(image), {"photometric": "palette", "colormap": colours}


def with_fourth(value, kind):
    samples = np.dstack([PICTURE, np.full(PICTURE.shape[:2], value, np.uint8)])
    return samples, {"photometric": "rgb", "extrasamples": [kind]}


RGB = {"photometric": "rgb"}
READ_SPACES = {
    "rgb": (PICTURE, RGB),
    "ycbcr": (converted("YCbCr"), {"photometric": "ycbcr"}),
    "palette": paletted(257),
    "palette of bytes": paletted(1),
    "alpha": with_fourth(255, "unassalpha"),
    "premultiplied": with_fourth(255, "assocalpha"),
    "a fourth channel": with_fourth(0, "unspecified"),
    **{f"{n} bits in 16": (PICTURE.astype("u2") << n - 8, RGB) for n in (8, 10, 12, 14, 16)},
}
REFUSED_SPACES = {
    "float": (PICTURE.astype("f4") / 255, RGB),
    "signed": (PICTURE.astype("i2"), RGB),
    "cmyk": (converted("CMYK"), {"photometric": "separated"}),
    "lab": (converted("LAB"), {"photometric": "cielab"}),
}


def whole(path):
    with SlideReader(path) as reader:
        return reader.thumbnail(10_000).astype(int)


def written(path, samples, options):
    """Write the file with each codec and layout that can hold the samples, and yield which."""
    codecs = set()
    for codec, tile, planar, ome in itertools.product(CODECS, (None, (64, 64)), (0, 1), (0, 1)):
        data = np.moveaxis(samples, 2, 0) if planar and samples.ndim == 3 else samples
        layout = {"planarconfig": ("contig", "separate")[planar], "tile": tile, "ome": bool(ome)}
        try:
            tifffile.imwrite(path, data, compression=codec, **layout, **options)
            stored = tifffile.imread(path)
        except (ValueError, RuntimeError, NotImplementedError, KeyError):
            continue
        if options["photometric"] != "ycbcr" and (
            stored.shape != data.shape
            or np.abs(stored - data.astype(float)).mean() > data.max() / 50
        ):
            continue  # the codec itself has lost the picture
        codecs.add(codec)
        yield codec, layout
    assert codecs >= set(LOSSLESS)
    assert samples is not PICTURE or codecs == set(CODECS)


@pytest.mark.parametrize("space", READ_SPACES)
def test_these_spaces_give_the_same_colours_in_every_codec_and_layout(tmp_path, space):
    path = tmp_path / "a.tif"
    for stored_as in written(path, *READ_SPACES[space]):
        assert np.abs(whole(path) - PICTURE).mean() <= 3, stored_as


@pytest.mark.parametrize("space", REFUSED_SPACES)
def test_the_other_spaces_are_always_refused_with_the_cause(tmp_path, space):
    path = tmp_path / "a.tif"
    for stored_as in written(path, *REFUSED_SPACES[space]):
        with pytest.raises(SlideError, match=CAUSES) as refusal:
            whole(path)
        assert refusal.value.status in ("unreadable", "not_brightfield"), stored_as


@pytest.mark.parametrize("name", ["bioformats-jpeg2000.ome.tif", "bioformats-planar-jpeg.ome.tif"])
def test_bioformats_conversions_have_white_glass(name):
    assert np.median(whole(shared_file(f"slides/{name}"))[:8, :8], (0, 1)) == pytest.approx(
        [244] * 3, abs=3
    )


@pytest.mark.parametrize(("stored", "tag"), [("YCbCr", 2), ("RGB", 6)])
def test_a_jpegs_own_header_counts_over_the_tag_and_changes_the_cache_key(tmp_path, stored, tag):
    corners = itertools.product(range(0, 256, 64), range(0, 320, 64))
    spaces = {"colorspace": "RGB", "outcolorspace": stored, "subsampling": "444"}
    tiles = (
        imagecodecs.jpeg8_encode(PICTURE[y : y + 64, x : x + 64].copy(), 95, **spaces)
        for y, x in corners
    )
    layout = {"shape": PICTURE.shape, "dtype": "u1", "tile": (64, 64), "subsampling": (1, 1)}
    tifffile.imwrite(
        path := tmp_path / "a.tif", tiles, photometric="ycbcr", compression="jpeg", **layout
    )
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages[0].tags["PhotometricInterpretation"].overwrite(tag)
    assert np.abs(whole(path) - PICTURE).mean() < 2
    tifffile.imwrite(plain := tmp_path / "b.tif", PICTURE)
    assert (tiled(path).coords == tiled(plain).coords).all()
    assert tiled(path).sha256 != tiled(plain).sha256


def test_a_colour_profile_is_applied_on_request_and_else_named(tmp_path):
    usual = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = usual.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    for name, profile in (("usual", usual), ("swapped", swapped)):
        Image.fromarray(PICTURE).save(tmp_path / f"{name}.png", icc_profile=profile)
        tifffile.imwrite(tmp_path / f"{name}.tif", PICTURE, tile=(64, 64), iccprofile=profile)
    for suffix in ("png", "tif"):
        plain, ignored = (tiled(tmp_path / f"{name}.{suffix}") for name in ("usual", "swapped"))
        assert not plain.notices and "--icc" in ignored.notices[0].remedy
        applied = tiled(ignored.path, tiling=Tiling(32.0, 32, icc=True))
        assert np.abs(pixels(applied) - pixels(ignored)[..., ::-1].astype(int)).max() <= 1
