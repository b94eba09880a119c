"""`pgcidl-v1`, for the models that were stored with it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.models.abilities import CellRows
from pgcidl.models.contract import Grouping, SlideModel, SlideOutput, Task, Traits
from pgcidl.models.pgcidl.smoothing import GAIN, grid_of
from pgcidl.models.retired.anchored_grouping import factors_of
from pgcidl.models.retired.anchored_weighting import weigh_groups

_BIAS_GAIN = 10  # the bias is stored at a tenth of its size


@dataclass(frozen=True, kw_only=True)
class V1Output(SlideOutput):
    """An output with the tiles' log-odds `values` (N, K), and those in SDs of normal tissue."""

    values: Tensor
    deviations: Tensor
    lesion_bias: Tensor
    smoothed: bool


class PgcidlV1(SlideModel):
    """PG-CIDL with a linear score for each lesion class, and groups anchored at normal tissue."""

    @dataclass(frozen=True)
    class Options:
        smoothing: str = "auto"
        penalty: float = 0.15
        order_weight: float = 4.0

    traits = Traits(
        score_name="Evidence for {label} (tissue without it scores about 0)",
        map_caveat=(
            "Red is tissue that scores beyond the training slides of the other classes, and blue "
            "is tissue whose score is raised but falls short. The model learnt this from slide "
            "labels alone: it marks whatever tells the classes apart."
        ),
        scores_tiles_alone=True,
        needs_classes=True,
    )
    smooths: Tensor
    bias: Tensor
    whitening: Tensor
    centre: Tensor
    spread: Tensor

    def __init__(self, task: Task, options: Options) -> None:
        super().__init__(task, options)
        lesions = len(task.lesion_classes)
        self.classifier = nn.Linear(task.in_features, lesions, bias=False)
        self.register_buffer("smooths", torch.tensor(True))
        self.register_buffer("whitening", torch.eye(task.in_features))
        for name in ("bias", "ungrouped_bias", "centre", "spread"):
            self.register_buffer(name, torch.ones(lesions))

    def forward(self, features: Tensor, cells: Tensor | None = None) -> V1Output:
        self.check_bag(features)
        grid = grid_of(cells, features.dtype) if self.smooths else None
        plain = features @ self._rows.T
        values = grid(plain) if grid else plain
        deviations = (values - self.centre) / self.spread
        output = self._decide(values, deviations, _BIAS_GAIN * self.bias, grid is not None)
        shares = grid.transposed(output.vector) if grid else output.vector
        return replace(output, vector=shares @ features)

    def combine(self, outputs: Sequence[V1Output]) -> SlideOutput:
        values, deviations, bias = (
            torch.stack([getattr(output, name) for output in outputs]).mean(0)
            for name in ("values", "deviations", "lesion_bias")
        )
        return self._decide(values, deviations, bias, any(output.smoothed for output in outputs))

    def uses_positions(self) -> bool:
        return bool(self.smooths)

    def cell_rows(self) -> CellRows:
        rows = self._rows.T * (GAIN if self.smooths else 1) / self.spread
        terms = torch.cat([rows, -(self.centre / self.spread)[None]])
        by_class = self.task.by_class(terms, normal=-terms.mean(1, keepdim=True)).T
        return CellRows(by_class[:, :-1], by_class[:, -1])

    @property
    def _rows(self) -> Tensor:
        return self.classifier.weight @ self.whitening

    def _decide(self, values: Tensor, deviations: Tensor, bias: Tensor, smoothed: bool) -> V1Output:
        """The output, whose `vector` is still each tile's weight (N,)."""
        factors = factors_of(deviations.amax(-1), smoothed=smoothed)
        groups = weigh_groups(values, factors, torch.ones_like(factors, dtype=torch.bool), bias)
        shares = (groups.weights / groups.sizes)[factors]
        contributions = shares[:, None] * (values - groups.costs[factors, None])
        by_class = self.task.by_class
        return V1Output(
            logits=by_class(groups.logits).to(values.dtype),
            vector=shares.to(values.dtype),
            scores=by_class(deviations, normal=-deviations.amax(1, keepdim=True)),
            bias=by_class(bias),
            contributions=by_class(contributions).to(values.dtype),
            grouping=Grouping(factors, functional.softplus(groups.log_odds), groups.weights),
            values=values,
            deviations=deviations,
            lesion_bias=bias,
            smoothed=smoothed,
        )
