import shutil
import sys

import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image, ImageFilter
from pylibCZIrw import czi
from slides.helpers import IMAGE, TISSUE, inspected, pixels, tiled
from support import scene, shared_file, write_slide

import pgcidl
from pgcidl.slides.formats.arrays import open_with_slideio
from pgcidl.slides.reader import SlideReader

SCALE = {"PhysicalSizeX": 1.0, "PhysicalSizeY": 1.0}
SOFT = [np.asarray(Image.fromarray(IMAGE).filter(ImageFilter.GaussianBlur(r))) for r in (3, 1)]
STACK = np.array([SOFT[0], IMAGE, SOFT[1]])


def write_ome(path, *images):
    with tifffile.TiffWriter(path, ome=True) as file:
        for image, stated in images:
            file.write(image, photometric="rgb", tile=(64, 64), metadata=stated)
    return path


def whole(path):
    with SlideReader(path) as reader:
        return reader.thumbnail(10_000)


def test_every_scene_is_tiled_and_announced(tmp_path):
    other = scene(1)[:, :288]
    slide = tiled(write_ome(tmp_path / "a.ome.tif", (IMAGE, SCALE), (other, SCALE)))
    assert sorted(slide.coords.tolist()) == sorted(TISSUE + [[x + 2048, y] for x, y in TISSUE])
    assert (pixels(slide)[-1] == other[192:224, 256:288]).all()
    assert "several scenes" in slide.notices[0].text


@pytest.mark.parametrize(
    "other",
    [
        (np.tile(scene(2), (2, 3, 1)), {"Name": "macro image"}),
        (np.tile(scene(2), (2, 3, 1)), {"Name": "Label", **SCALE}),
        (np.tile(scene(2), (2, 3, 1)), {}),
        (np.tile(scene(2), (2, 3, 1)), {"PhysicalSizeX": 9.0, "PhysicalSizeY": 9.0}),
        (IMAGE[::2, ::2], SCALE),
    ],
    ids=["macro", "label", "without a scale", "coarse", "a level"],
)
def test_an_image_that_is_no_scene_is_never_read(tmp_path, other):
    assert (whole(write_ome(tmp_path / "a.ome.tif", other, (IMAGE, SCALE))) == IMAGE).all()


@pytest.mark.parametrize("axes", ["ZYXS", "ZCYX", "CZYX", "plain"])
def test_the_sharpest_plane_is_read(tmp_path, axes):
    if axes == "plain":
        tifffile.imwrite(tmp_path / "a.tif", STACK, photometric="rgb", tile=(64, 64), metadata=None)
    else:
        data = STACK.transpose(["ZYXC".index(axis) for axis in axes.replace("S", "C")])
        kind = "rgb" if "S" in axes else "minisblack"
        tifffile.imwrite(
            tmp_path / "a.tif", data, ome=True, photometric=kind, metadata={"axes": axes}
        )
    assert (whole(tmp_path / "a.tif") == IMAGE).all()


def write_zarr(group, data, is_new, colours=("FF0000", "00FF00", "0000FF")):
    axes = [{"name": n, **({"unit": "nanometer"} if n in "yx" else {})} for n in "tczyx"]
    datasets = []
    for name, step in (("0", 1), ("1", 2)):
        group.create_array(name, data=data[..., ::step, ::step].copy(), chunks=(1, 1, 1, 100, 100))
        scale = {"type": "scale", "scale": [1, 1, 1, 1000 * step, 1000 * step]}
        datasets.append({"path": name, "coordinateTransformations": [scale]})
    stated = {
        "multiscales": [{"axes": axes, "datasets": datasets}],
        "omero": {"channels": [{"color": colour} for colour in colours]},
    }
    group.attrs.update({"ome": stated} if is_new else stated)


@pytest.mark.parametrize(("version", "inner"), [(2, ""), (2, "0"), (3, "")])
def test_ome_zarr_is_one_slide_with_its_scale_colours_and_sharpest_plane(tmp_path, version, inner):
    root = zarr.open_group(path := tmp_path / "case.ome.zarr", mode="w", zarr_format=version)
    blue_first = STACK[..., ::-1].transpose(3, 0, 1, 2)[None].astype("u2") << 4
    group = root.create_group(inner) if inner else root
    write_zarr(group, blue_first, version == 3, ("0000FF", "00FF00", "FF0000"))
    assert (whole(path) == IMAGE).all()
    for given in (tmp_path, path):
        slide = inspected(given, encoder="tiny")
        assert [slide[name] for name in ("slide_id", "mpp", "tiles")] == ["case", 1, len(TISSUE)]


@pytest.mark.parametrize(("name", "extra"), [("a.zarr", "zarr"), ("a.vsi", "slideio")])
def test_a_missing_reader_gives_the_install_command(tmp_path, monkeypatch, name, extra):
    monkeypatch.setitem(sys.modules, extra, None)
    (tmp_path / name).mkdir() if extra == "zarr" else (tmp_path / name).write_bytes(b"pixels")
    (tmp_path / "_a_").mkdir()
    assert f"pip install 'pgcidl[{extra}]'" in pgcidl.inspect(tmp_path)["problems"][0]


def test_a_file_that_is_not_read_is_named_and_dicom_needs_no_suffix(tmp_path):
    write_slide(tmp_path / "good.tiff", IMAGE)
    for name in ("scan.tmap", "bag.npy", "labels.csv"):
        (tmp_path / name).write_bytes(b"something")
    assert "bag.npy, scan.tmap" in pgcidl.inspect(tmp_path)["problems"][0]
    (tmp_path / "case").mkdir()
    for number, file in enumerate(shared_file("slides/cmu-1-dicom").iterdir()):
        shutil.copyfile(file, tmp_path / "case" / f"IM{number:04d}")
    found = {s["slide_id"]: s["status"] for s in pgcidl.inspect(tmp_path)["slides"]}
    assert found == {"case": "ok", "good": "ok"}


def test_slideio_gives_a_files_scenes_side_by_side(tmp_path):
    """No library writes VSI, so a CZI stands in for it."""
    with czi.create_czi(str(path := tmp_path / "a.czi")) as file:
        for scene_index, left in enumerate((100, 900)):
            file.write(IMAGE, location=(left, 50), scene=scene_index)
        file.write_metadata(scale_x=5e-7, scale_y=5e-7)
    slide = open_with_slideio(path)
    assert (slide.stated_mpp, slide.scenes) == ((0.5, 0.5), ((0, 320, 256), (2048, 320, 256)))
    assert (slide.resampled(0, (2048, 0, 2368, 256), (320, 256)) == IMAGE).all()
