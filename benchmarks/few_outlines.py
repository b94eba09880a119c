"""Test Dice with five outlined training slides and with none, on a cohort as for `maps.py`."""

import argparse
import logging
import shutil
from pathlib import Path

import pandas as pd
from no_pictures import no_pictures

import pgcidl


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=(0, 1, 2))
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    logging.getLogger("pgcidl").setLevel(logging.ERROR)
    labels, drawn = args.cohort / "labels.csv", args.cohort / "annotations"
    lesions = pd.read_csv(labels).query("split == 'train' and label != 'normal'").slide_id
    for seed in args.seeds:
        (five := args.work / f"outlines-{seed}").mkdir(parents=True, exist_ok=True)
        for name in lesions.sample(5, random_state=seed):
            shutil.copy(drawn / f"{name}.geojson", five)
        for name, outlines in (("none", None), ("five", five)):
            out, options = args.work / f"{name}-{seed}", {"seed": seed, "workers": args.workers}
            with no_pictures():
                pgcidl.train(args.cohort / "slides", labels, out, outlines=outlines, **options)
                found = pgcidl.evaluate(out, labels, annotations=drawn).metrics
            scores = (f"{n} {found[n]['value']:.3f}" for n in ("auc", "dice", "tumour_on_normal"))
            print(f"seed {seed}, {name}:", *scores, flush=True)


if __name__ == "__main__":
    main()
