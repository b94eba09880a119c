"""One answer for a slide from one or several classifiers, with its reasons.

Logits are averaged, not probabilities, so the averaged bias and contributions still add up to them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from pgcidl.models.classifier import Classifier
from pgcidl.models.contract import FACTORS, Bag, Grouping, SlideOutput

Values = NDArray[np.float64]


@dataclass(frozen=True)
class FactorMap:
    """Each tile's factor (N,) and the share of models that agree on it; each factor's mean effect
    and weight (3,); and the logits without its tiles, None where it has no tile or all of them.
    """

    factors: NDArray[np.int64]
    agreement: Values
    effects: Values
    weights: Values
    logits_without: list[Values | None]


@dataclass(frozen=True)
class Explanation:
    """As `SlideOutput`. `vector` joins the models' slide vectors end to end."""

    logits: Values
    vector: Values
    scores: Values
    score_name: str
    scores_are_signed: bool
    bias: Values | None
    contributions: Values | None
    factor_map: FactorMap | None


@torch.no_grad()
def explain(classifiers: Sequence[Classifier], bags: Sequence[Bag]) -> Explanation:
    """`bags` holds the same tiles once per classifier, as its own encoder saw them."""
    outputs: list[SlideOutput] = [model(bag) for model, bag in zip(classifiers, bags, strict=True)]
    biases = [output.bias for output in outputs if output.bias is not None]
    parts = [output.contributions for output in outputs if output.contributions is not None]
    groupings = [output.grouping for output in outputs if output.grouping is not None]
    return Explanation(
        logits=_mean(output.logits for output in outputs),
        vector=torch.cat([output.vector for output in outputs]).double().cpu().numpy(),
        scores=_mean(output.scores for output in outputs),
        score_name=classifiers[0].head.score_name,
        scores_are_signed=classifiers[0].head.scores_are_signed,
        bias=_mean(biases) if biases else None,
        contributions=_mean(parts) if parts else None,
        factor_map=_factor_map(groupings, classifiers, bags) if groupings else None,
    )


def _factor_map(
    groupings: list[Grouping], classifiers: Sequence[Classifier], bags: Sequence[Bag]
) -> FactorMap:
    votes = _mean(functional.one_hot(grouping.factors, len(FACTORS)) for grouping in groupings)
    # A tie goes to the later factor, so that a split vote never paints tumour.
    factors = len(FACTORS) - 1 - votes[:, ::-1].argmax(1)
    return FactorMap(
        factors=factors,
        agreement=votes.max(1),
        effects=_mean(grouping.effects for grouping in groupings),
        weights=_mean(grouping.weights for grouping in groupings),
        logits_without=[
            _logits_of_part(classifiers, bags, factors != factor) for factor in range(len(FACTORS))
        ],
    )


def _logits_of_part(
    classifiers: Sequence[Classifier], bags: Sequence[Bag], kept: NDArray[np.bool_]
) -> Values | None:
    if kept.all() or not kept.any():
        return None
    rows = torch.from_numpy(kept).to(bags[0].features.device)
    parts = (
        Bag(bag.features[rows], None if bag.cells is None else bag.cells[rows]) for bag in bags
    )
    return _mean(model(part).logits for model, part in zip(classifiers, parts, strict=True))


def _mean(tensors: Iterable[Tensor]) -> Values:
    return torch.stack([tensor.detach().cpu().double() for tensor in tensors]).mean(0).numpy()
