"""`pgcidl-v1` and `pgcidl-v2`. Stored models of these still predict, but none can be trained."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.models.abilities import CellRows
from pgcidl.models.contract import Grouping, NoOptions, SlideModel, SlideOutput, Task, Traits
from pgcidl.models.maps import FACTORS, Values
from pgcidl.models.pgcidl import OUTLINED_CAVEAT
from pgcidl.models.pgcidl.scores import factors_of, grown
from pgcidl.models.pgcidl.smoothing import GAIN, Smoother, grid_of, smoothed

# The first three are in standard deviations of normal tissue.
_TUMOUR_FLOOR = 3.0  # about 1 normal tile in 700 scores higher
_NOISE = 2.33  # 1 in 100
_RAISED = 1.28  # 1 in 10
_FALSE_SHARE = 0.35
_BIAS_GAIN = 10  # v1's bias is stored at a tenth of its size
_COPIES = 6  # of v2's rows, of which the last learnt from all slides
_GROWTH = 0.375  # of a slide's peak


@dataclass(frozen=True, kw_only=True)
class _Output(SlideOutput):
    """An output with the `terms` and the `grid` that it was decided from."""

    terms: Sequence[Tensor]
    grid: Smoother | None


def _stored(*shape: int) -> Tensor:
    return nn.Buffer(torch.ones(shape))


class _Retired(SlideModel):
    """A model whose folds average their terms, and then decide once.

    Both are based on the paper that `PaperPgcidl` cites, but group the tiles by a linear score.
    """

    traits = Traits(
        score_name="Evidence for {label} (tissue without it scores about 0)",
        scores_tiles_alone=True,
        needs_classes=True,
    )

    def __init__(self, task: Task, options: NoOptions) -> None:
        super().__init__(task, options)
        self.smooths = _stored()
        self.whitening = _stored(task.in_features, task.in_features)

    @abstractmethod
    def decide(self, terms: Sequence[Tensor], grid: Smoother | None) -> _Output:
        """The output, whose `vector` is still each tile's weight (N,)."""

    def combine(self, outputs: Sequence[_Output]) -> SlideOutput:
        by_fold = [output.terms for output in outputs]
        means = [torch.stack(term).mean(0) for term in zip(*by_fold, strict=True)]
        grid = next((output.grid for output in outputs if output.grid), None)
        return self.decide(means, grid)

    def uses_positions(self) -> bool:
        return bool(self.smooths)


class PgcidlV1(_Retired):
    """PG-CIDL with a linear score for each lesion class, and groups anchored at normal tissue."""

    traits = replace(
        _Retired.traits,
        map_caveat=(
            "Red is tissue that scores beyond the training slides of the other classes, and blue "
            "is tissue whose score is raised but falls short. The model learnt this from slide "
            "labels alone: it marks whatever tells the classes apart."
        ),
    )

    def __init__(self, task: Task, options: NoOptions) -> None:
        super().__init__(task, options)
        lesions = len(task.lesion_classes)
        self.classifier = nn.Linear(task.in_features, lesions, bias=False)
        self.bias = _stored(lesions)
        self.ungrouped_bias = _stored(lesions)
        self.centre = _stored(lesions)
        self.spread = _stored(lesions)

    def forward(self, features: Tensor, cells: Tensor | None = None) -> _Output:
        self.check_bag(features)
        grid = grid_of(cells, features.dtype) if self.smooths else None
        plain = features @ (self.classifier.weight @ self.whitening).T
        values = grid(plain) if grid else plain
        deviations = (values - self.centre) / self.spread
        output = self.decide((values, deviations, _BIAS_GAIN * self.bias), grid)
        shares = grid.transposed(output.vector) if grid else output.vector
        return replace(output, vector=shares @ features)

    def cell_rows(self) -> CellRows:
        gain = GAIN if self.smooths else 1
        rows = (self.classifier.weight @ self.whitening).T * gain / self.spread
        terms = torch.cat([rows, -(self.centre / self.spread)[None]])
        by_class = self.task.by_class(terms, normal=-terms.mean(1, keepdim=True)).T
        return CellRows(by_class[:, :-1], by_class[:, -1])

    def decide(self, terms: Sequence[Tensor], grid: Smoother | None) -> _Output:
        """`terms` are the tiles' log-odds (N, K), those in SDs of normal tissue, and the bias."""
        values, deviations, bias = terms
        factors = anchored_factors(deviations.amax(-1), is_smoothed=grid is not None)
        grouping, shares, parts = _weigh_groups(values, factors, bias)
        by_class = self.task.by_class
        return _Output(
            logits=by_class(bias + parts.sum(0)).to(values.dtype),
            vector=shares[:, 0].to(values.dtype),
            scores=by_class(deviations, normal=-deviations.amax(1, keepdim=True)),
            bias=by_class(bias),
            contributions=by_class(parts).to(values.dtype),
            grouping=grouping,
            terms=terms,
            grid=grid,
        )


def anchored_factors(deviations: Tensor, *, is_smoothed: bool) -> Tensor:
    """Each tile's index into `FACTORS` for v1, from its score in SDs of normal tissue (N,)."""
    scores = deviations.detach().cpu().double().numpy()
    falling = np.sort(scores)[::-1]
    floor = _TUMOUR_FLOOR if is_smoothed else min(_TUMOUR_FLOOR, _crowd_floor(falling))
    is_tumour = torch.from_numpy(scores >= max(floor, anchored_two_means(falling)))
    return factors_of(is_tumour.to(deviations.device), deviations > _RAISED)


@np.errstate(all="ignore")  # a score that is not finite shows in the logits
def anchored_two_means(falling: Values) -> float:
    """The tumour threshold by exact 2-means of sorted scores: halfway between the two centres.

    The lower centre is capped at the tumour floor, so a slide of only tumour stays in one group.
    """
    if len(falling) == 1:
        return -np.inf
    sums = falling.cumsum()
    above = np.arange(1.0, len(falling))
    below = len(falling) - above
    upper = sums[:-1] / above
    lower = (sums[-1] - sums[:-1]) / below
    best = (above * below * (upper - lower) ** 2).argmax()
    return (upper[best] + min(lower[best], _TUMOUR_FLOOR)) / 2


def _crowd_floor(falling: Values) -> float:
    """A lower tumour threshold for a slide with many raised tiles, though none is extreme.

    It is the lowest raised score s at which normal tissue would explain few of the n tiles that
    reach it: N Φ(−s) + 1 ≤ 0.35 n. After smoothing it fails, as one lesion raises its neighbours.
    """
    raised = falling[falling > _RAISED]
    expected = torch.special.ndtr(torch.from_numpy(-raised)).numpy() * len(falling) + 1
    is_crowded = expected <= _FALSE_SHARE * np.arange(1, len(raised) + 1)
    return raised.min(where=is_crowded, initial=np.inf)


class _V2Terms(NamedTuple):
    """What one fold of v2 makes of a slide.

    The `columns` (N, R) are a tile's score for each of K marks, its margin for the
    microenvironment, with outlines its evidence for each factor, and that for each grade. A score
    times `spread` (K,) is in log-odds. Tumour starts at `level` + `rise` · log N. `decision` has
    three log-gains, each class's bias, and each grade's gain. With outlines, `tissue` has the three
    factors' biases, and then 1 if their rows group the tiles.
    """

    columns: Tensor
    spread: Tensor
    level: Tensor
    rise: Tensor
    decision: Tensor
    tissue: Tensor


class PgcidlV2(_Retired):
    """PG-CIDL whose map has its own threshold, and whose logit counts the peak and the groups."""

    traits = replace(
        _Retired.traits,
        map_caveat=(
            "Red regions score beyond the normal slides or, if there are none, beyond the other "
            "classes. Blue is tissue that joins them and looks like what surrounded them in "
            "training. The model learnt both from slide labels alone: it marks whatever goes with "
            "the label."
        ),
    )

    def __init__(self, task: Task, options: NoOptions) -> None:
        super().__init__(task, options)
        if task.is_outlined:
            self.traits = replace(self.traits, map_caveat=OUTLINED_CAVEAT)
        self._marks = task.classes if task.normal_class is None else 1
        self._grades = 0 if task.normal_class is None or task.classes == 2 else task.classes - 1
        width = task.in_features
        self.weight = _stored(_COPIES, self._marks + self._grades, width)
        self.bias = _stored(_COPIES, self._marks + self._grades)
        self.microenvironment = _stored(width)
        self.offsets = _stored(self._marks + 1)
        self.decision = _stored(3 + task.classes + self._grades)
        self.tissue_rows = _stored(3 if task.is_outlined else 0, width)
        self.tissue = _stored(4 if task.is_outlined else 0)
        self.spread = _stored(self._marks)
        self.drift = _stored(self._marks)
        self.level = _stored(self._marks)
        self.rise = _stored(self._marks)
        self.is_finished = _stored()

    def forward(self, features: Tensor, cells: Tensor | None = None) -> _Output:
        self.check_bag(features)
        grid = grid_of(cells, features.dtype) if self.smooths else None
        mapped, others = (features @ self._rows.T).tensor_split([len(self.offsets)], 1)
        columns = torch.cat([smoothed(mapped, grid) + self.offsets, others], 1)
        terms = _V2Terms(columns, self.spread, self.level, self.rise, self.decision, self.tissue)
        output = self.decide(terms, grid)
        return replace(output, vector=output.vector @ features)

    def cell_rows(self) -> CellRows:
        marks, _, grades = self._rows.tensor_split([self._marks, len(self._rows) - self._grades])
        rows = [self._heatmaps(marks.T).T, grades, self.tissue_rows]
        offsets = [self._heatmaps(self.offsets[:-1]), marks.new_zeros(len(grades)), self.tissue[:3]]
        return CellRows(torch.cat(rows), torch.cat(offsets), _has_tissue_classifier(self.tissue))

    def decide(self, terms: Sequence[Tensor], grid: Smoother | None) -> _Output:
        fold = _V2Terms(*terms)
        scores = fold.columns[:, : self._marks]
        levels = fold.level + fold.rise * scores.new_tensor(len(scores)).log()
        factors = self._factors(fold, levels, grid)
        grouping, shares, composition = _weigh_groups(scores * fold.spread, factors)

        gains, bias, by_size = fold.decision.double().tensor_split([3, 3 + self.task.classes])
        presence_gain, composition_gain, grade_gain = gains.exp()
        is_peak = scores == scores.amax(0)
        presence = (scores.amax(0) - levels) * fold.spread * is_peak / is_peak.sum(0)
        parts = presence_gain * presence + composition_gain * composition
        if self._grades:
            grades = grade_gain * shares * fold.columns[:, -self._grades :] + by_size * composition
            prior = bias[self.task.lesion_classes].log_softmax(0)
            parts = parts + grades - shares * (grades.sum(0) + prior).logsumexp(0)
        contributions = self.task.by_class(parts)
        return _Output(
            logits=(bias + contributions.sum(0)).to(scores.dtype),
            vector=shares[:, 0].to(scores.dtype),
            scores=self._heatmaps(scores),
            bias=bias.to(scores.dtype),
            contributions=contributions.to(scores.dtype),
            grouping=grouping,
            terms=terms,
            grid=grid,
        )

    @property
    def _rows(self) -> Tensor:
        marks, grades = (self.weight[-1] @ self.whitening).tensor_split([self._marks])
        marks = marks / (self.spread * self.drift)[:, None]
        return torch.cat([marks, self.microenvironment[None], self.tissue_rows, grades])

    def _heatmaps(self, marks: Tensor) -> Tensor:
        """Each class's score (..., C) from the marks' (..., K). All grades show one lesion."""
        if self.task.normal_class is None:
            return marks
        return self.task.by_class(marks.repeat_interleave(self.task.classes - 1, -1), -marks)

    def _factors(self, fold: _V2Terms, levels: Tensor, grid: Smoother | None) -> Tensor:
        scores, margins, tissue = fold.columns.tensor_split([self._marks, self._marks + 1], 1)
        if _has_tissue_classifier(fold.tissue):
            return (tissue[:, :3] + fold.tissue[:3]).argmax(1)
        top = scores.amax(1)
        edge = (_GROWTH * top.max()).maximum(levels.min().clamp(max=_NOISE))
        tumour = grown((scores >= levels).any(1), top >= edge, grid)
        goes_with = tumour | (margins[:, 0] > 0) if grid else tumour
        return factors_of(tumour, grown(tumour, goes_with, grid))


def _has_tissue_classifier(tissue: Tensor) -> bool:
    return bool((tissue[3:] > 0.5).any())


def _weigh_groups(
    values: Tensor, factors: Tensor, bias: Tensor | float = 0.0
) -> tuple[Grouping, Tensor, Tensor]:
    """The groups, each tile's weight (N, 1) and its part of the logits, from evidence (N, K)."""
    values = values.double()
    members = functional.one_hot(factors, len(FACTORS)).double()
    is_empty = members.sum(0) == 0
    sizes = members.sum(0).clamp(min=1)
    means = members.T @ values / sizes[:, None]  # scattering is not deterministic on a GPU
    log_shares = (sizes / len(values)).log()
    log_odds = (log_shares + (means + bias).logsumexp(1)).masked_fill(is_empty, -torch.inf)
    log_weights = log_odds.log_softmax(0)
    # A group pays for weight beyond its share of the tiles. Without that, noise would always win.
    costs = log_weights - log_shares
    grouping = Grouping(factors, functional.softplus(log_odds), log_weights.exp())
    shares = (grouping.weights / sizes)[factors, None]
    return grouping, shares, shares * (values - costs[factors, None])
