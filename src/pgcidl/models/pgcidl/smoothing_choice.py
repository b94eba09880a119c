"""Whether a cohort's lesions lie together, so that smoothing is worth having."""

from collections.abc import Iterable

import torch
from torch import Tensor

from pgcidl.models.pgcidl.smoothing import Smoother

_SHUFFLES = 8
_CLEAR = 3.5  # standard errors; training with smoothing gives up to about 2.5 by itself


def gain_from_layout(evidence: Tensor, cells: Tensor) -> Tensor:
    """How much more evidence smoothing finds than if the tiles were shuffled: (N, K) -> (K,)."""
    scaled = (evidence - evidence.mean(0)) / evidence.std(0, correction=0).clamp(min=1e-12)
    smooth, generator = Smoother(cells, evidence.dtype), torch.Generator().manual_seed(0)
    orders = (torch.randperm(len(cells), generator=generator) for _ in range(_SHUFFLES))
    by_chance = torch.stack([smooth(scaled[order]).logsumexp(0) for order in orders]).mean(0)
    return smooth(scaled).logsumexp(0) - by_chance


def lesions_lie_together(gains: Iterable[tuple[float, bool]]) -> bool:
    """From gains on slides with and without the lesion: ordinary tissue lies in patches too."""
    sides: dict[bool, list[float]] = {True: [], False: []}
    for gain, has_lesion in gains:
        sides[has_lesion].append(gain)
    if min(map(len, sides.values())) < 2:
        return False
    lesion, other = torch.tensor(sides[True]), torch.tensor(sides[False])
    error = (lesion.var() / len(lesion) + other.var() / len(other)).sqrt()
    return bool(lesion.mean() - other.mean() > _CLEAR * error)
