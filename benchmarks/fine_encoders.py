"""Fine maps against maps of tiles for several encoders, on real fields with masks.

WSSS has `images/`, `masks/` and a `labels.csv` with folds. Finished runs are kept in the work
folder. Each Dice is for tumour, pooled over the marked pixels of the held-out fields.
"""

import argparse
import json
import logging
from pathlib import Path

import numpy as np
import pandas as pd
import tifffile
from fields import LUNG_VALUES, lung_table, pixel_scores, trained
from ocelot import TUMOUR
from PIL import Image

import pgcidl


def tile_dice(out: Path, masks: Path) -> float:
    both = 0
    either = 0
    for folder in (out / "slides").iterdir():
        mask = np.asarray(Image.open(masks / f"{folder.name}.png"))
        is_called = np.zeros(mask.shape, bool)
        tumour = pd.read_csv(folder / "tiles.csv").query("factor == 'tumour'")
        for x, y, size in tumour[["x", "y", "size"]].to_numpy():
            is_called[y : y + size, x : x + size] = True
        both += (is_called & (mask == TUMOUR)).sum()
        either += (is_called & (mask > 0)).sum() + (mask == TUMOUR).sum()
    return 2 * both / either


def largest_gap(out: Path) -> float:
    """The largest difference between a logit and its fine contributions plus its bias."""
    gaps = []
    for folder in (out / "slides").iterdir():
        slide = json.loads((folder / "slide.json").read_text())
        planes = tifffile.imread(folder / "fine-contributions.tiff")
        sums = planes.reshape(len(slide["logits"]), -1).sum(1, dtype=float)
        sums += [*slide["bias"].values()]
        gaps.append(np.abs(sums - [*slide["logits"].values()]).max())
    return max(gaps)


def measure(fields: Path, work: Path, encoder: str, with_masks: bool) -> str:
    masks = fields / "masks"
    table = lung_table(fields)
    taught = {"outlines": masks, "mask_values": LUNG_VALUES} if with_masks else {}
    out = work / ("masks" if with_masks else "labels")
    trained(fields / "images", table, out, encoder=encoder, fine=True, **taught)
    scores = pixel_scores(out, masks, LUNG_VALUES)
    line = (
        f"cells {scores['pixel_dice_tumour']:.3f} (pixel AUC {scores['pixel_auc']:.3f}), "
        f"its tiles {tile_dice(out, masks):.3f}, sums within {largest_gap(out):.0e}"
    )
    if not with_masks:
        return line
    # That model learnt from cells, which may not suit its tiles. This one has only the same tiles.
    options = {"labels": fields / "labels.csv", "encoder": encoder, "fine": True}
    pgcidl.extract(fields / "images", work / "features", **options)
    trained(work / "features", table, work / "tiles", **taught)
    return f"{line}, a model of tiles alone {tile_dice(work / 'tiles', masks):.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wsss", type=Path)
    parser.add_argument("--encoders", nargs="+", default=["dinov2-small", "resnet18"])
    parser.add_argument("--work", type=Path, required=True)
    args = parser.parse_args()
    logging.getLogger("pgcidl").setLevel(logging.ERROR)
    for encoder in args.encoders:
        for name, with_masks in {"with masks": True, "from labels": False}.items():
            line = measure(args.wsss, args.work / encoder, encoder, with_masks)
            print(f"{encoder}, {name}: {line}", flush=True)


if __name__ == "__main__":
    main()
