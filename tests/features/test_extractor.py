import os
import shutil

import h5py
import numpy as np
import pytest
from PIL import Image
from support import LESION, SIDE, rows_of, scene, tiny_spec, write_slide

import pgcidl
from pgcidl._units import Tiling
from pgcidl.compute.pipeline import Replica
from pgcidl.compute.runtime import running_on
from pgcidl.dataset import check
from pgcidl.encoders.encoder import load_pretrained
from pgcidl.features.extractor import Extractor
from pgcidl.features.file import read_bag
from pgcidl.settings import ComputeSettings
from pgcidl.slides.reader import SlideReader
from pgcidl.slides.tiling import tile_slide


@pytest.fixture
def slide(tmp_path):
    return write_slide(tmp_path / "a.tiff", scene(0, LESION))


@pytest.fixture
def features_of(tmp_path):
    def extract(path, weights=0, mpp=1.0, tile_um=SIDE, tile_px=SIDE):
        with SlideReader(path) as reader:
            tiled = tile_slide(reader, mpp, Tiling(tile_um, tile_px))
        encoder = load_pretrained(tiny_spec(weights), tile_px)
        with running_on(
            ComputeSettings(device="cpu", workers=1, cache=tmp_path / "cache")
        ) as runtime:
            (file,) = Extractor(encoder, runtime).files([tiled], runtime)
        return file.path

    return extract


def test_each_row_is_the_encoders_vector_of_the_tile_at_its_coords(slide, features_of):
    with h5py.File(features_of(slide)) as file:
        features, coords = file["features"][()], file["coords"][()]
    image = scene(0, LESION)
    tiles = np.stack([image[y : y + SIDE, x : x + SIDE] for x, y in coords])
    wanted = load_pretrained(tiny_spec(), SIDE).encode([tiles])
    np.testing.assert_allclose(features, wanted, atol=1e-6)


def test_the_same_content_is_encoded_once_under_any_name(slide, features_of, encoded_tiles):
    first = features_of(slide)
    assert features_of(slide) == first
    assert features_of(shutil.copy(slide, slide.with_name("b.tiff"))) == first
    assert sum(encoded_tiles) == 48


@pytest.mark.parametrize("change", [{"weights": 1}, {"mpp": 0.5}, {"tile_um": 64}, {"tile_px": 16}])
def test_other_weights_or_tiles_are_encoded_again(slide, features_of, change):
    assert features_of(slide, **change) != features_of(slide)


def test_a_changed_slide_is_encoded_again_even_with_its_old_date(slide, features_of):
    before, stat = read_bag(features_of(slide))[0], slide.stat()
    write_slide(slide, scene(1))
    os.utime(slide, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert not np.allclose(read_bag(features_of(slide))[0], before)


def test_a_cut_off_cache_file_is_made_again(slide, features_of):
    path = features_of(slide)
    wanted = read_bag(path)[0]
    path.write_bytes(path.read_bytes()[:3000])
    np.testing.assert_array_equal(read_bag(features_of(slide))[0], wanted)


MOMENTS = {
    "tiling": (check, "tile_slide"),
    "hashing": (Extractor, "cached"),
    "encoding": (Replica, "__call__"),
    "storing": (Extractor, "_store"),
}


def once_before(monkeypatch, moment, change):
    owner, name = MOMENTS[moment]
    original = getattr(owner, name)

    def changing(*arguments):
        monkeypatch.setattr(owner, name, original)
        change()
        return original(*arguments)

    monkeypatch.setattr(owner, name, changing)


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("change", ["renamed over", "written over", "cut", "removed", "mask"])
def test_a_slide_that_changes_fails_alone_and_is_not_cached(tmp_path, monkeypatch, moment, change):
    slide = write_slide(tmp_path / "slides" / "a.tiff", scene(0))
    write_slide(tmp_path / "slides" / "b.tiff", scene(1))
    new = write_slide(tmp_path / "new.tiff", scene(0, LESION))
    mask = tmp_path / "masks" / "a.png"
    mask.parent.mkdir()
    Image.new("L", (80, 64), 255).save(mask)
    changes = {
        "renamed over": lambda: new.replace(slide),
        "written over": lambda: shutil.copyfile(new, slide),
        "cut": lambda: os.truncate(slide, 100),
        "removed": slide.unlink,
        "mask": lambda: Image.new("L", (160, 128), 255).save(mask),
    }
    once_before(monkeypatch, moment, changes[change])
    options = {"encoder": "tiny", "masks": mask.parent, "cache": tmp_path / "cache", "workers": 1}
    failed = pgcidl.extract(slide.parent, tmp_path / "out", **options).failed
    assert list(failed) == ["a"]
    name = "a.png" if change == "mask" else "a.tiff"
    assert failed["a"].startswith(f"{name} was {'removed' if change == 'removed' else 'replaced'}")
    assert len(list(tmp_path.glob("cache/*/features/*"))) == 1


@pytest.mark.parametrize("change", ["added", "removed", "replaced"])
def test_any_file_of_a_slide_counts(tmp_path, monkeypatch, change):
    for slide in "ab":
        (tmp_path / "tiles" / slide).mkdir(parents=True)
        for number in range(3):
            tile = Image.new("RGB", (SIDE, SIDE), (ord(slide), number, 0))
            tile.save(tmp_path / "tiles" / slide / f"{number}.png")
    path = tmp_path / "tiles" / "a" / ("3.png" if change == "added" else "2.png")
    once_before(
        monkeypatch, "hashing", path.unlink if change == "removed" else lambda: tile.save(path)
    )
    options = {"encoder": "tiny", "tile_folders": True, "cache": tmp_path / "cache"}
    failed = pgcidl.extract(tmp_path / "tiles", tmp_path / "out", **options).failed
    assert list(failed) == ["a"]
    assert "while the command ran" in failed["a"]
    assert len(list(tmp_path.glob("cache/*/features/*"))) == 1


def test_the_same_command_takes_in_a_slide_that_had_changed(trained, tmp_path, monkeypatch):
    slide = write_slide(tmp_path / "slides" / "a.tiff", scene(50))
    write_slide(tmp_path / "slides" / "b.tiff", scene(51))
    once_before(monkeypatch, "encoding", lambda: write_slide(slide, scene(50, LESION)))
    for status, answer in (("changed", ""), ("ok", "tumour")):
        out = pgcidl.predict(trained, slide.parent, tmp_path / "out", maps="none", workers=1).out
        row = next(row for row in rows_of(out / "predictions.csv") if row["slide_id"] == "a")
        assert (row["status"], row["prediction"]) == (status, answer)
