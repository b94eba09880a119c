"""How `v1.tar.xz` was made, with commit a185fe0. It is a record: the archive is never made again.

All slides are synthetic, and the encoder is a tiny transformer with random weights.
`commands.json` in the archive has each folder's command, and `expected/` has the release's answers.
"""

import dataclasses
import json
import os
import shutil
import sys
import tarfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import h5py
import timm
import torch
from browsing import ask, slide_path, viewing
from safetensors.torch import save_file
from support import LESION, scene, write_slide, write_table

from pgcidl.cli.app import main
from pgcidl.encoders import registry

SLIDES = "slides --encoder stored-tiny"
END_TO_END = "train slides --labels split.csv --encoder encoder --end-to-end --encoder-lr 1e-3"
COMMANDS = {
    "features": f"extract {SLIDES}",
    "pgcidl-v1": f"train {SLIDES} --labels split.csv",
    "pgcidl-paper": f"train {SLIDES} --labels labels.csv --model pgcidl-paper --folds 2 "
    "--stain reinhard --maps errors",
    "baseline": "train features --labels split.csv --model abmil --model-option hidden=8 "
    "--class-weighting --sensitivity 0.5 --maps none",
    "grades": "train other-features --labels grades.csv --ordinal --level patient --folds 2 "
    "--slide-mpp 0.5 --maps none",
    "end-to-end": f"{END_TO_END} --epochs 2 --maps none",
    "predicted": "predict pgcidl-v1 new-slides",
    "comparison": f"compare {SLIDES} --labels split.csv --models pgcidl,mean --maps none",
    "unfinished": f"train {SLIDES} --labels labels.csv --folds 3 --maps none",
    "unfinished-end-to-end": f"{END_TO_END} --epochs 2 --maps none",
}
# Each is stopped just before the Nth file with this name would be complete.
STOPS = {
    "unfinished": ("head-1.safetensors", 1),
    "unfinished-end-to-end": ("checkpoint.safetensors", 3),
}
NEW_INPUTS = {
    **dict.fromkeys(("pgcidl-v1", "pgcidl-paper", "baseline", "end-to-end"), "new-slides"),
    "comparison/mean": "new-slides",
    "grades": "other-features/s03.h5",
}


def run(line):
    try:
        main([*line.split(), *["--workers=1", "--device=cpu", "--cache=cache"] * ("--out" in line)])
    except SystemExit as stopped:
        assert stopped.code == 0, line


def write_inputs():
    rows = [
        {"slide_id": f"s{n:02d}", "label": ("normal", "tumour")[n % 2], "patient_id": f"p{n // 2}"}
        for n in range(16)
    ]
    for n, row in enumerate(rows):
        row["site"] = ("north", "Zürich")[n // 2 % 2]
        write_slide(Path(f"slides/s{n:02d}.tiff"), scene(n, LESION if n % 2 else None))
    write_slide(Path("new-slides/new.tiff"), scene(99, LESION))
    write_table(Path("labels.csv"), rows)
    splits = ["train"] * 14 + ["test"] * 2
    write_table(Path("split.csv"), [r | {"split": s} for r, s in zip(rows, splits, strict=True)])
    grades = [r | {"label": f"grade {n // 2 % 3}", "site": ""} for n, r in enumerate(rows)]
    write_table(Path("grades.csv"), grades)
    ring = [[64, 64], [192, 64], [192, 160], [64, 160]]
    geometry = {"type": "Polygon", "coordinates": [ring]}
    feature = {"type": "Feature", "geometry": geometry, "properties": {"classification": "Tumor"}}
    Path("outlines").mkdir()
    Path("outlines/s15.geojson").write_text(json.dumps(feature))


def write_encoder():
    arguments = {"img_size": 32, "patch_size": 8, "embed_dim": 12, "depth": 1, "num_heads": 1}
    config = {"architecture": "vit_tiny_patch16_224", "model_args": arguments}
    config["pretrained_cfg"] = {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.5] * 3}
    torch.manual_seed(0)
    network = timm.create_model(config["architecture"], num_classes=0, **arguments)
    Path("encoder").mkdir()
    Path("encoder/config.json").write_text(json.dumps(config))
    save_file(network.state_dict(), "encoder/model.safetensors")
    spec = registry.local_encoder(Path("encoder").absolute())
    registry.PRESETS["stored-tiny"] = dataclasses.replace(spec, name="stored-tiny")


def write_other_features():
    """Our features, laid out as STAMP stores its own."""
    Path("other-features").mkdir()
    for path in Path("features").iterdir():
        with h5py.File(path) as own, h5py.File(Path("other-features", path.name), "w") as other:
            other.update(feats=own["features"][()], coords=own["coords"][()].astype(float))
            other.attrs.update(extractor="tiny", tile_size_um=32.0, unit="um")


def run_until(line, name, count):
    seen, replace = [], Path.replace

    def replacing(partial, path):
        seen.extend([path] * (path.name == name))
        if len(seen) == count:
            raise InterruptedError
        return replace(partial, path)

    with mock.patch.object(Path, "replace", replacing), suppress(AssertionError):
        run(line)


def keep_answers(folder, name):
    target = Path("expected", f"{name.replace('/', '-')}.csv")
    target.parent.mkdir(exist_ok=True)
    shutil.copyfile(Path(folder, "predictions.csv"), target)
    shutil.rmtree(folder)


def make(archive):
    write_inputs()
    write_encoder()
    for folder, command in COMMANDS.items():
        if folder in STOPS:
            run_until(f"{command} --out {folder}", *STOPS[folder])
            shutil.copytree(folder, "scratch")
            run(f"{command} --out scratch")
            keep_answers("scratch", folder)
        else:
            run(f"{command} --out {folder}")
        if folder == "features":
            write_other_features()
    for folder, inputs in NEW_INPUTS.items():
        run(f"predict {folder} {inputs} --maps none --out scratch")
        keep_answers("scratch", folder)
    run("evaluate pgcidl-v1 --labels split.csv --annotations outlines")
    with viewing(Path("pgcidl-v1")) as link:
        review = {"reader": "a test", "verdict": "right", "comment": "=synthetic, é"}
        ask(link, f"{slide_path(link, 's15')}/models/0/review", review)
    Path("commands.json").write_text(json.dumps({"made": COMMANDS, "predicts": NEW_INPUTS}))
    with tarfile.open(archive, "w:xz") as tar:
        tar.add(".", filter=lambda entry: entry.replace(uname="", gname="", deep=False))


if __name__ == "__main__":
    archive, scratch = map(Path, sys.argv[1:])
    archive = archive.absolute()
    scratch.mkdir()
    os.chdir(scratch)
    with (
        mock.patch("pgcidl.workflows._runtime.fastest_precision", lambda device: "float32"),
        mock.patch("pgcidl.training.checkpoint.Checkpoint.is_due", lambda self: False),
    ):
        make(archive)
