"""PG-CIDL for a risk or a number."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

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
from pgcidl.models.pgcidl.ridge import fit_ridge
from pgcidl.models.pgcidl.whitening import partial_whitening, sampled_tiles, second_moment

RAISES, LOWERS, NEUTRAL = range(3)
NEUTRAL_SDS = 0.5  # this makes the three groups about equally large in the training slides
_INNER_FOLDS = 10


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
        citation="based on PG-CIDL; Li, Bozorgtabar, Ping, Huang and Qin",
        score_name="Raises (+) or lowers (−) the {label}; average tissue scores 0",
        map_caveat=(
            "Red tissue raises the answer and blue tissue lowers it, against the average training "
            "tile. The model learnt this from slide labels alone: it marks whatever goes with them."
        ),
        scores_tiles_alone=True,
    )
    whitening: Tensor
    spread: Tensor
    penalty: Tensor

    def __init__(self, task: Task, options: NoOptions) -> None:
        super().__init__(task, options)
        self.weight = nn.Parameter(torch.randn(task.in_features) * 1e-3)
        self.bias = nn.Parameter(torch.zeros(1))
        self.register_buffer("whitening", torch.eye(task.in_features))
        self.register_buffer("spread", torch.tensor(1.0))
        self.register_buffer("penalty", torch.tensor(0.0))

    @staticmethod
    def fitting_bytes(task: Task, bags: Sequence[int]) -> int:
        return 8 * task.in_features * 3 * (len(bags) + task.in_features)

    def forward(self, features: Tensor, cells: Tensor | None = None) -> NumberOutput:
        self.check_bag(features)
        features = features.to(torch.promote_types(features.dtype, torch.float32))
        with torch.autocast(features.device.type, enabled=False):
            evidence = features @ (self.weight @ self.whitening)
        return _output(evidence, self.spread, self.bias, features.mean(0))

    def combine(self, outputs: Sequence[Any]) -> SlideOutput:
        """Average the evidence and group once, so that each tile's group has its sign."""
        names = "evidence", "spread", "bias", "vector"
        return _output(*(torch.stack([getattr(o, n) for o in outputs]).mean(0) for n in names))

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
    def fit(self, training: Training) -> None:
        """Fit the whitening matrix, and then the weights to the bags' means."""
        means, labels, patients = [], [], []

        def samples() -> Iterable[Tensor]:
            for number, (bag, label) in enumerate(training.bags()):
                yield sampled_tiles(bag)
                means.append(bag.mean)
                labels.append(label)
                patients.append(bag.origin.patient if bag.origin else number)

        moment = second_moment(samples())
        whitening = partial_whitening(moment)
        fold_of = {patient: n % _INNER_FOLDS for n, patient in enumerate(dict.fromkeys(patients))}
        folds = torch.tensor([fold_of[patient] for patient in patients], device=moment.device)
        inputs = torch.stack(means).double() @ whitening
        assert self.task.number_losses
        ridge = fit_ridge(inputs, inputs.new_tensor(labels), folds, self.task.number_losses)
        self.whitening.copy_(whitening)
        self.weight.copy_(ridge.weight)
        self.bias.copy_(ridge.bias)
        self.penalty.copy_(ridge.penalty)
        row = ridge.weight @ whitening
        self.spread.fill_(float(row @ moment @ row) ** 0.5 or 1.0)


def _output(evidence: Tensor, spread: Tensor, bias: Tensor, vector: Tensor) -> NumberOutput:
    scores, parts = evidence / spread, evidence[:, None] / len(evidence)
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
