"""Tissue types: clusters of tiles' features that follow the tissue more than the patient."""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

TYPES = 12
_TILES_FOR_A_TYPE = 20  # a small cohort gets fewer types
_DIRECTIONS = 64
_OVERSAMPLING = 16
_POWER_STEPS = 2
_FEWEST_PATIENTS = 4  # with fewer, what tells them apart may well be their tissue
_STARTS = 3
_STEPS = 25
_ROWS_AT_ONCE = 4096
_TINY = 1e-6  # as a share of the largest variance or spread


class Typed(NamedTuple):
    """Tiles' types (N,), from 1, their distances to those types' centres, and their vectors."""

    types: NDArray[np.int64]
    distances: Floats
    vectors: Floats


@dataclass(frozen=True)
class TissueTypes:
    """Features less `mean` (D,), times `axes` (D, E), are of the type of their nearest centre.

    `centres` (K, E) start with the commonest type's. No label plays a part.
    """

    mean: Floats
    axes: Floats
    centres: Floats

    @classmethod
    def fit(cls, features: NDArray[Any], patients: NDArray[np.int64]) -> "TissueTypes | None":
        """Find the types in a sample of tiles (N, D), unless those are too few or all alike."""
        count = min(TYPES, len(features) // _TILES_FOR_A_TYPE)
        if count < 2 or not np.ptp(features, axis=0).any():
            return None
        tiles = features.astype(np.float32)
        mean = tiles.mean(0)
        tiles -= mean
        spread = np.sqrt(np.einsum("nd,nd->d", tiles, tiles) / len(tiles))
        scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread > _TINY * spread.max())
        tiles *= scale
        rng = np.random.default_rng(0)
        axes = _principal_axes(tiles, rng)
        axes = (axes @ _damping(tiles @ axes, patients)).astype(np.float32)
        centres = _k_means(tiles @ axes, count, rng)
        return cls(mean, scale[:, None] * axes, centres) if len(centres) > 1 else None

    @property
    def count(self) -> int:
        return len(self.centres)

    def of(self, features: NDArray[Any]) -> Typed:
        import torch  # NumPy's threads would fight over the cores of forked workers

        axes = torch.from_numpy(self.axes)
        blocks = np.array_split(features, 1 + len(features) // _ROWS_AT_ONCE)
        projected = torch.cat([torch.from_numpy(block).float() @ axes for block in blocks])
        projected -= torch.from_numpy(self.mean) @ axes
        products = (projected @ torch.from_numpy(self.centres).T).numpy()
        nearest = (np.square(self.centres).sum(1) - 2 * products).argmin(1)
        vectors = projected.numpy()
        distances = np.linalg.norm(vectors - self.centres[nearest], axis=1)
        return Typed(nearest + 1, distances, vectors)


def _principal_axes(tiles: Floats, rng: np.random.Generator) -> Floats:
    """The main directions (D, E) of centred tiles, by a randomised range finder."""
    width = tiles.shape[1]
    basis = rng.standard_normal((width, min(width, _DIRECTIONS + _OVERSAMPLING)), np.float32)
    for _ in range(_POWER_STEPS):
        basis = np.linalg.qr(tiles.T @ (tiles @ basis))[0]
    inside = (tiles @ basis).astype(np.float64)
    variances, turns = np.linalg.eigh(inside.T @ inside)
    kept = np.flatnonzero(variances > _TINY * variances.max())[-_DIRECTIONS:]
    return (basis @ turns[:, kept]).astype(np.float32)


def _damping(points: Floats, patients: NDArray[np.int64]) -> NDArray[np.float64]:
    """A map (E, E) that shrinks each direction by the share of its variance within patients.

    Stain and scanner are the same all over a patient's slides, and tissue is not. Taking away each
    patient's mean would also do that, but would make a slide of pure tumour look average.
    """
    count, width = points.shape
    _, patient_of, sizes = np.unique(patients, return_inverse=True, return_counts=True)
    if len(sizes) < _FEWEST_PATIENTS or count < 2 * len(sizes):
        return np.eye(width)
    spread = points.std(0, dtype=np.float64)  # principal coordinates are uncorrelated
    white = points / spread
    means = np.zeros((len(sizes), width))
    np.add.at(means, patient_of, white / sizes[patient_of, None])
    within = white - means[patient_of]
    shares, turns = np.linalg.eigh(within.T @ within / (count - len(sizes)))
    shrinking = (turns * shares.clip(_TINY, 1)) @ turns.T
    return shrinking * spread / spread[:, None]


def _k_means(points: Floats, count: int, rng: np.random.Generator) -> Floats:
    """The centres of the best of a few starts that have any point, from the largest cluster."""
    from scipy.cluster.vq import kmeans2

    count = min(count, len(np.unique(points[:, -1])))
    found = []
    for _ in range(_STARTS):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "One of the clusters is empty")
            centres, nearest = kmeans2(points, count, _STEPS, minit="++", seed=rng)
        found.append((np.square(points - centres[nearest]).sum(), centres, nearest))
    _, centres, nearest = min(found, key=lambda start: start[0])
    sizes = np.bincount(nearest)
    order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    return np.asarray(centres[order], np.float32)
