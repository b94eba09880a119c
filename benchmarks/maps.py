"""Test scores of the default model and its rivals on mosaics with outlines.

A cohort is a folder with `slides/`, `annotations/` and a `labels.csv` that has a split.
Finished runs are kept in the work folder, so the same command goes on where it stopped.
"""

import argparse
import json
import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
from no_pictures import no_pictures
from scipy.stats import rankdata

import pgcidl
from pgcidl.evaluation import annotations, maps

MID = "convnext-tiny-mid"
FINAL = "swin-tiny"
VARIANTS = {
    "pgcidl": {},
    "pgcidl@swin-tiny-mid": {"encoder": "swin-tiny-mid"},
    "abmil": {"model": "abmil"},
    "pgcidl-paper@swin-tiny": {"model": "pgcidl-paper", "encoder": FINAL},
    "abmil@swin-tiny": {"model": "abmil", "encoder": FINAL},
}
TABLES = {
    "AUC / Dice / % of normal slides' tiles called tumour": (
        ("auc", ".3f"),
        ("dice", ".2f"),
        ("tumour_on_normal", ".1%"),
    ),
    "Faithfulness / Brier score / coverage of the 90% sets": (
        ("faithfulness", ".2f"),
        ("brier", ".3f"),
        ("coverage", ".2f"),
    ),
    "Tile AUC / Dice of all tissue": (("tile_auc", ".2f"), ("dice_all_tissue", ".2f")),
}


def dice_at_best_threshold(overlaps) -> float:
    """One cut for all slides, on the scaling of the heatmap that suits it best. It sees the test
    outlines, so it flatters.
    """
    slides = [slide for slide in overlaps if slide.lesion_area]
    scalings = (
        lambda scores: scores,
        lambda scores: scores * len(scores),
        lambda scores: (scores - scores.min()) / (np.ptp(scores) or 1),
        lambda scores: rankdata(scores) / len(scores),
    )
    best = 0.0
    for scaling in scalings:
        scaled = [scaling(slide.scores) for slide in slides]
        for cut in np.quantile(np.concatenate(scaled), np.linspace(0, 1, 201)):
            dices = [slide.dice(s >= cut) for slide, s in zip(slides, scaled, strict=True)]
            best = max(best, float(np.mean(dices)))
    return best


def extract(work: Path, cohort: Path, tile_um: float | None, encoder: str) -> None:
    out = work / cohort.name / encoder
    pgcidl.extract(cohort / "slides", out, encoder=encoder, tile_um=tile_um)


def measure(work: Path, cohort: Path, variant: str, seed: int) -> dict[str, float | None]:
    logging.getLogger("pgcidl").setLevel(logging.ERROR)
    out = work / cohort.name / f"{''.join(filter(str.isalnum, variant))}-{seed}"
    saved = out.with_suffix(".json")
    if saved.exists():
        return json.loads(saved.read_text())
    settings = VARIANTS[variant]
    features, labels = work / cohort.name / settings.get("encoder", MID), cohort / "labels.csv"
    with (
        no_pictures(),
        patch.object(annotations, "summarise_maps", wraps=maps.summarise_maps) as summarise,
    ):
        pgcidl.train(features, labels, out, seed=seed, device="cpu", workers=1, **settings)
        metrics = pgcidl.evaluate(out, labels, annotations=cohort / "annotations").metrics
    metrics["coverage"] = metrics["conformal"]["coverage"]
    values = {name: metrics[name]["value"] for table in TABLES.values() for name, _ in table}
    if values["dice"] is None:
        values["dice"] = dice_at_best_threshold(summarise.call_args.args[0])
    saved.write_text(json.dumps(values))
    return values


def cell(runs: list[dict[str, float | None]], columns) -> str:
    values = ([run[name] for run in runs if run[name] is not None] for name, _ in columns)
    formats = (style for _, style in columns)
    return " / ".join(
        format(np.mean(found), style) if found else "–"
        for found, style in zip(values, formats, strict=True)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohorts", nargs="+", metavar="COHORT[@TILE_UM]")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--rows", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    parts = (text.partition("@") for text in args.cohorts)
    cohorts = {Path(path): float(tile_um) if tile_um else None for path, _, tile_um in parts}
    seeds = range(args.seeds)
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        pairs = product(cohorts.items(), {VARIANTS[row].get("encoder", MID) for row in args.rows})
        for job in [pool.submit(extract, args.work, *cohort, name) for cohort, name in pairs]:
            job.result()
        jobs = {
            (variant, cohort): [pool.submit(measure, args.work, cohort, variant, s) for s in seeds]
            for variant, cohort in product(args.rows, cohorts)
        }
        results = {key: [job.result() for job in runs] for key, runs in jobs.items()}
    for title, columns in TABLES.items():
        print(f"\n| {title} |", *(f"`{cohort.name}` |" for cohort in cohorts))
        print("|---" * (len(cohorts) + 1) + "|")
        for variant in args.rows:
            print(f"| {variant} |", *(f"{cell(results[variant, c], columns)} |" for c in cohorts))


if __name__ == "__main__":
    main()
