"""What PG-CIDL needs while its encoder trains: a map to hold it to, and a new threshold after it.

Cells' values are (B, n, n, K). A map has the log-odds of each mark, and then of its surroundings.
"""

import torch
from torch import Tensor
from torch.nn import functional

from pgcidl.models.contract import Task
from pgcidl.models.minimising import minimised
from pgcidl.models.pgcidl.scores import (
    BACKGROUND,
    MICROENVIRONMENT,
    TUMOUR,
    Layout,
    SlideScores,
    has_marks,
    lesion_logits,
    tumour_edge,
)

MICROENVIRONMENT_GAIN = 4.0  # its row gives about ±1/2, which this turns into log-odds
_MICROENVIRONMENT_WEIGHT = 0.25
_TARGET_HEIGHT = 0.45  # a little above the map's edge, so that the tumour does not creep outwards
_TARGET_STEEPNESS = 2.0
_CONTEXT_CELLS = 5
# A normal prior for the threshold: a few slides may move the gain by √e, and a bias by 0.7.
_GAIN_PRECISION = 4.0
_BIAS_PRECISION = 2.0


def held_map(slide: SlideScores, label: int, rows: Tensor, odds: Tensor) -> Tensor:
    """The chances that the cells of these `rows` are held to, given the frozen model's `odds`.

    The label corrects them: a slide that lacks a mark has none of it.
    """
    marks, microenvironment = _averaged(odds, _CONTEXT_CELLS).chunk(2, -1)
    # A tile's own score may have been smoothed, and the cells only divide it.
    scores = marks - marks.mean((1, 2), keepdim=True) + slide.marks[rows, None, None]
    normal = slide.settings.normal
    peaks = torch.maximum(slide.marks.amax(0), normal + 1)
    chances = (_TARGET_STEEPNESS * (scores - tumour_edge(peaks, normal, _TARGET_HEIGHT))).sigmoid()
    has = has_marks(torch.tensor([label], device=odds.device), slide.task)
    return torch.cat([(chances * has).to(odds), microenvironment.sigmoid()], -1)


def loss_to_map(odds: Tensor, targets: Tensor) -> Tensor:
    losses = functional.binary_cross_entropy_with_logits(
        _averaged(odds, _CONTEXT_CELLS), targets, reduction="none"
    )
    marks, microenvironment = losses.chunk(2, -1)
    return marks.mean() + _MICROENVIRONMENT_WEIGHT * microenvironment.mean()


def loss_to_outlines(odds: Tensor, shares: Tensor, teaches_microenvironment: bool) -> Tensor:
    """The mean cross-entropy of the marked cells, whose factors have these `shares`."""
    tumour, microenvironment = _averaged(odds, 3).unbind(-1)
    other = shares[..., MICROENVIRONMENT] + shares[..., BACKGROUND]
    total = _cross_entropy(tumour, shares[..., TUMOUR], other)
    if teaches_microenvironment:
        found = _cross_entropy(
            microenvironment, shares[..., MICROENVIRONMENT], shares[..., BACKGROUND]
        )
        total = total + _MICROENVIRONMENT_WEIGHT * found
    return total / shares.sum().clamp(min=1)


def corrected_decision(
    pooled: Tensor, labels: Tensor, task: Task, balanced: bool
) -> tuple[Tensor, Tensor]:
    """The gain and the biases (R,) that make held-out slides' `pooled` scores (B, R) likeliest."""
    counts = labels.bincount()[labels].double()
    weights = len(labels) / (counts * len(labels.unique())) if balanced else torch.ones_like(counts)
    precisions = pooled.new_tensor([_GAIN_PRECISION, *[_BIAS_PRECISION] * pooled.shape[1]])

    def cost(values: Tensor) -> Tensor:
        logits = lesion_logits(values[0].exp() * pooled + values[1:], Layout.of(task))
        losses = functional.cross_entropy(task.by_class(logits), labels, reduction="none")
        return (weights @ losses + precisions @ values.square() / 2) / len(labels)

    values = minimised(cost, torch.zeros_like(precisions))
    return values[0].exp(), values[1:]


def _cross_entropy(odds: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    return (yes * functional.softplus(-odds) + no * functional.softplus(odds)).sum()


def _averaged(cells: Tensor, side: int) -> Tensor:
    """The mean over a square of cells around each, within its tile."""
    planes = cells.movedim(3, 1)
    return functional.avg_pool2d(planes, side, 1, side // 2, count_include_pad=False).movedim(1, 3)
