"""Train at one simulated site and test at another, with and without stain normalisation.

The other site is a COHORT's test slides, with each colour's optical density scaled. COHORT is laid
out as for `maps.py`. The same command resumes.
"""

import argparse
import csv
import logging
from pathlib import Path

import numpy as np
from no_pictures import no_pictures

import pgcidl
from pgcidl.slides.reader import SlideReader
from pgcidl.slides.synthetic import write_pyramid

GAINS, GLASS = np.array([0.55, 0.8, 1.15]), 243  # paler, and redder


def write_other_site(cohort: Path, folder: Path) -> None:
    with (cohort / "labels.csv").open() as file:
        names = [row["slide_id"] for row in csv.DictReader(file) if row["split"] == "test"]
    for name in names:
        if not (path := folder / f"{name}.tiff").exists():
            with SlideReader(cohort / "slides" / path.name) as reader:
                size = reader.width_px, reader.height_px
                shifted = GLASS * (reader.read((0, 0, *size), size) / GLASS) ** GAINS
                write_pyramid(path, shifted.clip(0, 255).astype(np.uint8), reader.stated_mpp[0])


@no_pictures()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    cohort, labels, other = args.cohort, args.cohort / "labels.csv", args.work / "other-site"
    logging.getLogger("pgcidl").setLevel(logging.ERROR)
    write_other_site(cohort, other)
    for stain in (None, "macenko", "reinhard"):
        run, moved = args.work / f"{stain}-same", args.work / f"{stain}-other"
        pgcidl.train(cohort / "slides", labels, run, stain=stain, workers=args.workers)
        pgcidl.predict(run, other, moved, workers=args.workers)
        for out in (run, moved):
            found = pgcidl.evaluate(out, labels, annotations=cohort / "annotations").metrics
            scores = (f"{n} {found[n]['value']:.3f}" for n in ("auc", "dice", "tumour_on_normal"))
            print(out.name, *scores, f"unlike {found['n_unlike']} of {found['n']}", flush=True)


if __name__ == "__main__":
    main()
