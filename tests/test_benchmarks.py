"""The benchmarks are too slow to run here, but each must still start."""

import pkgutil
import re
import runpy
import sys

import pytest
from glands import VALUES
from support import ROOT, contents_of

import pgcidl

FOLDER = ROOT / "benchmarks"


@pytest.fixture(autouse=True)
def _beside_the_benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.py")), ids=lambda path: path.stem)
def test_a_benchmark_imports_finds_what_it_patches_and_gives_its_help(path, monkeypatch, capsys):
    names = runpy.run_path(path)
    text = path.read_text()
    for patched in re.findall(r'patch\("([\w.]+)"', text):
        assert callable(pkgutil.resolve_name(patched))
    if "ArgumentParser(" in text:
        monkeypatch.setattr(sys, "argv", [path.name, "--help"])
        with pytest.raises(SystemExit, match=r"^0$"):
            names["main"]()
        assert capsys.readouterr().out.startswith("usage: ")


def test_a_run_without_pictures_has_the_same_maps_and_can_be_scored(
    train_fine, fine_run, glands, tmp_path
):
    with runpy.run_path(FOLDER / "no_pictures.py")["no_pictures"]():
        out = train_fine(tmp_path / "run").out
        masks = {"annotations": glands.masks, "mask_values": VALUES}
        assert pgcidl.evaluate(out, glands.labels, **masks).metrics["pixel_auc"]["value"] > 0.9
    assert not list(out.rglob("overview.png"))
    found = contents_of(out / "slides")
    wanted = contents_of(fine_run / "slides")
    for name in ("tiles.csv", "slide.json", "fine-factors.png", "fine-scores.tiff"):
        assert found[f"g21/{name}"] == wanted[f"g21/{name}"]
