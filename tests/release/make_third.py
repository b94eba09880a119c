"""How `third.tar.xz` was made. It is a record: the archive is never made again.

It has what 0.3.0 added: version 2 of the formats, `pgcidl-v3`, cells in feature files, repeats,
subgroups, paired runs, tissue types, regions and slide embeddings. All inputs are synthetic.
"""

import json
import os
import sys
import tarfile
from pathlib import Path
from unittest import mock

import h5py
import shapely
from browsing import ask, slide_path, viewing
from glands import HEIGHT, WIDTH
from make_second import STROKE, write_inputs
from make_v1 import keep_answers, run, run_until
from other_tools import write_h5

SLIDES = "train slides --labels labels.csv --encoder tiny-tokens"
BAGS = "train bags --labels outcomes.csv --maps none"
END_TO_END = f"{SLIDES} --end-to-end --steps 4 --maps none"
COMMANDS = {
    "fine": f"{SLIDES} --fine",
    "end-to-end": END_TO_END,
    "regions": f"{SLIDES} --regions halves --maps none",
    "revised": f"{BAGS} --label-column BRAF --repeats 2 --learning-curve --by stage",
    "baseline": f"{BAGS} --label-column BRAF --model abmil --epochs 2",
    "survival": f"{BAGS} --time-column months --event-column died --covariates age,stage",
    "number": f"{BAGS} --label-column size --regression --splits splits",
    "targets": f"{BAGS} --label-column BRAF --label-column old",
    "embeddings": "train vectors --labels outcomes.csv --label-column BRAF",
    "unfinished": END_TO_END,
    "features": "extract slides/g21.tiff --encoder tiny-tokens --fine",
    "explored": "explore slides --labels labels.csv --encoder tiny-tokens",
    "paired": "compare --runs revised baseline",
}
NEW_INPUTS = {
    **dict.fromkeys(("fine", "end-to-end"), "slides/g21.tiff"),
    **dict.fromkeys(("revised", "baseline", "survival", "number"), "bags/s59a.h5"),
    "targets/targets/BRAF": "bags/s59a.h5",
    "regions": "slides/g21.tiff --regions halves",
    "embeddings": "vectors/s59a.h5",
}


def write_further_inputs():
    for path in Path("bags").iterdir():
        with h5py.File(path) as file:
            write_h5(Path("vectors", path.name), {"features": file["features"][:].mean(0)})
    halves = {"left": (0, 0, WIDTH / 2, HEIGHT), "right": (WIDTH / 2, 0, WIDTH, HEIGHT)}
    outlines = [
        {"type": "Feature", "geometry": shapely.box(*box).__geo_interface__, "properties": named}
        for named, box in (({"name": name}, box) for name, box in halves.items())
    ]
    Path("halves").mkdir()
    for slide in Path("slides").iterdir():
        content = {"type": "FeatureCollection", "features": outlines}
        Path("halves", f"{slide.stem}.geojson").write_text(json.dumps(content))


def make(archive):
    write_inputs()
    write_further_inputs()
    for folder, command in COMMANDS.items():
        if folder == "unfinished":
            run_until(f"{command} --out {folder}", "checkpoint.safetensors", 2)
        else:
            run(f"{command} --out {folder}")
    for folder, inputs in NEW_INPUTS.items():
        run(f"predict {folder} {inputs} --maps none --out scratch")
        keep_answers("scratch", folder)
    for folder in ("fine", "explored"):
        Path(folder, "tissue_type_names.csv").write_text("type,name\n1,stroma\n")
        run(f"{COMMANDS[folder]} --out {folder}")
    with viewing(Path("fine")) as link:
        model = f"{slide_path(link, 'g21')}/models/0"
        ask(link, f"{model}/corrections", {"reader": "a test", "add": STROKE})
        ask(link, f"{model}/review", {"reader": "a test", "verdict": "right", "comment": "é"})
    Path("commands.json").write_text(json.dumps({"made": COMMANDS, "predicts": NEW_INPUTS}))
    with tarfile.open(archive, "w:xz") as tar:
        tar.add(".", filter=lambda entry: entry.replace(uname="", gname="", deep=False))


if __name__ == "__main__":
    archive, scratch = map(Path, sys.argv[1:])
    archive = archive.absolute()
    scratch.mkdir()
    os.chdir(scratch)
    with (
        mock.patch("pgcidl.compute.runtime.fastest_precision", lambda device: "float32"),
        mock.patch("pgcidl.training.encoder_trainer.Checkpoint.is_due", lambda self: False),
    ):
        make(archive)
