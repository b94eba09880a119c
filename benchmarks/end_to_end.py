"""Each model frozen and end to end, with the same command otherwise. The same command resumes.

`ocelot` is laid out as for `ocelot.py`, and has tiles of 192 µm. Its scores are the folds' means.
`ebhi` is laid out as for `fields.py`, and `mosaics` as for `maps.py`.
"""

import argparse
import logging
import time
from pathlib import Path

import pandas as pd
from fields import GRADES
from no_pictures import no_pictures
from ocelot import MASK_VALUES, map_scores
from sklearn.metrics import roc_auc_score

import pgcidl

MAP_SCORES = "dice", "pixel auc", "disagree"


def ocelot(regions: Path, out: Path, row: str, **options) -> pd.DataFrame:
    options |= {"tile_um": 192}
    if row in ("labels", "masks"):
        options |= {"fine": True}
    else:
        options |= {"model": row, "maps": "all" if row == "pgcidl-paper" else "none"}
    if row == "pgcidl-paper" and options["end_to_end"]:
        options |= {"recipe": "warm"}  # its own takes a hundred epochs
    if row == "masks":
        options |= {"outlines": regions / "masks", "mask_values": MASK_VALUES}
    run = pgcidl.train(regions / "images", regions / "labels.csv", out, **options)
    predictions = run.predictions[run.predictions.status == "ok"].reset_index()
    folds = {}
    for fold, own in predictions.groupby("fold"):
        folds[fold] = {"auc": roc_auc_score(own.label == "cancer", own.prob_cancer)}
        if options.get("maps") != "none":
            found = map_scores(out, regions, own.reset_index())
            folds[fold] |= {name: found[name] for name in MAP_SCORES}
    return pd.DataFrame(folds).T


def ebhi(fields: Path, out: Path, row: str, **options) -> pd.DataFrame:
    options |= {"classes": GRADES, "ordinal": True, "maps": "none"}
    folds = pgcidl.train(fields / "images", fields / "labels.csv", out, **options).metrics["folds"]
    names = "auc", "quadratic_kappa"
    return pd.DataFrame({n: {fold: own[n]["value"] for fold, own in folds.items()} for n in names})


def mosaics(cohort: Path, out: Path, row: str, **options) -> pd.DataFrame:
    labels = cohort / "labels.csv"
    pgcidl.train(cohort / "slides", labels, out, **options)
    metrics = pgcidl.evaluate(out, labels, annotations=cohort / "annotations").metrics
    return pd.DataFrame([{n: metrics[n]["value"] for n in ("auc", "dice", "tumour_on_normal")}])


def main() -> None:
    kinds = {measure.__name__: measure for measure in (ocelot, ebhi, mosaics)}
    rows = "labels", "masks", "pgcidl", "pgcidl-paper", "abmil", "mean"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows[:1], help="for ocelot")
    parser.add_argument("--work", type=Path, required=True)
    args = parser.parse_args()
    logging.getLogger("pgcidl").setLevel(logging.ERROR)
    for row in args.rows:
        for mode in ("frozen", "end-to-end"):
            out = args.work / f"{args.kind}-{row}-{mode}"
            started = time.perf_counter()
            with no_pictures():
                scores = kinds[args.kind](args.cohort, out, row, end_to_end=mode != "frozen")
            print(f"{row}, {mode}, {time.perf_counter() - started:.0f} s")
            scores.loc["mean"] = scores.mean()
            print(scores.T.round(3).to_string(), flush=True)


if __name__ == "__main__":
    main()
