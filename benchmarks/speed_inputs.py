"""The synthetic inputs of `speed.py`. Each is written once, and then found in its folder."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

LABELS = "normal", "tumour"


def write_bag(path: Path, tiles: int, width: int, lesion: bool, seed: int) -> Path:
    """Random features on a square grid. A lesion is a disc of tiles in which a few are shifted."""
    if not path.exists():
        cells = np.stack(np.divmod(np.arange(tiles), side := int(tiles**0.5)), 1)
        features = np.random.default_rng(seed).standard_normal((tiles, width), np.float32)
        features[np.hypot(*(cells - side / 3).T) < lesion * side / 5, :32] += 1
        path.parent.mkdir(parents=True, exist_ok=True)
        with h5py.File(partial := path.with_suffix(".partial"), "w") as file:
            file.update(features=features, coords=256 * cells)
        partial.rename(path)
    return path


def write_cohort(folder: Path, slides: int, tiles: int, width: int) -> Path:
    """Bags in a folder for each class."""
    for n in range(slides):
        write_bag(folder / LABELS[n % 2] / f"{n}.h5", tiles, width, n % 2 == 1, n)
    return folder


def write_copies(bag: Path, folder: Path, count: int) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for path in (folder / f"slide-{n}.h5" for n in range(count)):
        if not path.exists():
            shutil.copyfile(bag, path)
    return folder


def write_table(path: Path, rows: int, columns: int = 2) -> Path:
    """A table for the first of `write_copies`' files, with numbers between the id and the label."""
    numbers = np.random.default_rng(0).normal(size=(rows, columns - 2)).round(4)
    table = pd.DataFrame(numbers).add_prefix("gene_").assign(label=np.resize(LABELS, rows))
    table.set_axis([f"slide-{n}" for n in range(rows)]).to_csv(path, index_label="slide_id")
    return path
