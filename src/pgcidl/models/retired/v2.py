"""`pgcidl-v2`, for the models that were stored with it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pgcidl.models.abilities import CellRows
from pgcidl.models.contract import Grouping, SlideModel, SlideOutput, Task, Traits
from pgcidl.models.pgcidl.regions import factors_of, grown
from pgcidl.models.pgcidl.smoothing import Smoother, grid_of, smoothed
from pgcidl.models.retired.anchored_weighting import weigh_groups

_COPIES = 6  # of the rows, of which the last learnt from all slides
_GROWTH = 0.375  # of a slide's peak
_NOISE = 2.33
_OUTLINED_CAVEAT = (
    "The model learnt its map from the slides' labels and from the outlines that it was given. "
    "Tissue of a kind that those did not cover may get the wrong colour."
)


class Fold(NamedTuple):
    """What one fold makes of a slide. An ensemble uses the mean of each.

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


@dataclass(frozen=True, kw_only=True)
class V2Output(SlideOutput):
    fold: Fold
    grid: Smoother | None


class PgcidlV2(SlideModel):
    """PG-CIDL whose map has a level of its own, and whose logit counts the peak and the groups."""

    @dataclass(frozen=True)
    class Options:
        smoothing: str = "auto"
        penalty: float = 0.05
        order_weight: float = 4.0
        false_alarms: float = 0.04
        site_penalty: float = 3.0

    traits = Traits(
        score_name="Evidence for {label} (tissue without it scores about 0)",
        map_caveat=(
            "Red regions score beyond the normal slides or, if there are none, beyond the other "
            "classes. Blue is tissue that joins them and looks like what surrounded them in "
            "training. The model learnt both from slide labels alone: it marks whatever goes with "
            "the label."
        ),
        scores_tiles_alone=True,
        needs_classes=True,
    )
    weight: Tensor
    whitening: Tensor
    smooths: Tensor
    microenvironment: Tensor
    offsets: Tensor
    spread: Tensor
    drift: Tensor
    level: Tensor
    rise: Tensor
    decision: Tensor
    tissue_rows: Tensor
    tissue: Tensor

    def __init__(self, task: Task, options: Options) -> None:
        super().__init__(task, options)
        if task.is_outlined:
            self.traits = replace(self.traits, map_caveat=_OUTLINED_CAVEAT)
        self._marks = task.classes if task.normal_class is None else 1
        self._grades = 0 if task.normal_class is None or task.classes == 2 else task.classes - 1
        width = task.in_features
        shapes = {
            "weight": (_COPIES, self._marks + self._grades, width),
            "bias": (_COPIES, self._marks + self._grades),
            "whitening": (width, width),
            "microenvironment": (width,),
            "offsets": (self._marks + 1,),
            "decision": (3 + task.classes + self._grades,),
            "tissue_rows": (3 * task.is_outlined, width),
            "tissue": (4 * task.is_outlined,),
            **dict.fromkeys(("spread", "drift", "level", "rise"), (self._marks,)),
            **dict.fromkeys(("smooths", "is_finished"), ()),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.ones(shape))

    def forward(self, features: Tensor, cells: Tensor | None = None) -> V2Output:
        self.check_bag(features)
        grid = grid_of(cells, features.dtype) if self.smooths else None
        mapped, others = (features @ self._rows.T).tensor_split([len(self.offsets)], 1)
        columns = torch.cat([smoothed(mapped, grid) + self.offsets, others], 1)
        fold = Fold(columns, self.spread, self.level, self.rise, self.decision, self.tissue)
        output = self._read(fold, grid)
        return replace(output, vector=output.vector @ features)

    def combine(self, outputs: Sequence[V2Output]) -> SlideOutput:
        by_part = zip(*(output.fold for output in outputs), strict=True)
        fold = Fold(*(torch.stack(values).mean(0) for values in by_part))
        return self._read(fold, next((output.grid for output in outputs if output.grid), None))

    def uses_positions(self) -> bool:
        return bool(self.smooths)

    def cell_rows(self) -> CellRows:
        rows = self._rows
        grades = rows[len(rows) - self._grades :]
        offsets = self._heatmaps(self.offsets[: self._marks]), 0 * grades[:, 0], self.tissue[:3]
        rows = torch.cat([self._heatmaps(rows[: self._marks].T).T, grades, self.tissue_rows])
        return CellRows(rows, torch.cat(offsets), _paints(self.tissue))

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

    def _read(self, fold: Fold, grid: Smoother | None) -> V2Output:
        """The output, whose `vector` is still each tile's weight (N,)."""
        scores = fold.columns[:, : self._marks]
        levels = fold.level + fold.rise * scores.new_tensor(len(scores)).log()
        factors = self._factors(fold, levels, grid)
        values = scores * fold.spread
        everyone = torch.ones_like(factors, dtype=torch.bool)
        groups = weigh_groups(values, factors, everyone, 0 * fold.spread)
        shares = (groups.weights / groups.sizes)[factors, None]

        decision = fold.decision.double()
        gains, bias, by_size = decision.tensor_split([3, 3 + self.task.classes])
        presence_gain, composition_gain, grade_gain = gains.exp()
        is_peak = scores == scores.amax(0)
        presence = (scores.amax(0) - levels) * fold.spread * is_peak / is_peak.sum(0)
        composition = shares * (values - groups.costs[factors, None])
        parts = presence_gain * presence + composition_gain * composition
        if self._grades:
            grades = grade_gain * shares * fold.columns[:, -self._grades :] + by_size * composition
            prior = bias[self.task.lesion_classes].log_softmax(0)
            parts = parts + grades - shares * (grades.sum(0) + prior).logsumexp(0)
        contributions = self.task.by_class(parts)
        return V2Output(
            logits=(bias + contributions.sum(0)).to(scores.dtype),
            vector=shares[:, 0].to(scores.dtype),
            scores=self._heatmaps(scores),
            bias=bias.to(scores.dtype),
            contributions=contributions.to(scores.dtype),
            grouping=Grouping(factors, functional.softplus(groups.log_odds), groups.weights),
            fold=fold,
            grid=grid,
        )

    def _factors(self, fold: Fold, levels: Tensor, grid: Smoother | None) -> Tensor:
        scores, margins, tissue = fold.columns.tensor_split([self._marks, self._marks + 1], 1)
        if _paints(fold.tissue):
            return (tissue[:, :3] + fold.tissue[:3]).argmax(1)
        top = scores.amax(1)
        edge = (_GROWTH * top.max()).maximum(levels.min().clamp(max=_NOISE))
        tumour = grown((scores >= levels).any(1), top >= edge, grid)
        goes_with = tumour | (margins[:, 0] > 0) if grid else tumour
        return factors_of(tumour, grown(tumour, goes_with, grid))


def _paints(tissue: Tensor) -> bool:
    return bool((tissue[3:] > 0.5).any())
