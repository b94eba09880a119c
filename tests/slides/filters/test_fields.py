"""A share of `benchmarks/quality.py`: all the filters together, on camera fields."""

import runpy
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image
from support import shared_file

quality = SimpleNamespace(**runpy.run_path(Path(__file__).parents[3] / "benchmarks/quality.py"))


def kept_pixels(folder, image, **options):
    image.save(folder / "a.jpg", quality=90)
    return quality.kept_pixels(folder / "a.jpg", 1, **options)


@pytest.mark.parametrize("number", range(1, 6))
def test_a_faded_or_soft_camera_field_keeps_its_tiles(number):
    kept = quality.kept_pixels(shared_file(f"fields/dropped/field-{number}.png"), 1)
    assert kept[::96, ::96].sum() >= 27


@pytest.mark.parametrize("change", quality.CHANGES)
@pytest.mark.parametrize(("number", "fine"), [(1, False), (3, True), (5, False)])
def test_a_field_is_kept_in_any_stain_and_light(tmp_path, number, fine, change):
    image = Image.open(shared_file(f"fields/dropped/field-{number}.png")).convert("RGB")
    assert kept_pixels(tmp_path, quality.CHANGES[change](image), fine=fine).mean() >= 0.95


@pytest.mark.parametrize("name", ["r220", "r224", "r298", "r398"])
def test_folds_and_the_dye_on_a_surgical_margin_are_no_pen(tmp_path, name):
    with zipfile.ZipFile(shared_file("fields/ocelot.zip")) as archive:
        (member,) = (path for path in archive.namelist() if path.endswith(f"{name}.jpg"))
        image = Image.open(archive.open(member)).convert("RGB")
    assert (kept_pixels(tmp_path, image) == kept_pixels(tmp_path, image, keep_ink=True)).all()


@pytest.mark.parametrize("fine", [False, True])
@pytest.mark.parametrize(("dust", "vignette"), [(False, False), (True, True)])
@pytest.mark.parametrize("light", quality.LIGHTS)
def test_bare_glass_is_refused(tmp_path, light, dust, vignette, fine):
    glass = quality.blank(quality.LIGHTS[light], dust=dust, vignette=vignette)
    assert kept_pixels(tmp_path, glass, fine=fine) is None
