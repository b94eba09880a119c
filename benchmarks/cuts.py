"""Scores of Swin-T cut after fewer blocks than the ten of `swin-tiny-mid`.

A cut's vector has the mean token of each stage as far as it goes. One pass gives all cuts.
A COHORT of mosaics has `slides/`, `annotations/` and a `labels.csv` with a split. It is scored by
cross-validation on its training slides, which is what a cut is chosen by, and on its test slides.
A cohort of real fields has `images/`, `masks/` and a `labels.csv` with folds. Its score is that of
a logistic regression on tiles, and where it has a `label` column also `pgcidl-v1`'s.
Finished steps are kept in the work folder.
"""

import argparse
import json
import logging
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pgcidl
from pgcidl.encoders import registry, swin
from pgcidl.features import file as feature_file

CUTS, MODEL = (4, 5, 6, 8, 10), "pgcidl-v1"
EARLY_BLOCKS, EARLY_WIDTH, THIRD_WIDTH = 4, 96 + 192, 384
TUMOUR = 1  # in the masks of fields


class AllCuts(torch.nn.Module):
    """The mean tokens of the first two stages, and then after each block of the third."""

    def __init__(self, network):
        super().__init__()
        self.patch_embed, self.layers = network.patch_embed, network.layers

    def forward(self, pixels):
        first = self.layers[0](self.patch_embed(pixels))
        grids = [first, self.layers[1](first)]
        tokens = self.layers[2].downsample(grids[-1])
        for block in self.layers[2].blocks:
            grids.append(tokens := block(tokens))
        return torch.cat([grid.mean((1, 2)) for grid in grids], 1)


def extract(cohort: Path, tile_um: float | None, out: Path) -> None:
    def pretrained(*arguments):
        return AllCuts(swin.SWIN_TINY_MID.pretrained(*arguments))

    registry.PRESETS["cuts"] = replace(swin.SWIN_TINY_MID, name="cuts", pretrained=pretrained)
    slides = cohort / ("images" if (cohort / "images").is_dir() else "slides")
    options = {"encoder": "cuts", "tile_um": tile_um, "precision": "float32"}
    pgcidl.extract(slides, out, labels=cohort / "labels.csv", cache=out.parent / "cache", **options)


def write_cut(all_cuts: Path, blocks: int, out: Path) -> None:
    start = EARLY_WIDTH + THIRD_WIDTH * (blocks - EARLY_BLOCKS - 1)
    third = range(start, start + THIRD_WIDTH) if blocks > EARLY_BLOCKS else []
    columns = [*range(EARLY_WIDTH), *third]
    for path in all_cuts.glob("*.h5"):
        header, (features, coords) = feature_file.read_header(path), feature_file.read_bag(path)
        header = replace(header, encoder=replace(header.encoder, width=len(columns)), source="")
        feature_file.write_feature_file(out / path.name, header, features[:, columns], coords, None)


def score_mosaics(cohort: Path, features: Path, seeds: int) -> dict[str, float]:
    table, scores = pd.read_csv(cohort / "labels.csv"), []
    training = features.with_name("training.csv")
    table[table["split"] == "train"].drop(columns="split").to_csv(training, index=False)
    for seed in range(seeds):
        scores.append({})
        for name, labels in (("training", training), ("test", cohort / "labels.csv")):
            out = features.with_name(f"{name}-{seed}")
            pgcidl.train(features, labels, out, seed=seed, model=MODEL)
            metrics = pgcidl.evaluate(out, labels, annotations=cohort / "annotations").metrics
            scores[-1] |= {f"{name} {key}": metrics[key]["value"] for key in ("auc", "dice")}
    return pd.DataFrame(scores).mean().to_dict()


def score_fields(cohort: Path, features: Path, seeds: int) -> dict[str, float]:
    table, vectors, truth, folds = pd.read_csv(cohort / "labels.csv"), [], [], []
    for row in table.itertuples():
        if (path := features / f"{row.slide_id}.h5").exists():
            own, coords = feature_file.read_bag(path)
            side = feature_file.read_header(path).geometry.side_px
            mask = np.asarray(Image.open(cohort / "masks" / f"{row.slide_id}.png")) == TUMOUR
            truth += [mask[y : y + side, x : x + side].mean() > 0.5 for x, y in coords]
            vectors += list(own)
            folds += [row.fold] * len(own)
    probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=1000))
    values = cross_val_predict(
        probe, np.array(vectors), truth, cv=PredefinedSplit(folds), method="decision_function"
    )
    scores = {"tile auc": roc_auc_score(truth, values), "tile dice": f1_score(truth, values > 0)}
    if "label" in table:
        outs = [features.with_name(f"run-{seed}") for seed in range(seeds)]
        runs = [
            pgcidl.train(features, cohort / "labels.csv", out, seed=seed, model=MODEL, maps="none")
            for seed, out in enumerate(outs)
        ]
        scores["auc"] = np.mean([run.metrics["auc"]["value"] for run in runs])
    return scores


def measure(cohort: Path, work: Path, blocks: int, seeds: int) -> dict[str, float]:
    if not (saved := work / f"{blocks}.json").exists():
        shutil.rmtree(scratch := work / "scratch", ignore_errors=True)
        write_cut(work / "all", blocks, scratch / "features")
        score = score_fields if (cohort / "masks").is_dir() else score_mosaics
        with (  # only the numbers are wanted
            patch("pgcidl.reporting.slide_files._write_pictures"),
            patch("pgcidl.reporting.annotations.write_overview"),
            patch("pgcidl.reporting.finish.write_report"),
        ):
            saved.write_text(json.dumps(score(cohort, scratch / "features", seeds)))
    return json.loads(saved.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohorts", nargs="+", metavar="COHORT[@TILE_UM]")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    logging.getLogger("pgcidl").setLevel(logging.ERROR)
    for path, _, tile_um in (text.partition("@") for text in args.cohorts):
        cohort, work = Path(path), args.work / Path(path).name
        extract(cohort, float(tile_um) if tile_um else None, work / "all")
        scores = {blocks: measure(cohort, work, blocks, args.seeds) for blocks in CUTS}
        print(f"\n{cohort.name}, by blocks\n{pd.DataFrame(scores).T.round(3)}", flush=True)


if __name__ == "__main__":
    main()
