"""What `pgcidl-v2` learns from outlines: rows for tumour, microenvironment and the rest."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pgcidl.models.minimising import minimised

_PENALTY = 0.1
_NEVER = -30.0  # the logit of a tissue that no outline marks
_MAX_SAMPLES = 20_000
_USUAL_CURVATURE = 0.2  # of the cross-entropy


class Samples(NamedTuple):
    """One slide's standardised `vectors` (M, D), and the share of each factor in them (M, 3)."""

    vectors: Tensor
    shares: Tensor
    is_drawn: bool  # or else they are from a normal slide, without an outline


def fit_tissue(slides: Sequence[Samples]) -> tuple[Tensor, Tensor]:
    """A softmax regression's rows (3, D) and bias (3,).

    Normal slides together count for no more than the outlines. The metric is not used: the
    directions that it damps, such as the type of tissue, are those that outlines teach.
    """
    drawn, plain = (sum(float(s.shares.sum()) for s in slides if s.is_drawn == k) for k in (1, 0))
    weight = min(1.0, drawn / plain) if plain else 1.0
    step = 1 + sum(len(slide.vectors) for slide in slides) // _MAX_SAMPLES
    vectors = torch.cat([slide.vectors[::step] for slide in slides])
    shares = torch.cat([s.shares[::step] * (1 if s.is_drawn else weight) for s in slides])
    vectors = vectors - (centre := vectors.mean(0))
    variances, axes = torch.linalg.eigh(vectors.T @ vectors / len(vectors))
    units = axes * (_USUAL_CURVATURE * variances.clamp(min=0) + _PENALTY).rsqrt()
    rotated, absent = vectors @ units, _NEVER * (shares.sum(0) == 0)

    def surprise(values: Tensor) -> Tensor:
        logits = rotated @ values[1:] + values[0] + absent
        loss = functional.cross_entropy(logits, shares, reduction="sum") / shares.sum()
        return loss + _PENALTY * (units @ values[1:]).square().sum() / 2

    found = minimised(surprise, vectors.new_zeros(1 + len(centre), 3))
    rows = (units @ found[1:]).T
    return rows, found[0] + absent - rows @ centre


def has_two_tissues(slides: Sequence[Samples]) -> bool:
    """Whether there is tumour to learn, and something to tell it from."""
    tumour, *others = sum((slide.shares.sum(0) for slide in slides), torch.zeros(())).reshape(-1)
    return bool(tumour > 0 and sum(others) > 0)


def overlap(is_red: Tensor, shares: Tensor) -> Tensor:
    """Dice's numerator and denominator (2,), over the parts of the tiles that are marked (N, 3)."""
    return torch.stack([2 * shares[is_red, 0].sum(), shares[is_red].sum() + shares[:, 0].sum()])


def outline_losses(log_odds: Tensor, shares: Tensor) -> Tensor:
    """Each copy's loss (copies,) on a slide's marked tiles, from its `log_odds` (N, copies).

    A slide's odds are the mean of its tiles'. Each tumour tile should have odds above even, and
    the other marked tiles together should not make it a lesion's slide.
    """
    tumour, other = shares[:, 0], shares[:, 1:].sum(1) * (shares[:, 0] == 0)
    alone = log_odds - log_odds.new_tensor(len(log_odds)).log()
    losses = tumour @ functional.softplus(-log_odds) / tumour.sum().clamp(min=1)
    if other.any():
        losses = losses + functional.softplus((alone + other.log()[:, None]).logsumexp(0))
    return losses
