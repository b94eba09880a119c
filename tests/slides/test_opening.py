import numpy as np
import pytest
from PIL import Image
from slides.helpers import (
    IMAGE,
    inspected,
)
from support import (
    SIDE,
    shared_file,
    write_slide,
)

import pgcidl
from pgcidl._errors import SlideError
from pgcidl.slides.opening import files_of
from pgcidl.slides.reader import SlideReader


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("junk.svs", "cut off, damaged, or not a slide"),
        ("alone.mrxs", "needs its data folder, alone"),
        ("other.kfb", "does not read .kfb slides"),
    ],
)
def test_a_file_that_cannot_be_opened_is_named_with_the_cause(tmp_path, name, message):
    (tmp_path / name).write_text("not a slide")
    with pytest.raises(SlideError, match=f"{name}.*{message}"):
        SlideReader(tmp_path / name)


@pytest.mark.parametrize("name", ["a.tiff", "strips.tif", "a.png", "a.jpg"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.5])
def test_a_cut_off_file_fails_by_name(tmp_path, name, kept):
    path = tmp_path / name
    write_slide(path, IMAGE) if name == "a.tiff" else Image.fromarray(IMAGE).save(path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    found = pgcidl.inspect(path, slide_mpp=1, tile_um=SIDE)
    assert found["slides"][0]["status"] in ("unreadable", "corrupt")
    assert found["problems"][0].startswith(name)


@pytest.mark.parametrize(
    ("name", "error"),
    [("CMU-1-Small-Region.jpeg.tiff", 5), ("CMU-1-Small-Region.webp.tiff", 5), ("cmu-1-dicom", 0)],
)
def test_real_conversions_have_the_tissue_and_colours_of_their_source(name, error):
    paths = shared_file(f"slides/{name}"), shared_file("slides/cmu-1-small-region.svs")
    found, wanted = (inspected(path, slide_mpp=0.499) for path in paths)
    assert found["tiles"] == pytest.approx(wanted["tiles"], rel=0.05)
    assert (wanted["mpp"], wanted["width"], wanted["height"]) == (0.499, 2220, 2967)
    with SlideReader(paths[0]) as converted, SlideReader(paths[1]) as source:
        a, b = (r.read((900, 900, 1500, 1500), (150, 150)) for r in (converted, source))
    assert np.abs(a.astype(int) - b).mean() <= error


def test_a_missing_file_is_not_called_damaged(tmp_path):
    with pytest.raises(SlideError, match=r"a\.svs cannot be opened"):
        SlideReader(tmp_path / "a.svs")


def test_a_slides_files_include_those_beside_it(tmp_path):
    (tmp_path / "a").mkdir()
    for name in ("a.mrxs", "a/Data.dat", "a/.hidden", "b1.jpg", "other.jpg"):
        (tmp_path / name).touch()
    (tmp_path / "b.vms").write_text("[Virtual Microscope Specimen]\nImageFile=b1.jpg\n")
    assert [file.name for file in files_of(tmp_path / "a.mrxs")] == ["a.mrxs", "Data.dat"]
    assert [file.name for file in files_of(tmp_path / "b.vms")] == ["b.vms", "b1.jpg"]
