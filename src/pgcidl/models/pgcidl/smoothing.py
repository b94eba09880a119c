"""Smoothing tiles' evidence over their neighbours, and testing whether a cohort gains from it."""

import math
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

SIGMA_TILES = 0.9
_SHUFFLES = 8
_MIN_STANDARD_ERRORS = 3.5
_REACH = 2
_OFFSETS = [
    (across, down)
    for across in range(-_REACH, _REACH + 1)
    for down in range(-_REACH, _REACH + 1)
    if across**2 + down**2 <= _REACH**2 + 1
]
_KERNEL = [math.exp(-(across**2 + down**2) / (2 * SIGMA_TILES**2)) for across, down in _OFFSETS]
GAIN = sum(_KERNEL) / math.hypot(*_KERNEL)  # on a patch wider than the kernel


class Smoother:
    """A Gaussian filter over the tiles at `cells` (N, 2), with each tile's kernel at unit length.

    So noise keeps its size everywhere, also at an edge, while a patch of evidence grows: three
    tiles that touch stand out more than before, not less.
    """

    def __init__(self, cells: Tensor, dtype: torch.dtype) -> None:
        found = torch.from_numpy(_neighbours(cells.long().cpu().numpy())).to(cells.device)
        self._neighbours = found.clamp(min=0)
        self._kernels = (found >= 0) * torch.tensor(_KERNEL, dtype=dtype, device=cells.device)
        self._lengths = self._kernels.norm(dim=1, keepdim=True)

    def __call__(self, values: Tensor) -> Tensor:
        """Smooth each column: (N, C) -> (N, C)."""
        return _spread(values, self._neighbours, self._kernels) / self._lengths

    @property
    def has_shared_cells(self) -> bool:
        """Whether two tiles lie in one cell, as other tools' may. `within` cannot take that."""
        centres = self._neighbours[:, _OFFSETS.index((0, 0))]
        return not torch.equal(centres, torch.arange(len(centres), device=centres.device))

    def touching(self) -> Tensor:
        """The tiles that touch each one's sides, with itself for one that is absent: (N, 4)."""
        taps = [n for n, step in enumerate(_OFFSETS) if sum(map(abs, step)) == 1]
        itself = torch.arange(len(self._kernels), device=self._kernels.device)[:, None]
        return torch.where(self._kernels[:, taps] > 0, self._neighbours[:, taps], itself)

    def means_around(self, values: Tensor, tiles: Tensor) -> tuple[Tensor, Tensor]:
        """The weighted means (T, C) around some `tiles` (T,), and the gains (T, 1) of smoothing."""
        kernels = self._kernels[tiles]
        totals = kernels.sum(1, keepdim=True)
        means = _spread(values, self._neighbours[tiles], kernels / totals)
        return means, totals / self._lengths[tiles]

    def within(self, values: Tensor, kept: Tensor) -> Tensor:
        """Smooth (N, C) as if the slide had only the tiles of each mask (M, N): (M, N, C)."""
        masks = kept.T.to(values.dtype)
        masked = (masks[..., None] * values[:, None]).flatten(1)
        sums = _spread(masked, self._neighbours, self._kernels)
        lengths = _spread(masks, self._neighbours, self._kernels.square())
        lengths.sqrt_().clamp_(min=1)  # it is 0 for a tile that is not kept
        return (sums.view(*masks.shape, -1) / lengths[..., None]).transpose(0, 1)

    def transposed(self, weights: Tensor) -> Tensor:
        """Turn weights on smoothed tiles (N,) into weights on plain tiles with the same sum."""
        return _spread(weights[:, None] / self._lengths, self._neighbours, self._kernels)[:, 0]


def _spread(values: Tensor, neighbours: Tensor, kernels: Tensor) -> Tensor:
    return functional.embedding_bag(
        neighbours, values.contiguous(), per_sample_weights=kernels.to(values.dtype), mode="sum"
    )


def _neighbours(cells: NDArray[np.int64]) -> NDArray[np.int64]:
    """The tile at each of the offsets from each tile, or -1: (N, 2) -> (N, 21)."""
    across, down = (cells - cells.min(0)).T
    stride = down.max() + _REACH + 1
    keys, tiles, places = np.unique(across * stride + down, return_index=True, return_inverse=True)
    ended = np.append(keys, np.iinfo(np.int64).max)
    found = np.empty((len(_OFFSETS), len(keys)), np.int64)
    for tap, (right, below) in enumerate(_OFFSETS):
        wanted = keys + (right * stride + below)
        if (right, below - 1) not in _OFFSETS:  # further down a column, a step replaces the search
            at = np.searchsorted(keys, wanted)
        is_there = ended[at] == wanted
        found[tap] = np.where(is_there, tiles.take(at, mode="clip"), -1)
        at += is_there
    return found.T[places]


def grid_of(cells: Tensor | None, dtype: torch.dtype) -> Smoother | None:
    """The smoother of these cells. All the models that read a bag get the same one."""
    if cells is None:
        return None
    return _remembered_grid(cells.long().cpu().numpy().tobytes(), dtype, cells.device)


@lru_cache(4)
@torch.inference_mode(False)
def _remembered_grid(cells: bytes, dtype: torch.dtype, device: torch.device) -> Smoother:
    return Smoother(torch.tensor(np.frombuffer(cells, np.int64), device=device).view(-1, 2), dtype)


def smoothed(values: Tensor, grid: Smoother | None) -> Tensor:
    """Smooth each column (N, K), at the scale that leaves a wide patch as it is."""
    return grid(values) / GAIN if grid else values


def gain_from_layout(evidence: Tensor, cells: Tensor) -> Tensor:
    """How much more evidence smoothing finds than if the tiles were shuffled: (N, K) -> (K,)."""
    scaled = (evidence - evidence.mean(0)) / evidence.std(0, correction=0).clamp(min=1e-12)
    generator = torch.Generator().manual_seed(0)
    orders = [torch.randperm(len(cells), generator=generator) for _ in range(_SHUFFLES)]
    layouts = torch.cat([scaled, *(scaled[order] for order in orders)], 1)
    grid = grid_of(cells, evidence.dtype)
    assert grid
    found = grid(layouts).T.contiguous().logsumexp(1).view(_SHUFFLES + 1, -1)
    return found[0] - found[1:].mean(0)


def lesions_lie_together(gains: Iterable[tuple[float, bool]]) -> bool:
    """Whether lesions are contiguous: their slides gain clearly more from layout than others.

    Slides without the lesion are the reference, because ordinary tissue lies in patches too.
    """
    sides: dict[bool, list[float]] = {True: [], False: []}
    for gain, has_lesion in gains:
        sides[has_lesion].append(gain)
    if min(map(len, sides.values())) < 2:
        return False
    lesion = torch.tensor(sides[True])
    other = torch.tensor(sides[False])
    error = (lesion.var() / len(lesion) + other.var() / len(other)).sqrt()
    return bool(lesion.mean() - other.mean() > _MIN_STANDARD_ERRORS * error)
