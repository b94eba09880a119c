"""Maps of real tissue: OCELOT's regions, held out by their given folds and pooled over pixels.

REGIONS has `images/`, `masks/` (1 cancer, 2 not cancer, 0 unknown) and a `labels.csv`. The scores
are worked out here from the files that a run writes, not by the product's own scoring. Features
stay in the cache, and finished runs in the work folder.
"""

import argparse
import json
import logging
from pathlib import Path

import numpy as np
import pandas as pd
import tifffile
from PIL import Image
from sklearn.metrics import roc_auc_score

import pgcidl

CANCER, NOT_CANCER = 1, 2
TUMOUR, MICROENVIRONMENT = 1, 2
FACTORS = "tumour", "microenvironment", "background"
MASK_VALUES = "1=tumour,2=background"
AUC_STRIDE_PX = 4


def at_pixels(cells: np.ndarray, cell_px: float, shape: tuple[int, int]) -> np.ndarray:
    rows, columns = (((np.arange(length) + 0.5) / cell_px).astype(int) for length in shape)
    return cells[np.ix_(rows, columns)]


def drawn(folder: Path, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's factor and score, from the fine map or else from the tiles."""
    cell_px = json.loads((folder / "slide.json").read_text())["fine_px"]
    if cell_px:
        factors = np.asarray(Image.open(folder / "fine-factors.png"))
        scores = tifffile.imread(folder / "fine-scores.tiff")
        return at_pixels(factors, cell_px, shape), at_pixels(scores, cell_px, shape)
    factors = np.zeros(shape, np.uint8)
    scores = np.zeros(shape, np.float32)
    for tile in pd.read_csv(folder / "tiles.csv").itertuples():
        square = slice(tile.y, tile.y + tile.size), slice(tile.x, tile.x + tile.size)
        factors[square] = FACTORS.index(tile.factor) + 1
        scores[square] = tile.score
    return factors, scores


def region_counts(folder: Path, mask: np.ndarray) -> dict:
    """One region's areas among its known pixels, and a grid of its scores."""
    factors, scores = drawn(folder, mask.shape)
    scores[factors == 0] = scores.min()
    known = mask > 0
    sampled = np.zeros_like(known)
    sampled[::AUC_STRIDE_PX, ::AUC_STRIDE_PX] = known[::AUC_STRIDE_PX, ::AUC_STRIDE_PX]
    return {
        "known": known.sum(),
        "analysed": (known & (factors > 0)).sum(),
        "cancer": (mask == CANCER).sum(),
        "tumour": (known & (factors == TUMOUR)).sum(),
        "both": ((mask == CANCER) & (factors == TUMOUR)).sum(),
        "microenvironment": (known & (factors == MICROENVIRONMENT)).sum(),
        "outside": ((mask == NOT_CANCER) & (factors == MICROENVIRONMENT)).sum(),
        "shows_tumour": (factors == TUMOUR).any(),
        "scores": scores[sampled],
        "is_cancer": mask[sampled] == CANCER,
    }


def map_scores(run: Path, regions: Path, predictions: pd.DataFrame) -> dict[str, float]:
    rows = pd.DataFrame(
        region_counts(run / "slides" / name, np.asarray(Image.open(regions / f"masks/{name}.png")))
        for name in predictions.slide_id
    )
    with_cancer = rows[rows.cancer > 0]
    with_tumour = rows[rows.shows_tumour]
    shares = rows.cancer / rows.known, rows.tumour / rows.known
    return {
        "dice": 2 * rows.both.sum() / (rows.cancer.sum() + rows.tumour.sum()),
        "dice of all red": 2 * rows.cancer.sum() / (rows.cancer.sum() + rows.known.sum()),
        "pixel auc": roc_auc_score(np.hstack(with_cancer.is_cancer), np.hstack(with_cancer.scores)),
        "share r": np.corrcoef(*shares)[0, 1],
        "disagree": ((predictions.prediction == "cancer") != rows.shows_tumour).sum(),
        "have microenvironment": (with_tumour.microenvironment > 0).mean(),
        "of it outside cancer": rows.outside.sum() / max(1, rows.microenvironment.sum()),
        "analysed": rows.analysed.sum() / rows.known.sum(),
    }


def measure(regions: Path, row: str, encoder: str | None, work: Path) -> dict[str, float]:
    out = work / f"{row}-{encoder or 'default'}"
    inputs = regions / "images"
    options = {"encoder": encoder, "fine": True}
    if row == "masks":
        options |= {"outlines": regions / "masks", "mask_values": MASK_VALUES}
    elif row != "labels":
        # A baseline gets the same tiles, as feature files, since few give fine maps.
        inputs = pgcidl.extract(inputs, work / f"features-{encoder or 'default'}",
                                labels=regions / "labels.csv", **options).out  # fmt: skip
        options = {"model": row, "maps": "none"}
    predictions = pgcidl.train(inputs, regions / "labels.csv", out, **options).predictions
    predictions = predictions[predictions.status == "ok"].reset_index()
    scores = {
        "regions": len(predictions),
        "auc": roc_auc_score(predictions.label == "cancer", predictions.prob_cancer),
    }
    return scores | (map_scores(out, regions, predictions) if "fine" in options else {})


def main() -> None:
    rows = "labels", "masks", "abmil", "mean"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("regions", type=Path)
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--encoders", nargs="+", default=[None])
    parser.add_argument("--work", type=Path, required=True)
    args = parser.parse_args()
    logging.getLogger("pgcidl").setLevel(logging.ERROR)
    for encoder in args.encoders:
        for row in args.rows:
            scores = measure(args.regions, row, encoder, args.work)
            text = ", ".join(f"{name} {value:.4g}" for name, value in scores.items())
            print(f"{row}, {encoder or 'default encoder'}: {text}", flush=True)


if __name__ == "__main__":
    main()
