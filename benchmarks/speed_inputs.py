"""The inputs that `speed.py` makes. Each is written once, and then found in the work folder."""

from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import tifffile
from PIL import Image

TILE_PX = 256
_TISSUE_TYPES = 12
_PATCHES = 20
_SLIDE_DIRECTIONS = 32
_LESION_STRENGTH = 1, 10  # in standard deviations of a tile's noise. The faintest cannot be found.


@dataclass(frozen=True)
class Bags:
    """A synthetic cohort of feature files, in which every second slide has a lesion.

    `form` is plain, chunked (by rows, as CLAM writes), gzip or pt. The values do not depend on it.
    """

    parent: Path
    slides: int
    tiles: int
    width: int
    form: str = "plain"

    @property
    def folder(self) -> Path:
        return self.parent / f"{self.slides}x{self.tiles}x{self.width}-{self.form}"

    def written(self) -> dict[str, Path]:
        """The options `inputs` and `labels`."""
        features = self.folder / "features"
        table = self.folder / "labels.csv"
        if not table.exists():
            features.mkdir(parents=True, exist_ok=True)
            for slide in range(self.slides):
                self._write(features / str(slide), self._features(slide), self._cells(slide))
            labels = np.resize(["normal", "tumour"], self.slides)
            pd.DataFrame({"label": labels}).to_csv(table, index_label="slide_id")
        return {"inputs": features, "labels": table}

    def in_lesion(self, slide: int, cells: np.ndarray) -> np.ndarray:
        """Whether each place on the grid (N, 2) lies in the slide's lesion, which is a disc."""
        rng = np.random.default_rng([1, slide])
        centre = rng.uniform(0.25, 0.75, 2) * self._side
        radius = rng.uniform(0.05, 0.22) * self._side
        return (np.hypot(*(cells - centre).T) < radius) & (slide % 2 == 1)

    @property
    def _side(self) -> int:
        return round(self.tiles**0.5)

    def _cells(self, slide: int) -> np.ndarray:
        """Each slide has its own layout, so that no work on positions can serve another."""
        return np.stack(np.divmod(slide + np.arange(self.tiles), self._side), 1)

    def _features(self, slide: int) -> np.ndarray:
        """Noise, patches of tissue types, a few directions in which slides differ, and a lesion."""
        shared = np.random.default_rng(0)
        types = 0.7 * shared.standard_normal((_TISSUE_TYPES, self.width), np.float32)
        directions = shared.standard_normal((_SLIDE_DIRECTIONS, self.width), np.float32)
        lesion = shared.standard_normal(self.width) / self.width**0.5

        rng = np.random.default_rng([2, slide])
        strength = rng.uniform(*_LESION_STRENGTH)
        centres = rng.uniform(0, self._side, (_PATCHES, 2))
        patch = np.linalg.norm(self._cells(slide)[:, None] - centres, axis=2).argmin(1)
        features = types[rng.integers(_TISSUE_TYPES, size=_PATCHES)[patch]]
        slide_effect = 0.5 * rng.standard_normal(_SLIDE_DIRECTIONS, np.float32)
        amounts = slide_effect + rng.standard_normal((self.tiles, _SLIDE_DIRECTIONS), np.float32)
        features += amounts @ directions / _SLIDE_DIRECTIONS**0.5
        features += rng.standard_normal(features.shape, np.float32)
        features[self.in_lesion(slide, self._cells(slide))] += strength * lesion
        return features

    def _write(self, stem: Path, features: np.ndarray, cells: np.ndarray) -> None:
        arrays = {"features": features, "coords": TILE_PX * cells}
        if self.form == "pt":
            import torch

            tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
            torch.save(tensors, stem.with_suffix(".pt"))
            return
        with h5py.File(stem.with_suffix(".h5"), "w") as file:
            for name, array in arrays.items():
                layouts = {
                    "plain": {},
                    "chunked": {"chunks": (1, array.shape[1]), "maxshape": (None, array.shape[1])},
                    "gzip": {"compression": "gzip", "compression_opts": 1},
                }
                file.create_dataset(name, data=array, **layouts[self.form])


def repeated_slide(source: Path, parent: Path, side: int) -> Path:
    """A JPEG pyramid of `side` × `side` copies of a slide at 1 µm/px."""
    path = parent / f"repeated-{side}.tiff"
    if path.exists():
        return path
    image = Image.fromarray(np.tile(tifffile.imread(source), (side, side, 1)))
    partial = path.with_suffix(".partial")
    with tifffile.TiffWriter(partial) as tiff:
        for factor in (1, 4, 16):
            tiff.write(
                np.asarray(image.reduce(factor)),
                tile=(TILE_PX, TILE_PX),
                compression="jpeg",
                resolution=(1e4 / factor, 1e4 / factor),
                resolutionunit="CENTIMETER",
                subfiletype=int(factor > 1),
                metadata=None,
            )
    return partial.rename(path)


def first_rows(cohort: Path, parent: Path, column: str, count: int | None) -> Path:
    """A table of each class's first `count` slides, without its splits. None gives the whole."""
    if count is None:
        return cohort / "labels.csv"
    table = pd.read_csv(cohort / "labels.csv", dtype=str).groupby(column).head(count)
    path = parent / f"{cohort.name}-{count}.csv"
    table.drop(columns=["fold", "split"], errors="ignore").to_csv(path, index=False)
    return path


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
