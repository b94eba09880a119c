"""`pgcidl-v3`: PG-CIDL in which one set of scores gives the answer and the map."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.models.abilities import CellRows
from pgcidl.models.bag import Bag, project
from pgcidl.models.contract import LabelledBags, SlideModel, Task, Training, Traits
from pgcidl.models.pgcidl import CITATION, tuning
from pgcidl.models.pgcidl.fitting import Fitting, PgcidlOptions, sample_size
from pgcidl.models.pgcidl.scores import (
    EDGE_HEIGHT,
    FoldScores,
    Layout,
    ScoredOutput,
    Settings,
    SlideScores,
    has_marks,
)
from pgcidl.models.pgcidl.smoothing import grid_of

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
_OUTLINED_CAVEAT = (
    "The model learnt its map from the slides' labels and from the outlines that it was given. "
    "Tissue of a kind that those did not cover may get the wrong colour."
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
        fitting="Its penalty, threshold and map were set by inner folds of the training slides.",
        score_name="Log-odds of {label}",
        map_caveat=_TUMOUR_CAVEAT,
        scores_tiles_alone=True,
        needs_classes=True,
        cross_validates=True,
    )
    microenvironment: Tensor
    microenvironment_offsets: Tensor
    smooths: Tensor
    sharpness: Tensor
    normal: Tensor
    edge_height: Tensor
    is_taught: Tensor

    def __init__(self, task: Task, options: PgcidlOptions) -> None:
        super().__init__(task, options)
        if task.is_outlined:
            self.traits = replace(self.traits, map_caveat=_OUTLINED_CAVEAT)
        elif task.normal_class is None:
            self.traits = replace(self.traits, map_caveat=_MARKER_CAVEAT)
        layout = Layout.of(task)
        scored = layout.lesions.stop
        self.weight = nn.Parameter(torch.randn(scored, task.in_features) * 1e-3)
        self.bias = nn.Parameter(torch.zeros(scored))
        marks = layout.marks.stop
        self.register_buffer("microenvironment", torch.zeros(marks, task.in_features))
        self.register_buffer("microenvironment_offsets", -torch.ones(marks))
        self.register_buffer("smooths", torch.tensor(options.smoothing == "on"))
        self.register_buffer("sharpness", torch.ones(scored))
        self.register_buffer("normal", torch.zeros(marks))
        self.register_buffer("edge_height", torch.tensor(EDGE_HEIGHT))
        self.register_buffer("is_taught", torch.tensor(0.0))

    @torch.no_grad()
    def fit(self, training: Training) -> Tensor:
        fitted = Fitting(training, self.task, self.options).fit()
        scored = len(self.weight)
        self.weight.copy_(fitted.rows[:scored])
        self.bias.copy_(fitted.offsets[:scored])
        self.microenvironment.copy_(fitted.rows[scored:])
        self.microenvironment_offsets.copy_(fitted.offsets[scored:])
        self.smooths.fill_(fitted.smooths)
        for buffer, value in zip(self._settings, fitted.settings, strict=True):
            buffer.copy_(value)
        return fitted.out_of_fold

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
        return self._output(slide, replace(bag, stored=vector).features)

    def logits(self, bags: Sequence[Bag]) -> Tensor:
        logits = torch.stack([self._read(bag).logits for bag in bags])
        return self.task.by_class(logits).to(self.weight.dtype)

    def combine(self, outputs: Sequence[ScoredOutput]) -> ScoredOutput:
        return self._output(_together(outputs), outputs[0].vector)

    def mapped(self, output: ScoredOutput, answer: int) -> ScoredOutput:
        if answer == int(output.logits.argmax()):
            return output
        return replace(output, grouping=output.slide.grouping(answer))

    def uses_positions(self) -> bool:
        return bool(self.smooths)

    def logits_of_parts(self, outputs: Sequence[ScoredOutput], kept: Tensor) -> Tensor | None:
        slide = _together(outputs)
        is_smoothed = any(fold.smooths for fold in slide.folds)
        if is_smoothed and slide.grid and slide.grid.has_shared_cells:
            return None
        return slide.logits_of_parts(kept)

    def cell_rows(self) -> CellRows:
        """The rows in the order of their `Layout`."""
        return CellRows(
            torch.cat([self.weight, self.microenvironment]),
            torch.cat([self.bias, self.microenvironment_offsets]),
        )

    @torch.no_grad()
    def map_targets(self, bag: Bag, label: int, rows: Tensor, cells: Tensor) -> Tensor:
        return tuning.held_map(self._read(bag), label, rows, self._map_odds(cells))

    def map_loss(self, cells: Tensor, targets: Tensor) -> Tensor:
        return tuning.loss_to_map(self._map_odds(cells), targets)

    def outline_loss(self, cells: Tensor, shares: Tensor) -> Tensor:
        return tuning.loss_to_outlines(self._map_odds(cells), shares, bool(self.is_taught))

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
        gain, biases = tuning.corrected_decision(torch.stack(pooled), labels, self.task, balanced)
        self.weight.mul_(gain)
        self.bias.copy_(gain * self.bias + biases)
        self.sharpness.div_(gain)
        self.normal.copy_(gain * usual + biases[: len(usual)])

    def take_learnt_edge(self) -> None:
        self.normal.zero_()
        self.edge_height.zero_()

    def _map_odds(self, cells: Tensor) -> Tensor:
        marks = Layout.of(self.task).marks
        around = functional.linear(cells, self.microenvironment, self.microenvironment_offsets)
        scores = functional.linear(cells, self.weight[marks], self.bias[marks])
        return torch.cat([scores, tuning.MICROENVIRONMENT_GAIN * around], -1)

    def _read(self, bag: Bag) -> SlideScores:
        return self._scored(bag, bag.cells if self.smooths else None)

    @property
    def _settings(self) -> Settings:
        return Settings(self.sharpness, self.normal, self.edge_height, self.is_taught)

    def _scored(self, bag: Bag, cells: Tensor | None) -> SlideScores:
        rows = self.cell_rows()
        with torch.autocast(bag.stored.device.type, enabled=False):
            values = project([bag], rows.rows)
        fold = FoldScores(values, rows.offsets, bool(self.smooths), self._settings)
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


def _together(outputs: Sequence[ScoredOutput]) -> SlideScores:
    folds = [fold for output in outputs for fold in output.slide.folds]
    return replace(outputs[0].slide, folds=folds)
