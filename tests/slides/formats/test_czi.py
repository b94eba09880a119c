"""CZI, checked against Zeiss's own library."""

import struct

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageFilter
from pylibCZIrw import czi
from slides.helpers import IMAGE, TISSUE, tiled
from support import scene

from pgcidl._errors import SlideError
from pgcidl.formats import tiles_digest
from pgcidl.slides.opening import open_pyramid
from pgcidl.slides.reader import SlideReader

RAW, JPEG, LZW, JPEG_XR = 0, 1, 2, 4
SCALE = "".join(f'<Distance Id="{axis}"><Value>1e-6</Value></Distance>' for axis in "XY")
JXR_24_BIT = bytes.fromhex("24c3dd6f034efe4bb1853d77768dc9")  # then 0x0c for BGR, 0x0d for RGB


def segment(name, content):
    return struct.pack("<16sqq", name, len(content), len(content)) + content


def subblock(rgb, compression=RAW, factor=1, data=None, **starts):
    """A subblock's pixel type, compression, dimensions and bytes."""
    height, width, samples = rgb.shape
    if data is None and compression == JPEG:
        data = imagecodecs.jpeg8_encode(rgb, 100, subsampling="444")
    elif data is None and compression == JPEG_XR:
        data = imagecodecs.jpegxr_encode(rgb.copy(), 1.0)
    elif data is None:
        data = np.dstack([rgb[..., 2::-1], rgb[..., 3:]]).tobytes()
    dimensions = []
    for name, start in {"X": 0, "Y": 0, "C": 0, **starts}.items():
        stored = {"X": width, "Y": height}.get(name, 1)
        extent = stored * factor if name in "XY" else 1
        dimensions.append(struct.pack("<4siifi", name.encode(), start, extent, 0, stored))
    pixel_type = {1: 0, 3: 3, 4: 9}[samples] + rgb.itemsize - 1
    return pixel_type, compression, dimensions, bytes(data)


def write_czi(path, *subblocks, xml=""):
    """Zeiss's Python library writes no JPEG, JPEG XR or pyramid."""
    body = entries = b""
    for pixel_type, compression, dimensions, data in subblocks:
        stated = pixel_type, 544 + len(body), 0, compression, len(dimensions)
        entry = struct.pack("<2siqii6xi", b"DV", *stated) + b"".join(dimensions)
        header = struct.pack("<iiq", 4, 0, len(data)) + entry
        body += segment(b"ZISRAWSUBBLOCK", header.ljust(256, b"\0") + b"<a/>" + data)
        entries += entry
    directory = segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(subblocks)) + entries)
    xml = f"<Metadata><Scaling><Items>{SCALE}</Items></Scaling>{xml}</Metadata>"
    text = f"<ImageDocument>{xml}</ImageDocument>".encode()
    metadata = segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(text)) + text)
    positions = 544 + len(body), 544 + len(body) + len(directory)
    header = segment(b"ZISRAWFILE", struct.pack("<i48xqq444x", 1, *positions))
    path.write_bytes(header + body + directory + metadata)
    return path


def write_with_zeiss(path, compression, *scenes):
    with czi.create_czi(str(path), compression_options=compression) as file:
        for number, (rgb, location) in enumerate(scenes):
            file.write(rgb[..., ::-1].copy(), location, scene=number)
        file.write_metadata(scale_x=1e-6, scale_y=1e-6)
    return path


def at_depth(bits):
    return IMAGE if bits == 8 else IMAGE.astype("u2") << (bits - 8)


def whole(path):
    with SlideReader(path) as reader:
        return reader.thumbnail(10_000)


@pytest.mark.parametrize("bits", [8, 12, 16])
@pytest.mark.parametrize(
    "compression", ["uncompressed:", "zstd0:", "zstd1:", "zstd1:PreProcess=HiLoByteUnpack"]
)
def test_what_zeiss_writes_has_its_true_colours(tmp_path, compression, bits):
    path = write_with_zeiss(tmp_path / "a.czi", compression, (at_depth(bits), (-70, 50)))
    assert (whole(path) == IMAGE).all()


@pytest.mark.parametrize(("bits", "order"), [(8, b"\x0c"), (12, b""), (14, b""), (16, b"")])
def test_jpeg_xr_has_the_colours_that_zeiss_reads(tmp_path, bits, order):
    data = bytes(imagecodecs.jpegxr_encode(at_depth(bits), 1.0))
    data = data.replace(JXR_24_BIT + b"\x0d", JXR_24_BIT + order)
    path = write_czi(tmp_path / "a.czi", subblock(at_depth(bits), JPEG_XR, data=data))
    with czi.open_czi(str(path)) as file:
        assert (file.read()[..., ::-1] == at_depth(bits)).all()
    assert (whole(path) == IMAGE).all()


def test_jpeg_alpha_and_jpeg_xr_marked_as_rgb(tmp_path):
    with_alpha = np.pad(IMAGE, ((0, 0), (0, 0), (0, 1)), constant_values=255)
    for block in (subblock(IMAGE, JPEG), subblock(IMAGE, JPEG_XR), subblock(with_alpha)):
        assert whole(write_czi(tmp_path / "a.czi", block)) == pytest.approx(
            IMAGE.astype(int), abs=4
        )


def test_grey_channels_follow_their_stated_colours(tmp_path):
    colours = ("#FF0000FF", "#FF00FF00", "#FFFF0000")
    channels = "".join(f"<Channel><Color>{colour}</Color></Channel>" for colour in colours)
    xml = f"<DisplaySetting><Channels>{channels}</Channels></DisplaySetting>"
    blocks = [subblock(IMAGE[..., [2 - number]], C=number) for number in range(3)]
    assert (whole(write_czi(tmp_path / "a.czi", *blocks, xml=xml)) == IMAGE).all()


@pytest.mark.parametrize("compression", [RAW, JPEG_XR, "zstd1:"])
def test_scenes_have_one_layout_whatever_the_compression(tmp_path, compression):
    half = scene(1)[:128, :160]  # the size of a pyramid level, and within the other's rectangle
    path = tmp_path / "label 1.czi"
    if isinstance(compression, str):
        write_with_zeiss(path, compression, (IMAGE, (900, 50)), (half, (800, 90)))
    else:
        second = subblock(half, compression, X=800, Y=90, S=1)
        write_czi(path, second, subblock(IMAGE, compression, X=900, Y=50, S=0))
    with SlideReader(path) as reader:
        assert reader.scenes == ((0, 320, 256), (2048, 160, 128))
        assert (reader.stated_mpp, reader.notices[0].code) == ((1, 1), "scenes")
    expected = np.full((256, 2208, 3), 255)
    expected[:, :320] = IMAGE
    expected[:128, 2048:] = half
    assert (whole(path) == expected).all()


def test_a_mosaic_with_overlap_a_gap_and_a_level_in_another_codec(tmp_path):
    deep = at_depth(12)
    path = write_czi(
        tmp_path / "a.czi",
        subblock(deep[:, 100:200], X=-400, M=1),
        subblock(np.concatenate([deep[:, :100], 0 * deep[:, :20]], 1), X=-500, M=0),
        subblock(deep[:, 220:], X=-280, M=2),
        subblock(deep[::2, ::2], JPEG_XR, factor=2, X=-500),
        subblock(deep[:1, :1], factor=3, X=-500),
    )
    expected = IMAGE.copy()
    expected[:, 200:220] = 255
    slide = open_pyramid(path)
    assert slide.factors == [1, 2]
    assert (slide.region(0, (0, 0), (320, 256)) == expected).all()
    assert (slide.region(0, (90, 7), (150, 30)) == expected[7:37, 90:240]).all()
    assert (slide.region(1, (0, 0), (160, 128)) == IMAGE[::2, ::2]).all()
    slide.close()


def test_the_sharpest_plane_of_the_first_time_point_is_read(tmp_path):
    soft = np.asarray(Image.fromarray(IMAGE).filter(ImageFilter.GaussianBlur(3)))
    planes = [subblock(image, Z=z, T=0) for z, image in enumerate([soft, IMAGE, soft])]
    path = write_czi(tmp_path / "a.czi", *planes, subblock(255 - IMAGE, Z=1, T=1))
    assert (whole(path) == IMAGE).all()


def test_features_that_were_cached_with_other_colours_are_not_served(tmp_path):
    slide = tiled(write_czi(tmp_path / "a.czi", subblock(at_depth(16), JPEG_XR)))
    assert slide.coords.tolist() == TISSUE
    assert slide.sha256 != tiles_digest(vars(slide.geometry), slide.side_px, slide.bits["kept"])


@pytest.mark.parametrize("compression", [RAW, JPEG, JPEG_XR, 5, 6])
def test_a_damaged_subblock_spoils_only_its_own_pixels(tmp_path, compression):
    damaged = subblock(IMAGE, compression, data=b"\x01junk" * 20, X=320)
    with SlideReader(write_czi(tmp_path / "a.czi", subblock(IMAGE), damaged)) as reader:
        with pytest.raises(SlideError, match="damaged image data"):
            reader.read((320, 0, 352, 32), (32, 32))
        assert (reader.read((0, 0, 320, 256), (320, 256)) == IMAGE).all()


def test_a_file_that_cannot_be_used_gets_its_status(tmp_path):
    cut = write_czi(tmp_path / "cut.czi", subblock(IMAGE))
    cut.write_bytes(cut.read_bytes()[:9000])
    statuses = {
        cut: "unreadable",
        write_czi(tmp_path / "empty.czi"): "unreadable",
        write_czi(tmp_path / "lzw.czi", subblock(IMAGE, LZW)): "unsupported",
        write_czi(tmp_path / "grey.czi", subblock(IMAGE[..., :1])): "not_brightfield",
    }
    for path, status in statuses.items():
        with pytest.raises(SlideError, match=path.name) as raised:
            open_pyramid(path)
        assert raised.value.status == status
