import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image
from support import LESION, SIDE, scene, shared_file, write_slide, write_with_bounds

import pgcidl
from pgcidl._errors import SlideError
from pgcidl.slides import pyramid
from pgcidl.slides.formats import tiff
from pgcidl.slides.reader import SlideReader

IMAGE = scene(0, LESION) - np.random.default_rng(0).integers(0, 4, (256, 320, 1), np.uint8)
PER_CM = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER", "metadata": None}
OME = {"PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.5}
PLANES = np.moveaxis(IMAGE, 2, 0)
APERIO = {"description": "Aperio Image Library\n320x256|AppMag = 20|MPP = 0.5", "metadata": None}


def only(path, **options):
    (slide,) = pgcidl.inspect(path, **options)["slides"]
    return slide


@pytest.mark.parametrize(
    ("name", "pixels", "options", "error"),
    [
        ("one-strip.tif", IMAGE, PER_CM, 0),
        ("strips.tif", IMAGE, PER_CM | {"rowsperstrip": 7, "compression": "lzw"}, 0),
        ("jpeg-strips.tif", IMAGE, PER_CM | {"rowsperstrip": 32, "compression": "jpeg"}, 3),
        ("planes.tif", PLANES, PER_CM | {"planarconfig": "separate", "rowsperstrip": 50}, 0),
        ("deep.tif", IMAGE.astype(">u2") * 257, PER_CM | {"byteorder": ">"}, 0),
        ("deep-tiles.tif", IMAGE.astype("u2") * 257, PER_CM | {"tile": (48, 48)}, 0),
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
    heights, as_rgb = [], tiff._as_rgb
    monkeypatch.setattr(tiff, "_CACHE_BYTES", 10**6)
    monkeypatch.setattr(tiff, "_as_rgb", lambda a, page: heights.append(len(a)) or as_rgb(a, page))
    with SlideReader(tmp_path / "a.tif") as reader:
        reader.thumbnail(400)
    assert heights == [32] * 16


@pytest.mark.parametrize("suffix", [".png", ".JPG", ".bmp", ".webp"])
def test_a_plain_image_is_a_slide_once_its_scale_is_given(tmp_path, suffix):
    Image.fromarray(IMAGE).save(tmp_path / f"a{suffix}", quality=95)
    assert only(tmp_path)["status"] in ("no_scale", "bad_scale")
    assert only(tmp_path, slide_mpp=1, tile_um=SIDE)["tiles"] == 48


def test_the_reduced_sizes_of_a_jpeg_show_the_same_place(tmp_path):
    Image.fromarray(IMAGE[:251, :315]).save(tmp_path / "a.jpg", quality=95)
    with SlideReader(tmp_path / "a.jpg") as reader:
        for size in (64, 32, 16, 8):
            found = reader.read((64, 64, 128, 128), (size, size)).mean((0, 1))
            np.testing.assert_allclose(found, IMAGE[64:128, 64:128].mean((0, 1)), atol=4)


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
    # A black area cannot be told from ink, which costs the tiles that touch it.
    assert only(path, slide_mpp=1, tile_um=SIDE)["tiles"] == (24 if kind == "black" else 30)


def test_coordinates_on_a_level_of_factor_4_004_use_the_true_factor(tmp_path):
    image = np.full((1001, 4004, 3), 240, np.uint8)
    image[400:600, 3800:3900] = 0
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(image, tile=(256, 256), metadata=None)
        small = np.asarray(Image.fromarray(image).resize((1000, 250), Image.Resampling.BOX))
        file.write(small // 2, tile=(256, 256), subfiletype=1, metadata=None)
    with SlideReader(tmp_path / "a.tif") as reader:
        row = reader.read((3700, 480, 3988, 512), (72, 8))[4, :, 0]
    assert row[0] == 120
    assert np.flatnonzero(row < 60).tolist() == list(range(25, 50))


@pytest.mark.parametrize("name", ["a.tiff", "strips.tif", "a.png", "a.jpg"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.5])
def test_a_cut_off_file_fails_by_name(tmp_path, name, kept):
    path = tmp_path / name
    write_slide(path, IMAGE) if name == "a.tiff" else Image.fromarray(IMAGE).save(path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    found = pgcidl.inspect(path, slide_mpp=1, tile_um=SIDE)
    assert found["slides"][0]["status"] in ("unreadable", "corrupt")
    assert found["problems"][0].startswith(name)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_an_untiled_image_past_the_limit_is_refused_on_opening(tmp_path, monkeypatch, name):
    tifffile.imwrite(tmp_path / "a.tif", IMAGE, compression="zlib", rowsperstrip=256)
    Image.fromarray(IMAGE).save(tmp_path / "a.png")
    monkeypatch.setattr(pyramid, "MAX_UNTILED_PIXELS", 80_000)
    with pytest.raises(SlideError, match="320 × 256 pixels in one piece, and the limit is 80,000"):
        SlideReader(tmp_path / name)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_a_grey_image_is_not_brightfield(tmp_path, name):
    Image.fromarray(IMAGE[..., 0]).save(tmp_path / name)
    assert only(tmp_path, slide_mpp=1)["status"] == "not_brightfield"


def test_entities_in_ome_metadata_are_not_expanded(tmp_path):
    xml = '<?xml version="1.0"?><!DOCTYPE OME [<!ENTITY a "1">]><OME><Image>&a;</Image></OME>'
    tifffile.imwrite(tmp_path / "a.tif", IMAGE, description=xml, metadata=None)
    with pytest.raises(SlideError, match="EntitiesForbidden"):
        SlideReader(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("name", "error"),
    [("CMU-1-Small-Region.jpeg.tiff", 5), ("CMU-1-Small-Region.webp.tiff", 5), ("cmu-1-dicom", 0)],
)
def test_real_conversions_have_the_tissue_and_colours_of_their_source(name, error):
    paths = shared_file(f"slides/{name}"), shared_file("slides/cmu-1-small-region.svs")
    found, wanted = (only(path, slide_mpp=0.499) for path in paths)
    assert found["tiles"] == pytest.approx(wanted["tiles"], rel=0.05)
    assert (wanted["mpp"], wanted["width"], wanted["height"]) == (0.499, 2220, 2967)
    with SlideReader(paths[0]) as converted, SlideReader(paths[1]) as source:
        a, b = (r.read((900, 900, 1500, 1500), (150, 150)) for r in (converted, source))
    assert np.abs(a.astype(int) - b).mean() <= error


def test_a_real_ome_tiff_has_the_scale_of_its_metadata():
    slide = only(shared_file("slides/OS-1-detail.ome.tif"))
    assert (slide["slide_id"], round(slide["mpp"], 3), slide["tiles"]) == ("OS-1-detail", 0.227, 4)


def test_each_dicom_series_is_one_slide(tmp_path):
    folder = shutil.copytree(shared_file("slides/cmu-1-dicom"), tmp_path / "case 1")
    folder.chmod(0o755)

    def found(path):
        return {s["slide_id"][-8:]: s["status"] for s in pgcidl.inspect(path)["slides"]}

    assert found(tmp_path) == found(max(folder.iterdir())) == {"case 1": "ok"}
    shutil.copy(shared_file("slides/sm_image.dcm"), folder)
    (folder / "junk.dcm").write_text("junk")
    assert found(folder) == {"06922938": "ok", "sm_image": "too_small", "junk": "unreadable"}
