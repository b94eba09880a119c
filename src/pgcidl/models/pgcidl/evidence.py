"""Fitting linear evidence to a loss, for several penalties and inner folds in one optimisation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pgcidl.models.minimising import minimised
from pgcidl.models.pgcidl.cohort import Cohort
from pgcidl.models.pgcidl.samples import Sample
from pgcidl.models.training_set import INNER_FOLDS

WHOLE = INNER_FOLDS  # the copy that learns from all slides
KNEE = 2.0  # partial whitening spares directions with less variance than this; a feature has 1
_USUAL_CURVATURE = 0.1  # of the loss, for each unit of a direction's variance
_STEPS = 25
_TOLERANCE = 1e-4
_ROUGH_TOLERANCE = 1e-3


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
        return self._products(sample) + self.biases

    def pooled(self, sample: Sample) -> Tensor:
        """Each slide's soft maximum of that: (B, P, copies, K)."""
        return sample.pooled(self._products(sample)) + self.biases

    def held_out(self, sample: Sample) -> Tensor:
        """Each vector's evidence by the copy that never learnt from its slide: (S, P, K)."""
        copies = self.folds[sample.slides]
        return self.of(sample)[torch.arange(len(copies)), :, copies]

    def plus(self, row: Tensor | None) -> "Evidence":
        return self if row is None else replace(self, rows=self.rows + row)

    def inner_copies(self, penalties: int) -> "Evidence":
        """One penalty's copies but the whole one, repeated for so many."""
        rows = self.rows[:, :WHOLE].repeat(penalties, 1, 1, 1)
        return Evidence(rows, self.biases[:, :WHOLE].repeat(penalties, 1, 1), self.folds)

    @property
    def learners(self) -> Tensor:
        """Whether each copy learns from each slide: (B, copies)."""
        return self.folds[:, None] != torch.arange(self.rows.shape[1])

    def _products(self, sample: Sample) -> Tensor:
        products = sample.vectors @ self.rows.flatten(0, 2).T
        return products.unflatten(1, self.biases.shape)


def untrained(rows: int, width: int, folds: Tensor) -> Evidence:
    shape = 1, WHOLE + 1, rows
    return Evidence(torch.zeros(*shape, width), torch.zeros(shape), folds)


def fit_evidence(
    loss: Callable[[Evidence], Tensor],
    start: Evidence,
    penalties: Sequence[Penalty],
    cohort: Cohort,
    is_rough: bool = False,
) -> Evidence:
    """Minimise the `loss` of each penalty and copy (P, copies), plus its rows' penalty.

    A fit that only guides a later one `is_rough`, and stops sooner.
    """
    sizes, whitenings, sites = torch.tensor(penalties).T[..., None, None, None]
    costs = sizes * (1 + whitenings * cohort.variances)
    curvatures = _USUAL_CURVATURE * cohort.variances + 2 * costs
    by_site = None
    if sites.any():
        by_site = pad_sequence([*map(cohort.site_directions, start.learners.T)], batch_first=True)
        along_axes = (by_site @ cohort.axes).square().sum(1, keepdim=True)
        curvatures = curvatures + 2 * sizes * sites * along_axes
    # In these units every direction has about the same curvature, so a few steps are enough.
    units = curvatures.clamp(min=1e-4).rsqrt()
    bias_unit = _USUAL_CURVATURE**-0.5

    def unpacked(values: Tensor) -> Evidence:
        rows = (values[..., 1:] * units) @ cohort.axes.T
        return Evidence(rows, values[..., 0] * bias_unit, start.folds)

    def cost(values: Tensor) -> Tensor:
        evidence = unpacked(values)
        total = loss(evidence) + (costs * (values[..., 1:] * units).square()).sum((2, 3))
        if by_site is not None:
            along_sites = torch.einsum("pckd,csd->pcks", evidence.rows, by_site)
            total = total + (sizes * sites * along_sites.square()).sum((2, 3))
        return total

    packed = torch.cat([start.biases[..., None] / bias_unit, start.rows @ cohort.axes / units], -1)
    tolerance = _ROUGH_TOLERANCE if is_rough else _TOLERANCE
    return unpacked(minimised(cost, packed, _STEPS, tolerance))
