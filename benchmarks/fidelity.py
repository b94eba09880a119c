"""The default precision against float32: the features' cosine, and the scores of models on each.

COHORT is laid out as for `maps.py`.
"""

import argparse
from pathlib import Path

import numpy as np
from maps import MID, measure

import pgcidl
from pgcidl.features.file import read_bag


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    args, files = parser.parse_args(), []
    for precision in ("float32", "auto"):
        work = args.work / precision
        out = work / args.cohort.name / MID
        pgcidl.extract(args.cohort / "slides", out, precision=precision)
        files.append(sorted(out.glob("*.h5")))
        scores = measure(work, args.cohort, "pgcidl", 0)
        print(f"{precision}: AUC {scores['auc']:.4f}, Dice {scores['dice']:.4f}", flush=True)
    full, lower = (np.concatenate([read_bag(path)[0] for path in paths]) for paths in files)
    cosines = (full * lower).sum(1) / np.linalg.norm(full, axis=1) / np.linalg.norm(lower, axis=1)
    print(f"Cosine of {len(full):,} tiles: mean {cosines.mean():.5f}, least {cosines.min():.4f}")


if __name__ == "__main__":
    main()
