"""How `second.tar.xz` was made. It is a record: the archive is never made again.

It has what the second release added: `pgcidl-v2`, fine maps, outlines, corrections, survival,
numbers, covariates, several targets and given splits. All slides and features are synthetic.
"""

import json
import os
import sys
import tarfile
from pathlib import Path
from unittest import mock

from browsing import ask, slide_path, viewing
from glands import VALUES, gland_cohort, stored_token_spec, token_spec
from make_v1 import keep_answers, run, run_until
from outcomes import outcome_cohort
from safetensors.torch import save_file
from support import write_table

from pgcidl.encoders import registry

SLIDES = "train slides --labels labels.csv --encoder tiny-tokens"
BAGS = "train bags --labels outcomes.csv --maps none"
END_TO_END = f"{SLIDES} --end-to-end --recipe paper --encoder-lr 1e-3 --epochs 2 --maps none"
COMMANDS = {
    "fine": f"{SLIDES} --fine",
    "outlined": f"{SLIDES} --fine --outlines masks --mask-values {VALUES} --maps none",
    "end-to-end": END_TO_END,
    "grades": f"{BAGS} --label-column grade --ordinal --classes normal,low,high",
    "survival": f"{BAGS} --time-column months --event-column died --covariates age,stage",
    "number": f"{BAGS} --label-column size --regression --splits splits",
    "targets": f"{BAGS} --label-column BRAF --label-column old",
    "unfinished": END_TO_END,
}
NEW_INPUTS = {
    **dict.fromkeys(("fine", "outlined", "end-to-end"), "slides/g21.tiff"),
    **dict.fromkeys(("grades", "survival", "number", "targets/targets/BRAF"), "bags/s59a.h5"),
}
STROKE = {"factor": "tumour", "ring": [100, 100, 170, 100, 170, 170]}


def write_inputs():
    rows = outcome_cohort(Path()).rows
    for row in rows:
        grade = ("normal", "low", "high")[int(row["size"] > 530) + int(row["size"] > 565)]
        number = int(row["patient_id"][1:])
        row |= {"grade": grade, "old": int(row["age"] > 60), "site": "abc"[number // 2 % 3]}
        row["split"] = "test" if number >= 52 else "train"
        del row["fold"]
    write_table(Path("outcomes.csv"), rows)
    Path("splits").mkdir()
    for fold, tested in enumerate(("p0", "p1")):
        sides = ("test" if row["patient_id"].startswith(tested) else "train" for row in rows)
        split = [{"slide_id": r["slide_id"], "split": s} for r, s in zip(rows, sides, strict=True)]
        write_table(Path(f"splits/{fold}.csv"), split)
    rows = gland_cohort(Path()).rows
    write_table(Path("labels.csv"), rows[:16] + rows[20:])
    save_file(token_spec().pretrained(32, None).state_dict(), "encoder.safetensors")
    registry.PRESETS["tiny-tokens"] = stored_token_spec(Path("encoder.safetensors"))


def make(archive):
    write_inputs()
    for folder, command in COMMANDS.items():
        if folder == "unfinished":
            run_until(f"{command} --out {folder}", "checkpoint.safetensors", 3)
        else:
            run(f"{command} --out {folder}")
    for folder, inputs in NEW_INPUTS.items():
        run(f"predict {folder} {inputs} --maps none --out scratch")
        keep_answers("scratch", folder)
    run("predict outlined slides/g21.tiff --fine --out painted")
    with viewing(Path("fine")) as link:
        change = {"reader": "a test", "add": STROKE}
        ask(link, f"{slide_path(link, 'g21')}/models/0/corrections", change)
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
        mock.patch("pgcidl.training.checkpoint.Checkpoint.is_due", lambda self: False),
        mock.patch("pgcidl.inference.fine.OF_TOKENS", ["tiny-tokens"]),
    ):
        make(archive)
