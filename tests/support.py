"""Small drawn slides, a small encoder, and readers of the output files."""

import csv
import dataclasses
import json
import os
import shlex
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tifffile
import torch
from other_tools import SIDE_PX, write_h5
from PIL import Image
from torch import nn

import pgcidl
from pgcidl._notices import Notices
from pgcidl._units import Tiling
from pgcidl.cli.app import main
from pgcidl.dataset.discover import read_table
from pgcidl.dataset.tables.columns import ColumnSpec
from pgcidl.encoders.spec import EncoderSpec
from pgcidl.models.registry import MODELS
from pgcidl.results.answers import ClassAnswer
from pgcidl.settings import InspectSettings

GLASS, STROMA, LESION = (244, 244, 244), (230, 160, 200), (110, 50, 140)
SIDE = 32
GPU = os.environ.get("PGCIDL_TEST_GPU", "cuda")  # "cpu" tries the tests themselves without one
ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared" / "data"


def shared_file(name):
    if not (SHARED / name).exists():
        pytest.skip(f"the real file {name} is not in ../shared/data")
    return SHARED / name


def run_documented(page, word, *flags):
    """Run each of the page's commands that has `word` in it, with these flags added."""
    lines = (ROOT / "docs" / page).read_text().splitlines()
    commands = [line for line in lines if line.startswith("pgcidl ") and word in line]
    assert commands
    for command in commands:
        with pytest.raises(SystemExit, match=r"^0$"):
            main([*shlex.split(command, comments=True)[1:], "--workers=1", *flags])


def _tiny_network(tile_px):
    return nn.Sequential(
        nn.Conv2d(3, 12, 8, stride=8),
        nn.BatchNorm2d(12),
        nn.Tanh(),
        nn.Dropout(0.1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )


def tiny_spec(seed=0):
    """An encoder with batch norm and dropout, whose 'pretrained' weights come from `seed`."""

    def pretrained(tile_px, folder):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return _tiny_network(tile_px)

    grey = (0.5, 0.5, 0.5)
    return EncoderSpec("tiny", Tiling(float(SIDE), SIDE), grey, grey, _tiny_network, pretrained)


@contextmanager
def short_default_training():
    """At most four epochs by default, which is also the length of a warm start."""
    with pytest.MonkeyPatch.context() as patch:
        for model in MODELS.values():
            if model.recipe:
                epochs = min(4, model.recipe.epochs)
                patch.setattr(model, "recipe", dataclasses.replace(model.recipe, epochs=epochs))
        yield


def scene(seed=0, lesion=None):
    """8 × 10 tiles of glass around 6 × 8 of tissue, of which 3 × 4 have the colour `lesion`."""
    rng = np.random.default_rng(seed)
    cells = np.full((8, 10, 3), GLASS, float)
    cells[1:7, 1:9] = STROMA
    if lesion:
        cells[2:5, 2:6] = lesion
    cells[1:7, 1:9] += rng.normal(0, 5, (6, 8, 3))
    return cells.clip(0, 255).astype(np.uint8).repeat(SIDE, 0).repeat(SIDE, 1)


def write_slide(path, image, mpp=1.0, factors=(1, 4)):
    """`mpp` is one number, one for x and one for y, or None to state no scale."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as tiff:
        for factor in factors:
            scale = {}
            if mpp is not None:
                resolution = tuple(1e4 / np.broadcast_to(mpp, 2) / factor)
                scale = {"resolution": resolution, "resolutionunit": "CENTIMETER"}
            tiff.write(
                np.asarray(Image.fromarray(image).reduce(factor)),
                tile=(64, 64),
                photometric="rgb",
                compression="zlib",
                subfiletype=int(factor > 1),
                metadata=None,
                **scale,
            )
    return path


def write_with_bounds(path, image, left, top):
    """A tiled TIFF that has no tiles to the left of, or above, this corner."""
    tifffile.imwrite(path, image, tile=(64, 64), compression="zlib", metadata=None)
    ys, xs = (corners.ravel() for corners in np.mgrid[: len(image) : 64, : image.shape[1] : 64])
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for tag in (tiff.pages[0].tags[name] for name in ("TileOffsets", "TileByteCounts")):
            tag.overwrite(np.where((xs >= left) & (ys >= top), tag.value, 0).tolist())


def heeding_bounds():
    """Treat such a TIFF as a scanner's file, whose scanned area QuPath counts from."""
    return mock.patch("pgcidl.slides.formats.vendor._WITHOUT_BOUNDS", ())


def damage_first_level(path):
    """Garble the full-resolution pixels, and leave the overview readable."""
    damage_tiles(path, 0, slice(None))


def damage_tiles(path, level, numbers):
    with tifffile.TiffFile(path) as tiff:
        spans = np.c_[tiff.pages[level].dataoffsets, tiff.pages[level].databytecounts][numbers]
    content = bytearray(path.read_bytes())
    for start, length in spans.tolist():
        content[start : start + length] = b"\xff" * length
    path.write_bytes(content)


def write_table(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_bags(folder, rows, bags):
    """Write each row's features (tiles, width) as s000 and so on. Return the folder and table."""
    tiling = {"coords": {"patch_size": SIDE_PX, "patch_level": 0}}
    named = []
    for number, (row, features) in enumerate(zip(rows, bags, strict=True)):
        name = f"s{number:03d}"
        corners = np.stack(np.divmod(np.arange(len(features)), 4), 1) * SIDE_PX
        write_h5(folder / f"bags/{name}.h5", {"features": features, "coords": corners}, tiling)
        named.append({"slide_id": name, "patient_id": f"p{number:03d}"} | row)
    return folder / "bags", write_table(folder / "labels.csv", named)


def train_on_bags(folder, rows, bags, **options):
    quick = {"maps": "none", "device": "cpu", "workers": 1}
    return pgcidl.train(*write_bags(folder, rows, bags), folder / "run", **quick | options)


def read_rows(*tables, notices=None, need_labels=True, covariates=None, **columns):
    notices = Notices() if notices is None else notices
    settings = InspectSettings.of(inputs="", **columns)
    spec = ColumnSpec.of(settings.table, settings.outcome, covariates)
    table = read_table(tables, spec, notices, need_labels=need_labels)
    notices.stop_on_faults()
    return list(table.rows)


def messages(notices):
    return list(map(str, notices))


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def json_of(path):
    return json.loads(path.read_text())


def probabilities_of(out):
    return {
        row["slide_id"]: [float(value) for name, value in row.items() if name.startswith("prob_")]
        for row in rows_of(out / "predictions.csv")
        if row["status"] == "ok"
    }


def contents_of(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }


def answer_of(could_be=None, **probabilities):
    prediction = max(probabilities, key=probabilities.get)
    return ClassAnswer(prediction=prediction, probabilities=probabilities, conformal_set=could_be)
