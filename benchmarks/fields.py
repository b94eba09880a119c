"""Real microscope fields with masks, held out by their given folds. Maps are pooled over pixels.

WSSS and EBHI each have `images/`, `masks/` and a `labels.csv`. Finished runs are kept in the work
folder.
"""

import argparse
import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
from ocelot import MICROENVIRONMENT, TUMOUR, at_pixels
from PIL import Image
from sklearn.metrics import f1_score

import pgcidl
from pgcidl.evaluation.maps import TITLES

LUNG_VALUES = "1=tumour,2=microenvironment,3=background"
COLON_VALUES = "1=tumour,0=background"
GRADES = "benign", "low", "high", "carcinoma"


def trained(images: Path, table: pd.DataFrame, out: Path, **options):
    out.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(out.with_suffix(".csv"), index=False)
    return pgcidl.train(images, out.with_suffix(".csv"), out, **options)


def pixel_scores(out: Path, masks: Path, values: str) -> dict[str, float]:
    labels = out.with_suffix(".csv")
    metrics = pgcidl.evaluate(out, labels, annotations=masks, mask_values=values).metrics
    return {name: metrics[name]["value"] for name in TITLES if name in metrics}


def some_masks(fields: Path, names: pd.Series, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        shutil.copy(fields / "masks" / f"{name}.png", folder)
    return folder


def lung_table(fields: Path) -> pd.DataFrame:
    table = pd.read_csv(fields / "labels.csv")
    return table.assign(label=np.where(table.tumour, "tumour", "normal"))


def stroma_by_all_but_tumour(fields: Path, out: Path) -> float:
    """The Dice for stroma of a map that calls all tissue microenvironment unless it is tumour."""
    is_stroma, is_called = [], []
    for folder in (out / "slides").iterdir():
        mask = np.asarray(Image.open(fields / "masks" / f"{folder.name}.png"))
        cell_px = json.loads((folder / "slide.json").read_text())["fine_px"]
        cells = np.asarray(Image.open(folder / "fine-factors.png"))
        factors = at_pixels(cells, cell_px, mask.shape)[mask > 0]
        is_stroma.append(mask[mask > 0] == MICROENVIRONMENT)
        is_called.append(factors > TUMOUR)
    return f1_score(np.hstack(is_stroma), np.hstack(is_called))


def lung_labels(fields: Path, out: Path) -> dict[str, float]:
    trained(fields / "images", lung_table(fields), out, fine=True)
    plain = {"stroma by all but tumour": stroma_by_all_but_tumour(fields, out)}
    return pixel_scores(out, fields / "masks", LUNG_VALUES) | plain


def lung_masks(fields: Path, out: Path) -> dict[str, float]:
    taught = {"outlines": fields / "masks", "mask_values": LUNG_VALUES}
    trained(fields / "images", lung_table(fields), out, fine=True, **taught)
    return pixel_scores(out, fields / "masks", LUNG_VALUES)


def lung_five_masks(fields: Path, out: Path) -> dict[str, float]:
    """The mean of the folds, each with five outlined training fields of its own."""
    table = lung_table(fields)
    scores = []
    for fold, rng in enumerate(np.random.default_rng(0).spawn(4)):
        split = table.assign(split=np.where(table.fold == fold, "test", "train"))
        five = split.query("split == 'train' and tumour").slide_id.sample(5, random_state=rng)
        outlines = some_masks(fields, five, out / f"outlines-{fold}")
        options = {"fine": True, "outlines": outlines, "mask_values": LUNG_VALUES}
        trained(fields / "images", split.drop(columns="fold"), out / str(fold), **options)
        scores.append(pixel_scores(out / str(fold), fields / "masks", LUNG_VALUES))
    return pd.DataFrame(scores).mean().to_dict()


def lung_share(fields: Path, out: Path) -> dict[str, float]:
    table = lung_table(fields)
    masks = (np.array(Image.open(fields / "masks" / f"{name}.png")) for name in table.slide_id)
    shares = [(mask == TUMOUR).sum() / (mask > 0).sum() for mask in masks]
    trained(fields / "images", table.assign(label=shares), out, fine=True, regression=True)
    return pixel_scores(out, fields / "masks", LUNG_VALUES)


def colon_labels(fields: Path, out: Path) -> dict[str, float]:
    table = pd.read_csv(fields / "labels.csv")
    table["label"] = table.label.where(table.label == "benign", "neoplastic")
    trained(fields / "images", table, out, fine=True)
    masks = some_masks(fields, table.slide_id[table.label != "benign"], out.with_name("masks"))
    return pixel_scores(out, masks, COLON_VALUES)


def colon_grades(fields: Path, out: Path, **options) -> dict[str, float]:
    table = pd.read_csv(fields / "labels.csv")
    options |= {"classes": GRADES, "ordinal": True, "maps": "none"}
    metrics = trained(fields / "images", table, out, **options).metrics
    return {name: metrics[name]["value"] for name in ("auc", "quadratic_kappa")}


ROWS = {
    "lung-labels": (lung_labels, {}),
    "lung-masks": (lung_masks, {}),
    "lung-five-masks": (lung_five_masks, {}),
    "lung-share": (lung_share, {}),
    "colon-labels": (colon_labels, {}),
    "grades": (colon_grades, {}),
    "grades-unordered": (colon_grades, {"model_options": {"order_weight": 0}}),
    "grades-abmil": (colon_grades, {"model": "abmil"}),
    "grades-mean": (colon_grades, {"model": "mean"}),
    "grades-swin": (colon_grades, {"encoder": "swin-tiny-mid"}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wsss", type=Path)
    parser.add_argument("ebhi", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, metavar="ROW")
    parser.add_argument("--work", type=Path, required=True)
    args = parser.parse_args()
    logging.getLogger("pgcidl").setLevel(logging.ERROR)
    for row in args.rows:
        measure, options = ROWS[row]
        fields = args.wsss if row.startswith("lung") else args.ebhi
        scores = measure(fields, args.work / row, **options)
        known = (f"{name} {value:.3f}" for name, value in scores.items() if value is not None)
        print(f"{row}:", ", ".join(known), flush=True)


if __name__ == "__main__":
    main()
