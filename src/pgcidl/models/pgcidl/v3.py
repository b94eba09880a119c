"""`pgcidl-v3`: PG-CIDL in which one set of scores gives the answer and the map."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.models.abilities import CellRows
from pgcidl.models.bag import Bag, project
from pgcidl.models.contract import LabelledBags, SlideModel, Task, Training, Traits
from pgcidl.models.minimising import minimised
from pgcidl.models.pgcidl import CITATION, OUTLINED_CAVEAT
from pgcidl.models.pgcidl.fitting import Fitting, PgcidlOptions, sample_size
from pgcidl.models.pgcidl.scores import (
    EDGE_HEIGHT,
    FoldScores,
    Layout,
    ScoredOutput,
    Settings,
    SlideScores,
    has_marks,
    lesion_logits,
    tumour_edge,
)
from pgcidl.models.pgcidl.smoothing import grid_of

# These serve only while the encoder trains.
_MICROENVIRONMENT_GAIN = 4.0  # its row gives about ±1/2, which this turns into log-odds
_MICROENVIRONMENT_WEIGHT = 0.25
_TARGET_HEIGHT = 0.45  # a little above the map's edge, so that the tumour does not creep outwards
_TARGET_STEEPNESS = 2.0
_CONTEXT_CELLS = 5
# A normal prior for the threshold: a few slides may move the gain by √e, and a bias by 0.7.
_GAIN_PRECISION = 4.0
_BIAS_PRECISION = 2.0

_TUMOUR_CAVEAT = (
    "Red is the tissue that makes the answer a lesion, so a slide that is called normal has none. "
    "Blue is tissue that joins it and looks like what surrounded it in training. The model learnt "
    "both from slide labels alone: it marks whatever goes with the label."
)
_MARKER_CAVEAT = (
    "Red is the tissue that argues most for the predicted class, and need not be tumour. Blue is "
    "tissue that joins it and looks like what surrounded it in training. The model learnt both "
    "from slide labels alone: it marks whatever goes with the label."
)


class PgcidlV3(SlideModel):
    """PG-CIDL with a linear score for each tile, whose soft maximum is the slide's logit.

    With scores s = Wz + b for the K classes of lesion, logit = log(mean of exp(β s)) / β, and 0 for
    the normal class. That mean is a sum over the three groups, and a group's weight is its part.
    docs/method.md gives the reasons, and the differences from the paper.
    """

    Options = PgcidlOptions
    options: PgcidlOptions
    traits = Traits(
        citation=CITATION,
        fitting="Its penalty and threshold were set by inner folds of the training slides.",
        map_fitting=" So was its map.",
        score_name="Log-odds of {label}",
        map_caveat=_TUMOUR_CAVEAT,
        scores_tiles_alone=True,
        needs_classes=True,
        cross_validates=True,
    )

    def __init__(self, task: Task, options: PgcidlOptions) -> None:
        super().__init__(task, options)
        if task.is_outlined:
            self.traits = replace(self.traits, map_caveat=OUTLINED_CAVEAT)
        elif task.normal_class is None:
            self.traits = replace(self.traits, map_caveat=_MARKER_CAVEAT)
        layout = Layout.of(task)
        scored = layout.lesions.stop
        self.weight = nn.Parameter(torch.randn(scored, task.in_features) * 1e-3)
        self.bias = nn.Parameter(torch.zeros(scored))
        marks = layout.marks.stop
        self.microenvironment = nn.Buffer(torch.zeros(marks, task.in_features))
        self.microenvironment_offsets = nn.Buffer(-torch.ones(marks))
        self.smooths = nn.Buffer(torch.tensor(options.smoothing == "on"))
        self.sharpness = nn.Buffer(torch.ones(scored))
        self.normal = nn.Buffer(torch.zeros(marks))
        self.edge_height = nn.Buffer(torch.tensor(EDGE_HEIGHT))
        self.is_taught = nn.Buffer(torch.tensor(0.0))

    @torch.no_grad()
    def fit(self, training: Training) -> Tensor:
        state, out_of_fold = Fitting(training, self.task, self.options).fit()
        self.load_state_dict(self.state_dict() | state)
        return out_of_fold

    @staticmethod
    def fitting_bytes(task: Task, bags: Sequence[int]) -> int:
        most = sample_size(task, bags)
        vectors = sum(min(tiles, most) for tiles in bags)
        return 4 * task.in_features * (vectors + 3 * task.in_features)

    def forward(self, features: Tensor, cells: Tensor | None = None) -> ScoredOutput:
        return self.output(Bag(features, cells))

    def output(self, bag: Bag) -> ScoredOutput:
        self.check_bag(bag.stored)
        stored = bag.stored.to(torch.promote_types(bag.stored.dtype, torch.float32))
        slide = self._scored(replace(bag, stored=stored), bag.cells)
        with torch.autocast(stored.device.type, enabled=False):
            vector = slide.odds_shares().mean(1).to(stored.dtype) @ stored
        return self._output(slide, bag.scaled(vector))

    def logits(self, bags: Sequence[Bag]) -> Tensor:
        logits = torch.stack([self._read(bag).logits for bag in bags])
        return self.task.by_class(logits).to(self.weight.dtype)

    def combine(self, outputs: Sequence[ScoredOutput]) -> ScoredOutput:
        folds = [fold for output in outputs for fold in output.slide.folds]
        return self._output(replace(outputs[0].slide, folds=folds), outputs[0].vector)

    def mapped(self, output: ScoredOutput, answer: int) -> ScoredOutput:
        if answer == int(output.logits.argmax()):
            return output
        return replace(output, grouping=output.slide.grouping(answer))

    def uses_positions(self) -> bool:
        return bool(self.smooths)

    def cell_rows(self) -> CellRows:
        """The rows in the order of their `Layout`."""
        return CellRows(
            torch.cat([self.weight, self.microenvironment]),
            torch.cat([self.bias, self.microenvironment_offsets]),
        )

    @torch.no_grad()
    def map_targets(self, bag: Bag, label: int, rows: Tensor, cells: Tensor) -> Tensor:
        """The label corrects the map's chances: a slide that lacks a mark has none of it."""
        slide = self._read(bag)
        marks, microenvironment = self._map_odds(cells, _CONTEXT_CELLS).chunk(2, -1)
        # A tile's own score may have been smoothed, and the cells only divide it.
        scores = marks - marks.mean((1, 2), keepdim=True) + slide.marks[rows, None, None]
        normal = slide.settings.normal
        peaks = torch.maximum(slide.marks.amax(0), normal + 1)
        edges = tumour_edge(peaks, normal, _TARGET_HEIGHT)
        chances = (_TARGET_STEEPNESS * (scores - edges)).sigmoid()
        has = has_marks(torch.tensor([label], device=cells.device), self.task)
        return torch.cat([(chances * has).to(marks), microenvironment.sigmoid()], -1)

    def map_loss(self, cells: Tensor, targets: Tensor) -> Tensor:
        odds = self._map_odds(cells, _CONTEXT_CELLS)
        losses = functional.binary_cross_entropy_with_logits(odds, targets, reduction="none")
        marks, microenvironment = losses.chunk(2, -1)
        return marks.mean() + _MICROENVIRONMENT_WEIGHT * microenvironment.mean()

    def outline_loss(self, cells: Tensor, shares: Tensor) -> Tensor:
        """The mean cross-entropy of the marked cells."""
        tumour_odds, microenvironment_odds = self._map_odds(cells, 3).unbind(-1)
        tumour, microenvironment, background = shares.unbind(-1)
        total = _cross_entropy(tumour_odds, tumour, microenvironment + background)
        if self.is_taught:
            found = _cross_entropy(microenvironment_odds, microenvironment, background)
            total = total + _MICROENVIRONMENT_WEIGHT * found
        return total / shares.sum().clamp(min=1)

    @torch.no_grad()
    def remeasure(self, bags: LabelledBags, balanced: bool) -> None:
        """Find the threshold again, and the usual score of tissue without each mark."""
        pooled = []
        means = []
        found = []
        for bag, label in bags:
            slide = self._read(bag)
            pooled.append(slide.pooled)
            means.append(slide.marks.mean(0))
            found.append(label)
        labels = torch.tensor(found, device=self.normal.device)
        lacks = ~has_marks(labels, self.task)
        usual = (torch.stack(means) * lacks).sum(0) / lacks.sum(0)
        usual = usual.where(lacks.any(0), self.normal)
        gain, biases = _corrected_decision(torch.stack(pooled), labels, self.task, balanced)
        self.weight.mul_(gain)
        self.bias.copy_(gain * self.bias + biases)
        self.sharpness.div_(gain)
        self.normal.copy_(gain * usual + biases[: len(usual)])

    def take_learnt_edge(self) -> None:
        self.normal.zero_()
        self.edge_height.zero_()

    def _map_odds(self, cells: Tensor, side: int) -> Tensor:
        """The log-odds of each mark, and then of its surroundings: (B, n, n, 2M).

        Each is the mean over a square of this `side` around the cell, within its tile.
        """
        marks = Layout.of(self.task).marks
        around = functional.linear(cells, self.microenvironment, self.microenvironment_offsets)
        scores = functional.linear(cells, self.weight[marks], self.bias[marks])
        planes = torch.cat([scores, _MICROENVIRONMENT_GAIN * around], -1).movedim(3, 1)
        means = functional.avg_pool2d(planes, side, 1, side // 2, count_include_pad=False)
        return means.movedim(1, 3)

    def _read(self, bag: Bag) -> SlideScores:
        return self._scored(bag, bag.cells if self.smooths else None)

    def _scored(self, bag: Bag, cells: Tensor | None) -> SlideScores:
        rows = self.cell_rows()
        with torch.autocast(bag.stored.device.type, enabled=False):
            values = project([bag], rows.rows)
        settings = Settings(self.sharpness, self.normal, self.edge_height, self.is_taught)
        fold = FoldScores(values, rows.offsets, bool(self.smooths), settings)
        return SlideScores([fold], grid_of(cells, values.dtype), self.task)

    def _output(self, slide: SlideScores, vector: Tensor) -> ScoredOutput:
        logits = self.task.by_class(slide.logits).to(vector.dtype)
        return ScoredOutput(
            logits=logits,
            vector=vector,
            scores=slide.heatmaps().to(vector.dtype),
            bias=torch.zeros_like(logits),
            contributions=self.task.by_class(slide.contributions()).to(vector.dtype),
            grouping=slide.grouping(int(logits.argmax())),
            slide=slide,
        )


def _corrected_decision(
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
