"""Fitting linear evidence to a loss, for several penalties and inner folds in one optimisation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pgcidl.models.minimising import minimised
from pgcidl.models.pgcidl.cohort import INNER_FOLDS, Cohort
from pgcidl.models.pgcidl.samples import Sample

WHOLE = INNER_FOLDS  # the copy that learns from all slides
_USUAL_CURVATURE = 0.1  # of the loss, for each unit of a direction's variance
_STEPS = 25


class Penalty(NamedTuple):
    """The cost of a row w, which is `size` · wᵀ(I + `whitening` · Σ + `site` · S)w.

    Σ is the tiles' covariance and S the hospitals'. The inverse of that matrix is the metric.
    """

    size: float
    whitening: float
    site: float


@dataclass(frozen=True)
class Evidence:
    """K `rows` (P, copies, K, D) and `biases` (P, copies, K), for each of P penalties.

    Copy n never learnt from the slides whose entry in `folds` (B,) is n.
    """

    rows: Tensor
    biases: Tensor
    folds: Tensor

    def of(self, sample: Sample) -> Tensor:
        """Each vector's evidence by every copy: (S, P, copies, K)."""
        products = sample.vectors @ self.rows.flatten(0, 2).T
        return products.unflatten(1, self.biases.shape) + self.biases

    def held_out(self, sample: Sample) -> Tensor:
        """Each vector's evidence by the copy that never learnt from its slide: (S, P, K)."""
        copies = self.folds[sample.slides]
        return self.of(sample)[torch.arange(len(copies)), :, copies]


def learners(folds: Tensor) -> Tensor:
    """Whether each copy learns from each slide: (B,) -> (B, copies)."""
    return folds[:, None] != torch.arange(WHOLE + 1)


def untrained(penalties: int, rows: int, width: int, folds: Tensor) -> Evidence:
    shape = penalties, WHOLE + 1, rows
    return Evidence(torch.zeros(*shape, width), torch.zeros(shape), folds)


def fit_evidence(
    loss: Callable[[Evidence], Tensor],
    start: Evidence,
    penalties: Sequence[Penalty],
    cohort: Cohort,
) -> Evidence:
    """Minimise the `loss`, which is a sum over penalties and copies, and each row's penalty."""
    sizes, whitenings, sites = torch.tensor(penalties).T[..., None, None, None]
    costs = sizes * (1 + whitenings * cohort.variances)
    by_site = None
    if sites.any():
        by_site = torch.stack([cohort.site_covariance(own) for own in learners(start.folds).T])
    # In these units every direction has about the same curvature, so a few steps are enough.
    units = (_USUAL_CURVATURE * cohort.variances + 2 * costs).clamp(min=1e-4).rsqrt()
    bias_unit = _USUAL_CURVATURE**-0.5

    def unpacked(values: Tensor) -> Evidence:
        rows = (values[..., 1:] * units) @ cohort.axes.T
        return Evidence(rows, values[..., 0] * bias_unit, start.folds)

    def cost(values: Tensor) -> Tensor:
        evidence = unpacked(values)
        total = loss(evidence) + (costs * (values[..., 1:] * units).square()).sum()
        if by_site is not None:
            damped = torch.einsum("pckd,cde->pcke", evidence.rows, by_site)
            total = total + (sizes * sites * evidence.rows * damped).sum()
        return total

    packed = torch.cat([start.biases[..., None] / bias_unit, start.rows @ cohort.axes / units], -1)
    return unpacked(minimised(cost, packed, _STEPS))
