"""Learning tumour from single tiles: those that outlines mark, and those of the model's own map.

A slide's label trains only its few highest tiles. Its map names many more, which is steadier.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from pgcidl.models.pgcidl.cohort import Cohort
from pgcidl.models.pgcidl.evidence import Evidence, Penalty, fit_evidence
from pgcidl.models.pgcidl.regions import TUMOUR, tumour_edge
from pgcidl.models.pgcidl.samples import Sample

_SURE_HEIGHT = 0.5  # of the way from normal tissue to a slide's peak
_FAR_FROM_TUMOUR = 0.25  # a map errs beside the tumour, so marks on other slides count for less


@dataclass(frozen=True)
class TumourLearner:
    """Fits the row of tumour to the outlines, and to labels for the `tiles` that they leave."""

    cohort: Cohort
    tiles: Sample
    penalty: Penalty

    def from_outlines(self, start: Evidence) -> Evidence:
        return self._fitted(start, None) if self.cohort.outlines else start

    def from_own_map(self, start: Evidence, has_tumour: Tensor) -> Evidence:
        """`start` has learnt the slides' labels, which say who `has_tumour` (B,)."""
        labels = own_labels(self.tiles, start, has_tumour)
        learnt = self._fitted(start, labels)
        if self.cohort.outlines is None:
            return learnt
        # The old map would outvote a few outlines. So they get half the say in a new one.
        normal = replace(self.tiles, weights=self.tiles.weights * ~has_tumour[self.tiles.slides])
        taught = replace(self, tiles=normal)._fitted(start, torch.zeros_like(labels))
        both = Evidence(
            (learnt.rows + taught.rows) / 2, (learnt.biases + taught.biases) / 2, start.folds
        )
        return self._fitted(both, own_labels(self.tiles, both, has_tumour))

    def _fitted(self, start: Evidence, labels: Tensor | None) -> Evidence:
        loss = tile_loss(self.tiles, labels, self.cohort.outlines, start.learners)
        return fit_evidence(loss, start, [self.penalty], self.cohort)


def own_labels(tiles: Sample, evidence: Evidence, has_tumour: Tensor) -> Tensor:
    """Which tiles each copy is sure are tumour (S, copies), on the slides that have it (B,)."""
    scores = evidence.of(tiles)[:, 0, :, 0]
    normal = tiles.reweighted(~has_tumour[tiles.slides]).weights @ scores
    peaks = torch.segment_reduce(scores, "max", lengths=tiles.slides.bincount())
    is_high = scores >= tumour_edge(peaks, normal, _SURE_HEIGHT)[tiles.slides]
    return (is_high & has_tumour[tiles.slides, None]).float()


def tile_loss(
    tiles: Sample, labels: Tensor | None, outlines: Sample | None, learns: Tensor
) -> Callable[[Evidence], Tensor]:
    """The cross-entropy of the tiles' `labels` (S, copies) and of the `outlines`, if they exist.

    Each copy has its own, over the slides that it `learns` (B, copies) from.
    """
    marked = torch.zeros(len(learns))  # the share of each slide that outlines cover
    parts = []
    if outlines and outlines.factors is not None:
        marked = marked.index_add(0, outlines.slides, outlines.weights)
        # A few outlined slides count for more than their share, however little of them is marked.
        emphasis = (len(learns) / marked.count_nonzero()).sqrt() / marked[outlines.slides]
        is_tumour = outlines.factors[:, TUMOUR]
        has_tumour = torch.zeros(len(learns)).index_add(0, outlines.slides, is_tumour) > 0
        emphasis = emphasis * torch.where(has_tumour, 1, _FAR_FROM_TUMOUR)[outlines.slides]
        parts.append((outlines, is_tumour[:, None], emphasis))
    if labels is not None:
        parts.append((tiles, labels, (1 - marked[tiles.slides]).clamp(min=0)))
    tumour, other = [], []
    for sample, truth, emphasis in parts:
        weights = (emphasis * sample.weights)[:, None] * learns[sample.slides]
        tumour.append(weights * truth)
        other.append(weights * (1 - truth))
    # Tumour weighs as much as all other tissue, or a small lesion would weigh nothing.
    tumour_weights = functional.normalize(torch.cat(tumour), p=1, dim=0) / 2
    other_weights = functional.normalize(torch.cat(other), p=1, dim=0) / 2

    def loss(evidence: Evidence) -> Tensor:
        log_odds = torch.cat([evidence.of(sample)[:, 0, :, 0] for sample, _, _ in parts])
        missed = tumour_weights * functional.softplus(-log_odds)
        return (missed + other_weights * functional.softplus(log_odds)).sum(0, keepdim=True)

    return loss
