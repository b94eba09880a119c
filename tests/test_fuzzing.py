"""Damaged copies of good files give a result or a clear error. PGCIDL_FUZZ sets how many."""

import gzip
import json
import os
import random
import re
import resource
import shutil

import h5py
import numpy as np
import openpyxl
import psutil
import pytest
from glands import mask_of
from PIL import Image
from support import read_rows

from pgcidl import PgcidlError
from pgcidl._errors import SlideError
from pgcidl._units import Geometry
from pgcidl.features.bags import BagFile
from pgcidl.inference.predictor import Predictor
from pgcidl.outlines.marks import read_marks
from pgcidl.runs.model import ModelFolder
from pgcidl.runs.run import FinishedRun
from pgcidl.runs.slides import SlideRecords
from pgcidl.runs.tables import read_predictions

COUNT = int(os.environ.get("PGCIDL_FUZZ", "30"))
WORDS = [
    b"",
    b"null",
    b"-1",
    b"0",
    b"1e999",
    b"NaN",
    b"[]",
    b"{}",
    b'"',
    b'"x"',
    b"\0",
    b"\xff",
    b"\n",
    b",",
    b"9" * 30,
    b"true",
]
TABLE = (
    "slide_id,patient,label,mpp,Set,months,died,age\na,1,x,0.5,train,3.5,1,60\nb,2,y,,test,7,0,NA\n"
)
RING = [[0, 0], [90, 0], [90, 90], [0, 0]]
POINTS = "".join(f'<{{0}} Order="{n}" X="{x}" Y="{y}"/>' for n, (x, y) in enumerate(RING))
TEXTS = {
    "table.csv": TABLE,
    "splits.csv": ",train,val,test\n0,a,b,c\n1,d,,\n",
    "qupath.geojson": json.dumps(
        [
            {
                "type": "Feature",
                "geometry": {"type": "Polygon", "coordinates": [RING]},
                "properties": {"classification": {"name": "Tumor"}},
            }
        ]
    ),
    "asap.xml": '<ASAP_Annotations><Annotation Type="Polygon" PartOfGroup="_0">'
    f"{POINTS.format('Coordinate')}</Annotation></ASAP_Annotations>",
    "scope.xml": '<Annotations><Annotation Name="Tumor"><Region Type="2">'
    f"{POINTS.format('Vertex')}</Region></Annotation></Annotations>",
}


@pytest.fixture(autouse=True)
def _caps():
    """A gigabyte and a minute of the processor's time beyond what is used so far."""
    process = psutil.Process()
    room = {
        resource.RLIMIT_AS: process.memory_info().vms + 2**30,
        resource.RLIMIT_CPU: int(sum(process.cpu_times()[:2])) + 60 + COUNT // 10,
    }
    before = {kind: resource.getrlimit(kind) for kind in room}
    for kind, limit in room.items():
        resource.setrlimit(kind, (limit, before[kind][1]))
    yield
    for kind, limits in before.items():
        resource.setrlimit(kind, limits)


def damaged(content, rng):
    for _ in range(rng.randint(1, 2)):
        words = list(re.finditer(rb'"[^"]*"|[\w.-]+', content))
        start = rng.randrange(len(content) + 1)
        start, end = (
            rng.choice(words).span()
            if words and rng.random() < 0.7
            else (start, start + rng.choice([1, 1, 4, 10**9]))
        )
        is_text = content[:50].isascii() and b"\0" not in content[:50]
        new = rng.choice(WORDS) if is_text else rng.randbytes(min(end - start, 8))
        content = content[:start] + new + content[end:]
    return content


def fuzz(path, read):
    read()
    content, refusals = path.read_bytes(), 0
    for seed in range(COUNT):
        path.write_bytes(damaged(content, random.Random(f"{path.name} {seed}")))
        try:
            read()
        except (PgcidlError, SlideError) as error:
            refusals += bool(str(error))
    assert refusals


@pytest.mark.parametrize("name", ["table.csv", "splits.csv", "table.csv.gz", "table.xlsx"])
def test_tables(tmp_path, name):
    (path := tmp_path / name).write_bytes(
        TEXTS[name].encode() if name in TEXTS else gzip.compress(TABLE.encode(), mtime=0)
    )
    if name.endswith("xlsx"):
        book = openpyxl.Workbook()
        for line in TABLE.splitlines():
            book.active.append(line.split(","))
        book.save(path)
    outcome = {} if "splits" in name else {"time_column": "months", "event_column": "died"}
    fuzz(path, lambda: read_rows(path, need_labels=False, **outcome))


@pytest.mark.parametrize(
    "name", ["qupath.geojson", "asap.xml", "scope.xml", "mask.png", "mask.tif"]
)
def test_outlines(tmp_path, name):
    path, slide = tmp_path / name, Geometry(325, 260, 1.0, 32)
    path.write_text(TEXTS[name]) if name in TEXTS else Image.fromarray(mask_of(1)[::8, ::8]).save(
        path
    )
    points = np.arange(0.0, 200, 10)
    fuzz(
        path,
        lambda: read_marks(path, slide, (0, 0), {"1": 0}, in_order=False, source=path).at(
            points, points
        ),
    )


def test_feature_files(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.update(features=np.ones((40, 3)), coords=np.arange(80).reshape(40, 2) * 100)
        file["coords"].attrs.update(patch_size_level0=200, level0_width=9000, level0_height=9000)
    fuzz(path, lambda: BagFile.checked(path, 0.5).read())


@pytest.mark.parametrize(
    "name",
    [
        "run.json",
        "predictions.csv",
        "slides/s17/slide.json",
        "slides/s17/tiles.csv",
        "model/model.json",
        "model/calibration-0.json",
        "model/head-0.safetensors",
    ],
)
def test_stored_runs(trained, tmp_path, name):
    out = shutil.copytree(trained, tmp_path / "run")

    def read():
        if name.startswith("model"):
            return Predictor(ModelFolder.open(out)).calibrator((0,))
        run = FinishedRun.open(out)
        return read_predictions(run), run.scoring, SlideRecords(run).with_map("s17")

    fuzz(out / name, read)
