"""Smoothing tiles' evidence over their neighbours, and testing whether a cohort gains from it."""

import math
from collections.abc import Iterable

import torch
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
        cells = cells.long() - cells.long().amin(0)
        offsets = cells.new_tensor(_OFFSETS)
        stride = cells[:, 0].max() + _REACH + 1
        keys = cells[:, 1] * stride + cells[:, 0]
        ordered, order = keys.sort()
        wanted = keys[:, None] + offsets[:, 1] * stride + offsets[:, 0]
        places = torch.searchsorted(ordered, wanted).clamp(max=len(keys) - 1)
        gaussian = (-offsets.square().sum(1).to(dtype) / (2 * SIGMA_TILES**2)).exp()
        self._neighbours, self._kernels = order[places], gaussian * (ordered[places] == wanted)
        self._lengths = self._kernels.norm(dim=1, keepdim=True)

    def __call__(self, values: Tensor) -> Tensor:
        """Smooth each column: (N, C) -> (N, C)."""
        return self._spread(values) / self._lengths

    @property
    def has_shared_cells(self) -> bool:
        """Whether two tiles lie in one cell, as other tools' may. `within` cannot take that."""
        own = self._neighbours[:, _OFFSETS.index((0, 0))]
        return not torch.equal(own, torch.arange(len(own), device=own.device))

    def neighbours(self, touching: bool) -> Tensor:
        """Each tile's neighbours, with itself for one that is absent: (N, 4) or (N, 21).

        They are those `touching` its sides, or else all within two tiles.
        """
        taps = [n for n, step in enumerate(_OFFSETS) if not touching or sum(map(abs, step)) == 1]
        own = torch.arange(len(self._kernels), device=self._kernels.device)[:, None]
        return torch.where(self._kernels[:, taps] > 0, self._neighbours[:, taps], own)

    def kernels_of(self, tiles: Tensor) -> tuple[Tensor, Tensor]:
        """The neighbours that these tiles (T,) are smoothed from, and their weights: (T, 21)."""
        return self._neighbours[tiles], self._kernels[tiles] / self._lengths[tiles]

    def within(self, values: Tensor, kept: Tensor) -> Tensor:
        """Smooth (N, C) as if the slide had only the tiles of each mask (M, N): (M, N, C)."""

        def spread(columns: Tensor, kernels: Tensor) -> Tensor:  # `_spread` would copy 21 times
            return functional.embedding_bag(
                self._neighbours, columns, per_sample_weights=kernels, mode="sum"
            )

        masks = kept.T.to(values.dtype).contiguous()
        sums = spread((masks[..., None] * values[:, None]).flatten(1), self._kernels)
        lengths = spread(masks, self._kernels.square()).sqrt_().clamp_(min=1)  # 0 if not kept
        return (sums.view(*masks.shape, -1) / lengths[..., None]).transpose(0, 1)

    def transposed(self, weights: Tensor) -> Tensor:
        """Turn weights on smoothed tiles (N,) into weights on plain tiles with the same sum."""
        return self._spread(weights[:, None] / self._lengths)[:, 0]

    def _spread(self, values: Tensor) -> Tensor:
        return (self._kernels[..., None] * values[self._neighbours]).sum(1)


def grid_of(cells: Tensor | None, dtype: torch.dtype) -> Smoother | None:
    return None if cells is None else Smoother(cells, dtype)


def smoothed(values: Tensor, grid: Smoother | None) -> Tensor:
    """Smooth each column (N, K), at the scale that leaves a wide patch as it is."""
    return grid(values) / GAIN if grid else values


def gain_from_layout(evidence: Tensor, cells: Tensor) -> Tensor:
    """How much more evidence smoothing finds than if the tiles were shuffled: (N, K) -> (K,)."""
    scaled = (evidence - evidence.mean(0)) / evidence.std(0, correction=0).clamp(min=1e-12)
    smooth, generator = Smoother(cells, evidence.dtype), torch.Generator().manual_seed(0)
    orders = (torch.randperm(len(cells), generator=generator) for _ in range(_SHUFFLES))
    by_chance = torch.stack([smooth(scaled[order]).logsumexp(0) for order in orders]).mean(0)
    return smooth(scaled).logsumexp(0) - by_chance


def lesions_lie_together(gains: Iterable[tuple[float, bool]]) -> bool:
    """Whether lesions are contiguous: their slides gain clearly more from layout than others.

    Slides without the lesion are the reference, because ordinary tissue lies in patches too.
    """
    sides: dict[bool, list[float]] = {True: [], False: []}
    for gain, has_lesion in gains:
        sides[has_lesion].append(gain)
    if min(map(len, sides.values())) < 2:
        return False
    lesion, other = torch.tensor(sides[True]), torch.tensor(sides[False])
    error = (lesion.var() / len(lesion) + other.var() / len(other)).sqrt()
    return bool(lesion.mean() - other.mean() > _MIN_STANDARD_ERRORS * error)
