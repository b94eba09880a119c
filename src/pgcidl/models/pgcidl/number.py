"""PG-CIDL for a risk or a number: ridge regression on the slides' partly whitened means."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.models.abilities import CellRows
from pgcidl.models.bag import Bag
from pgcidl.models.contract import (
    Grouping,
    NoOptions,
    Pooling,
    Progress,
    SlideModel,
    SlideOutput,
    Task,
    Training,
    Traits,
)
from pgcidl.models.minimising import minimised
from pgcidl.models.pgcidl import CITATION
from pgcidl.models.pgcidl.evidence import KNEE
from pgcidl.models.training_set import Origin, folds_by_patient, folds_by_site

RAISES, LOWERS, NEUTRAL = range(3)
NEUTRAL_SDS = 0.5  # this makes the three groups about equally large in the training slides
_FOLDS_BY_PATIENT = 10
_SAMPLED_TILES = 200  # of a slide, which are enough for the whitening
# From almost none to one that leaves almost nothing, as multiples of the inputs' mean variance.
_PENALTIES = 3.0 ** torch.arange(-5, 6, dtype=torch.float64)


@dataclass(frozen=True, kw_only=True)
class NumberOutput(SlideOutput):
    """An output with each tile's `evidence` (N,), and its `spread` over the training tiles."""

    evidence: Tensor
    spread: Tensor


class PgcidlNumber(SlideModel):
    """PG-CIDL for one number: the mean of the tiles' linear evidence, under the same metric.

    No class is normal here, so the groups are the tiles that raise the number, those that lower it,
    and the neutral ones, each against the average training tile.
    """

    traits = Traits(
        citation=CITATION,
        fitting="It was a ridge model, with a penalty set by inner folds of the training slides.",
        score_name="Raises (+) or lowers (−) the {label}; average tissue scores 0",
        map_caveat=(
            "Red tissue raises the answer and blue tissue lowers it, against the average training "
            "tile. The model learnt this from slide labels alone: it marks whatever goes with them."
        ),
        scores_tiles_alone=True,
        cross_validates=True,
    )

    def __init__(self, task: Task, options: NoOptions) -> None:
        super().__init__(task, options)
        self.weight = nn.Parameter(torch.randn(task.in_features) * 1e-3)
        self.bias = nn.Parameter(torch.zeros(1))
        self.whitening = nn.Buffer(torch.eye(task.in_features))
        self.spread = nn.Buffer(torch.tensor(1.0))
        self.penalty = nn.Buffer(torch.tensor(0.0))

    @staticmethod
    def fitting_bytes(task: Task, bags: Sequence[int]) -> int:
        return 8 * task.in_features * 3 * (len(bags) + task.in_features)

    def forward(self, features: Tensor, cells: Tensor | None = None) -> NumberOutput:
        self.check_bag(features)
        features = features.to(torch.promote_types(features.dtype, torch.float32))
        with torch.autocast(features.device.type, enabled=False):
            evidence = features @ (self.weight @ self.whitening)
        return _output(evidence, self.spread, self.bias, features.mean(0))

    def combine(self, outputs: Sequence[NumberOutput]) -> SlideOutput:
        """Average the evidence and group once, so that each tile's group has its sign."""

        def mean(name: str) -> Tensor:
            return torch.stack([getattr(output, name) for output in outputs]).mean(0)

        return _output(mean("evidence"), mean("spread"), mean("bias"), mean("vector"))

    def logits(self, bags: Sequence[Bag]) -> Tensor:
        with torch.autocast(self.weight.device.type, enabled=False):
            means = torch.stack([bag.mean for bag in bags])
            return self.bias + means @ (self.weight @ self.whitening)[:, None]

    def cell_rows(self) -> CellRows:
        return CellRows(
            (self.weight @ self.whitening / self.spread)[None], torch.zeros_like(self.bias)
        )

    def loss(self, bags: Sequence[Bag], labels: Tensor, progress: Progress) -> Tensor:
        return super().loss(bags, labels, progress) + self.penalty * self.weight.square().sum() / 2

    @torch.no_grad()
    def fit(self, training: Training) -> Tensor:
        """Fit the whitening matrix, and then the weights to the bags' means."""
        means = []
        labels = []
        origins = []
        products = torch.zeros_like(self.whitening, dtype=torch.float64)
        count = 0
        for number, (bag, label) in enumerate(training.bags()):
            tiles = bag.scaled(bag.stored[:: 1 + bag.tiles // _SAMPLED_TILES])
            products += tiles.T @ tiles
            count += len(tiles)
            means.append(bag.mean)
            labels.append(label)
            origins.append(bag.origin or Origin(str(number)))
        moment = products / count
        whitening = partial_whitening(moment)
        classes = [0] * len(origins)
        by_patient = folds_by_patient(origins, classes, _FOLDS_BY_PATIENT)
        folds = torch.tensor(folds_by_site(origins, classes) or by_patient, device=moment.device)
        inputs = torch.stack(means).double() @ whitening
        assert self.task.number_losses
        ridge = fit_ridge(inputs, inputs.new_tensor(labels), folds, self.task.number_losses)
        self.whitening.copy_(whitening)
        self.weight.copy_(ridge.weight)
        self.bias.copy_(ridge.bias)
        self.penalty.copy_(ridge.penalty)
        row = ridge.weight @ whitening
        self.spread.fill_(float(row @ moment @ row) ** 0.5 or 1.0)
        return ridge.out_of_fold[:, None]


def _output(evidence: Tensor, spread: Tensor, bias: Tensor, vector: Tensor) -> NumberOutput:
    scores = evidence / spread
    parts = evidence[:, None] / len(evidence)
    factors = torch.where(scores > 0, RAISES, LOWERS).where(scores.abs() > NEUTRAL_SDS, NEUTRAL)
    effects = parts[:, 0] @ functional.one_hot(factors, 3).to(parts.dtype)
    return NumberOutput(
        logits=bias + parts.sum(0),
        vector=vector,
        scores=scores[:, None],
        bias=bias,
        contributions=parts,
        grouping=Grouping(factors, effects, functional.normalize(effects.abs(), 1, 0), parts[:, 0]),
        pooling=Pooling(torch.zeros_like(parts), evidence[:, None], bias),
        evidence=evidence,
        spread=spread,
    )


class Ridge(NamedTuple):
    """A fit. `out_of_fold` (n,) has each input's value by the copy that never learnt from it."""

    weight: Tensor
    bias: Tensor
    penalty: Tensor
    out_of_fold: Tensor


def fit_ridge(
    inputs: Tensor, labels: Tensor, folds: Tensor, losses: Callable[[Tensor, Tensor], Tensor]
) -> Ridge:
    """Minimise the mean loss of `inputs` (n, D), plus a penalty times half the squared weights.

    Each penalty is also tried without each of the `folds` (n,), all in one optimisation. The fits
    are averaged by their likelihood on the folds left out, which is steadier than taking the best.
    """
    inputs = inputs.double()
    labels = labels.double()
    centre = inputs.mean(0)
    left, sizes, axes = torch.linalg.svd(inputs - centre, full_matrices=False)
    variances = sizes.square() / len(inputs)
    rotated = left * sizes
    penalties = _PENALTIES.to(inputs.device) * variances.sum().clamp(min=1e-12) / inputs.shape[1]
    # In these units every direction has about the same curvature, so a few steps are enough.
    units = (variances + penalties[:, None, None]).rsqrt()
    copies = torch.arange(int(folds.max()) + 2, device=folds.device)  # the last learns from all
    learns = (folds != copies[:, None]).double()
    shares = learns / learns.sum(1, keepdim=True).clamp(min=1)

    def outputs(values: Tensor) -> Tensor:
        return values[..., :1] + (values[..., 1:] * units) @ rotated.T

    def cost(values: Tensor) -> Tensor:
        lengths = (values[..., 1:] * units).square().sum(2)
        return (losses(outputs(values), labels) * shares).sum(2) + penalties[:, None] * lengths / 2

    found = minimised(cost, inputs.new_zeros(len(penalties), len(copies), 1 + len(sizes)))
    held_out = (outputs(found) * (1 - learns)).sum(1)
    credit = (-losses(held_out, labels).sum(1)).softmax(0)
    weight = credit @ (found[:, -1, 1:] * units[:, 0]) @ axes
    bias = credit @ found[:, -1, 0] - weight @ centre
    return Ridge(weight, bias, (credit @ penalties.log()).exp(), credit @ held_out)


def partial_whitening(moment: Tensor) -> Tensor:
    """The matrix (I + Σ / knee)^-½, (D, D), from the tiles' second `moment` Σ.

    It damps stain and tissue type, which vary more than lesions do. Full whitening would
    enlarge the faint directions, which a few slides cannot pin down.
    """
    variances, axes = torch.linalg.eigh(moment)
    return (axes * (1 + variances / KNEE).rsqrt()) @ axes.T
