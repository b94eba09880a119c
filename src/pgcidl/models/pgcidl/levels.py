"""The levels of `pgcidl-v2`'s map, from the scores of slides that did not train them."""

import math

import torch
from torch import Tensor

from pgcidl.models.minimising import minimised

_WRONG_LABELS = 0.05  # the share of normal slides that may hide a lesion
_USUAL_SCALE = 0.5  # of the highest of a few hundred normal scores, which have an SD of 1
_FAINT = 0.1  # the share of lesions that count as faint
_MOST_RARER = 10  # a lesion smaller than any in training must still show
_MICROENVIRONMENT_ODDS = 2.0


def seed_level(
    peaks: Tensor, tiles: Tensor, lesion_peaks: Tensor, false_alarms: float
) -> tuple[float, float]:
    """The level a + b log N that at most the share `false_alarms` of normal slides reach.

    The highest of many scores follows Gumbel's law, whose place rises by its scale b for each
    e-fold in the N tiles. It is fitted to the normal slides' `peaks`, in a mixture with the
    lesions' peaks, so that a wrong label counts as one and does not widen it.
    """
    peaks, sizes = peaks.double(), tiles.double().log()
    lesions = torch.distributions.Normal(
        lesion_peaks.mean(), lesion_peaks.std(correction=0).clamp(min=1)
    )
    as_lesion = math.log(_WRONG_LABELS) + lesions.log_prob(peaks)

    def surprise(values: Tensor) -> Tensor:
        place, log_scale = values
        z = ((peaks - place) / log_scale.exp() - (sizes - sizes.mean())).clamp(min=-30)
        as_normal = math.log(1 - _WRONG_LABELS) - z - (-z).exp() - log_scale
        prior = (log_scale - math.log(_USUAL_SCALE)) ** 2  # it matters for a handful of slides
        return (prior - torch.logaddexp(as_normal, as_lesion).sum()) / len(peaks)

    start = peaks.new_tensor([peaks.median(), math.log(_USUAL_SCALE)])
    place, log_scale = minimised(surprise, start).tolist()
    scale, quantile = math.exp(log_scale), -math.log(-math.log1p(-false_alarms))
    # A level that is too low by chance costs more alarms than one too high saves. To second order,
    # half the variance of the estimate makes up for it. The numbers are from Fisher's information.
    quantile += (1.11 + 0.51 * quantile + 0.61 * quantile**2) / (2 * len(peaks))
    level = place + scale * quantile
    # Alarms buy nothing where even faint lesions score twice the level.
    spare = float(lesion_peaks.quantile(_FAINT)) / 2 - level
    level += min(max(spare, 0), scale * math.log(_MOST_RARER))
    return level - scale * float(sizes.mean()), scale


def microenvironment_level(near_mean: float, far_mean: float, far_spread: float) -> float:
    """The score at which a tile is twice as likely near tumour as far from it.

    Both are taken as Gaussian. The less they differ the higher it is, up to infinity.
    """
    if (gap := near_mean - far_mean) <= 0:
        return math.inf
    return far_mean + gap / 2 + math.log(_MICROENVIRONMENT_ODDS) * far_spread**2 / gap
