"""A linear model of a table's columns, such as age and stage, alone and with the slides' logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pgcidl._names import spelling_key
from pgcidl.models.contract import Task
from pgcidl.models.maps import Values
from pgcidl.models.minimising import minimised

Cells = Sequence[Sequence[str]]  # for each slide of one bag, its text in each column
_GAIN_SD = 0.5  # of the prior on how much each of the two parts counts, about 1


@dataclass(frozen=True)
class Column:
    """How one column becomes numbers, as learnt from the training slides.

    A numeric column has no `categories`. It is standardised, and an empty cell counts as the mean,
    with a term of its own. Among categories, an empty cell is one, and a new one counts as none.
    """

    categories: tuple[str, ...] = ()
    mean: float = 0.0
    spread: float = 1.0

    @classmethod
    def fit(cls, texts: Sequence[str]) -> Self:
        numbers = [_number(text) for text in texts if text]
        if not numbers or not np.isfinite(numbers).all():
            return cls(tuple(sorted(set(map(spelling_key, texts)))))
        return cls((), float(np.mean(numbers)), float(np.std(numbers)) or 1.0)

    def terms(self, text: str) -> list[float]:
        if self.categories:
            key = spelling_key(text)
            return [float(key == name) for name in self.categories]
        number = _number(text)
        return [(number - self.mean) / self.spread, 0.0] if math.isfinite(number) else [0.0, 1.0]


@dataclass(frozen=True)
class CovariateModel:
    """One fold's model of the covariates. The first row of `weights` (1 + T, C) is the bias.

    To join the covariates' and the slides' logits, each is centred on its row of `centres` (2, C)
    and multiplied by its one of the `gains`.
    """

    columns: tuple[Column, ...]
    weights: list[list[float]]
    centres: list[list[float]]
    gains: tuple[float, float] = (1.0, 1.0)

    @classmethod
    def fit(cls, bags: Sequence[Cells], labels: Sequence[Any], task: Task) -> Self:
        """The most probable weights, under a standard normal prior on all but the bias."""
        slides = [slide for bag in bags for slide in bag]
        columns = tuple(Column.fit(texts) for texts in zip(*slides, strict=True))
        terms = torch.from_numpy(_terms(columns, bags))
        wanted = torch.tensor(labels)

        def loss(weights: Tensor) -> Tensor:
            return task.loss(terms @ weights, wanted) + weights[1:].square().sum() / (2 * len(bags))

        weights = minimised(loss, terms.new_zeros(terms.shape[1], task.classes))
        centre = (terms @ weights).mean(0).tolist()
        return cls(columns, weights.tolist(), [centre, [0.0] * task.classes])

    def with_slides(
        self, bags: Sequence[Cells], logits: Values, labels: Sequence[Any], task: Task
    ) -> Self:
        """Fit the gains on validation bags, whose `logits` (B, C) are from a model without them."""
        centred = replace(self, centres=[self.centres[0], logits.mean(0).tolist()])
        parts = torch.from_numpy(centred._parts(bags, logits))
        wanted = torch.tensor(labels)

        def loss(gains: Tensor) -> Tensor:
            prior = ((gains - 1) / _GAIN_SD).square().sum() / (2 * len(bags))
            return task.loss(parts.new_tensor(self.centres[0]) + parts @ gains, wanted) + prior

        gains = minimised(loss, parts.new_ones(2)).clamp(min=0)
        return replace(centred, gains=tuple(gains.tolist()))

    def alone(self, bags: Sequence[Cells]) -> Values:
        """The logits (B, C) from the covariates alone."""
        return _terms(self.columns, bags) @ np.array(self.weights)

    def together(self, bags: Sequence[Cells], logits: Values) -> Values:
        """The logits (B, C) from the covariates and the slides' own `logits`."""
        return self.centres[0] + self._parts(bags, logits) @ self.gains

    def _parts(self, bags: Sequence[Cells], logits: Values) -> Values:
        return np.stack([self.alone(bags) - self.centres[0], logits - self.centres[1]], -1)


def _terms(columns: Sequence[Column], bags: Sequence[Cells]) -> Values:
    """Each bag's 1 and its columns' terms, as the mean over its slides: (B, 1 + T)."""

    def of_slide(texts: Sequence[str]) -> list[float]:
        return [1.0, *chain.from_iterable(map(Column.terms, columns, texts))]

    return np.array([np.mean([of_slide(texts) for texts in bag], axis=0) for bag in bags])


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
