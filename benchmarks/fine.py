"""Fine maps on real fields with masks, held out by their given folds and pooled over pixels.

WSSS and EBHI each have `images/`, `masks/` and a `labels.csv`.
"""

import argparse
import logging
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import pgcidl
from pgcidl.evaluation.pixels import TITLES

LUNG_VALUES = "1=tumour,2=microenvironment,3=background"


def scored(fields: Path, table: pd.DataFrame, out: Path, values: str, **options) -> dict:
    """Train with --fine, and score the held-out fields against their masks."""
    masks, flags = options.pop("masks", fields / "masks"), {"mask_values": values}
    out.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(labels := out.with_suffix(".csv"), index=False)
    pgcidl.train(
        fields / "images",
        labels,
        out,
        fine=True,
        **options,
        **flags if "outlines" in options else {},
    )
    metrics = pgcidl.evaluate(out, labels, annotations=masks, **flags).metrics
    return {name: round(metrics[name]["value"], 4) for name in TITLES if name in metrics}


def some_masks(fields: Path, names: list[str], folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        shutil.copy(fields / "masks" / f"{name}.png", folder)
    return folder


def main() -> None:
    rows = "outlined", "outlined-normal", "five", "share", "ebhi"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wsss", type=Path)
    parser.add_argument("ebhi", type=Path)
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    logging.getLogger("pgcidl").setLevel(logging.ERROR)
    lung, shared = pd.read_csv(args.wsss / "labels.csv"), {"workers": args.workers}
    lung["label"], everything = lung.tumour, {"outlines": args.wsss / "masks", **shared}
    for row in args.rows:
        out = args.work / row
        if row.startswith("outlined"):
            normal = {"normal_class": "0"} if row == "outlined-normal" else {}
            print(row, scored(args.wsss, lung, out, LUNG_VALUES, **everything, **normal))
        elif row == "five":  # each fold has five outlined training fields of its own
            for fold, rng in enumerate(np.random.default_rng(0).spawn(4)):
                split = lung.assign(split=np.where(lung.fold == fold, "test", "train")).drop(
                    columns="fold"
                )
                five = split.query("split == 'train' and tumour").slide_id.sample(
                    5, random_state=rng
                )
                outlines = some_masks(args.wsss, list(five), out / f"outlines-{fold}")
                found = scored(
                    args.wsss, split, out / str(fold), LUNG_VALUES, outlines=outlines, **shared
                )
                print(row, fold, found)
        elif row == "share":
            masks = (np.array(Image.open(args.wsss / "masks" / f"{n}.png")) for n in lung.slide_id)
            shares = lung.assign(label=[(mask == 1).sum() / (mask > 0).sum() for mask in masks])
            print(row, scored(args.wsss, shares, out, LUNG_VALUES, regression=True, **shared))
        else:
            colon = pd.read_csv(args.ebhi / "labels.csv")
            colon["label"] = colon.label.where(colon.label == "benign", "neoplastic")
            names = list(colon.slide_id[colon.label != "benign"])
            masks = some_masks(args.ebhi, names, args.work / "neoplastic-masks")
            print(
                row, scored(args.ebhi, colon, out, "1=tumour,0=background", masks=masks, **shared)
            )


if __name__ == "__main__":
    main()
