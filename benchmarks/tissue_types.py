"""How far the tissue types follow the masks and the patients, and what `explore` reads.

REGIONS has `images/`, `masks/` (0 is unknown) and a `labels.csv`. A tile's truth is the commonest
value of its mask. With --bags, it instead explores a folder of large feature files.
"""

import argparse
import logging
import resource
import time
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import psutil
from PIL import Image
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_mutual_info_score

import pgcidl


def agreement(regions: Path, work: Path, encoder: str | None) -> None:
    options = {"labels": regions / "labels.csv", "encoder": encoder}
    files = pgcidl.extract(regions / "images", work / "features", **options).out
    explored = pgcidl.explore(regions / "images", work / "explored", **options)
    tables = []
    features = []
    for slide in explored.shares.itertuples():
        tiles = pd.read_csv(explored.out / "slides" / slide.slide_id / "tiles.csv")
        mask = np.asarray(Image.open(regions / f"masks/{slide.slide_id}.png"))
        squares = [mask[t.y : t.y + t.size, t.x : t.x + t.size] for t in tiles.itertuples()]
        truth = [np.bincount(square.ravel()).argmax() for square in squares]
        tables.append(tiles.assign(truth=truth, patient=slide.patient_id or slide.slide_id))
        with h5py.File(files / f"{slide.slide_id}.h5") as file:
            features.append(file["features"][:])
    tiles = pd.concat(tables)
    stacked = np.concatenate(features)
    standardised = (stacked - stacked.mean(0)) / stacked.std(0)
    clusters = {"tissue types": tiles.tissue_type.to_numpy()}
    for name, points in (("k-means", stacked), ("k-means, standardised", standardised)):
        clusters[name] = KMeans(12, n_init=1, random_state=0).fit_predict(points)
    known = tiles.truth.to_numpy() > 0
    for name, found in clusters.items():
        with_mask = adjusted_mutual_info_score(tiles.truth[known], found[known])
        with_patient = adjusted_mutual_info_score(tiles.patient, found)
        print(f"{name}: mask {with_mask:.3f}, patient {with_patient:.3f}")


def cost(bags: Path, work: Path, memory_gb: float) -> None:
    explore = pgcidl.explore  # imports it
    process = psutil.Process()
    size = sum(path.stat().st_size for path in bags.iterdir())
    read = process.io_counters().read_chars
    held = process.memory_info().rss
    start = time.perf_counter()
    explore(bags, work / "large", memory_gb=memory_gb)
    seconds = time.perf_counter() - start
    reads = (process.io_counters().read_chars - read) / size
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - held
    print(f"{seconds:.1f} s, {reads:.2f} reads, {peak / 1e9:.2f} GB beyond the imports")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("regions", type=Path)
    parser.add_argument("--bags", action="store_true")
    parser.add_argument("--memory-gb", type=float, default=0.4)
    parser.add_argument("--encoder")
    parser.add_argument("--work", type=Path, required=True)
    args = parser.parse_args()
    logging.getLogger("pgcidl").setLevel(logging.ERROR)
    if args.bags:
        cost(args.regions, args.work, args.memory_gb)
    else:
        agreement(args.regions, args.work, args.encoder)


if __name__ == "__main__":
    main()
