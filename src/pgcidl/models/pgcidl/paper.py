"""PG-CIDL as published."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pgcidl.models.bag import Bag
from pgcidl.models.contract import Grouping, Progress, Recipe, SlideModel, SlideOutput, Task, Traits
from pgcidl.models.options import at_least_one, checked, non_negative, one_of, require
from pgcidl.models.pgcidl import effects, grouping
from pgcidl.models.pgcidl.effects import DIVERGENCES
from pgcidl.models.pgcidl.grouping import GROUPS, group_sums

_FIXED_WEIGHTS = 0.6, 0.3, 0.1


@dataclass(frozen=True, kw_only=True)
class PaperOutput(SlideOutput):
    """An output with `separation`, d_W(mean of the tumour group, mean of all other tiles)."""

    separation: Tensor


class PaperPgcidl(SlideModel):
    """PG-CIDL as published: groups the tiles, and weights each group by its effect on the output.

    Li, Bozorgtabar, Ping, Huang and Qin, "Positive Semi-definite Latent Factor
    Grouping-Boosted Cluster-reasoning Instance Disentangled Learning for WSI Representation".

    1. Group the tiles by k-means under d_W(a, b) = ‖A(a − b)‖.
    2. D_k = KL(f(mean of all z) ‖ f(mean of the z outside group k)), and w_k = D_k / Σ D.
    3. Predict f((1/N) Σ_k w_k Σ_{i∈k} z_i), with the same linear layer f.

    The loss is cross-entropy − γ · separation. docs/method.md lists the choices that the paper
    leaves open, and where training departs from it.
    """

    @dataclass(frozen=True)
    class Options:
        grouping: str = one_of("learned", "euclidean", default="learned")
        rank: int = at_least_one(64)
        effect: str = checked("kl", DIVERGENCES.__contains__, f"one of {', '.join(DIVERGENCES)}")
        weighting: str = one_of("effect", "fixed", default="effect")
        fixed_weights: tuple[float, ...] = _FIXED_WEIGHTS
        gamma: float = non_negative(0.1)

        def __post_init__(self) -> None:
            weights = self.fixed_weights
            falls = len(weights) == GROUPS and math.inf > weights[0] >= weights[1] >= weights[2] > 0
            wanted = "three positive numbers in falling order, such as 0.6,0.3,0.1"
            require(falls, "fixed_weights", wanted)
            is_consistent = self.weighting == "fixed" or weights == _FIXED_WEIGHTS
            require(is_consistent, "weighting", "fixed for fixed_weights to be used")

    options: Options
    traits = Traits(
        citation="based on PG-CIDL; Li, Bozorgtabar, Ping, Huang and Qin",
        map_caveat=(
            "Red here is the group of tiles whose removal changes the prediction most. Every "
            "slide has such a group, a normal slide too, and a large group is favoured whatever it "
            "holds. The map shows how this model decided; it is not an outline of the lesion."
        ),
        needs_classes=True,
        end_to_end_recipes=("paper", "warm"),
    )
    recipe = Recipe(
        epochs=10,
        optimiser=torch.optim.AdamW,
        learning_rate=2e-3,
        optimiser_name="AdamW",
        schedule=lambda progress: 1 - progress.done,
        max_gradient_norm=5.0,
    )

    def __init__(self, task: Task, options: Options) -> None:
        super().__init__(task, options)
        width, learned = task.in_features, options.grouping == "learned"
        self.classifier = nn.Linear(width, task.classes)
        rank = max(1, min(options.rank, width - 1))
        self.metric = grouping.LearnedMetric(width, rank) if learned else grouping.euclidean_metric

    def forward(self, features: Tensor, cells: Tensor | None = None) -> PaperOutput:
        self.check_bag(features)
        # Effects are small differences of probabilities, which half precision would round away.
        with torch.autocast(features.device.type, enabled=False):
            return self._reason(features.to(torch.promote_types(features.dtype, torch.float32)))

    def _reason(self, features: Tensor) -> PaperOutput:
        with torch.no_grad():
            groups = grouping.k_means(self.metric(features))
        sums, counts = (total.double() for total in group_sums(features, groups))
        effect = self._effects(sums, counts)
        order = effects.by_falling_effect(effect, counts > 0)
        # From here on, row k belongs to factor k.
        sums, counts, effect = sums[order], counts[order], effect[order]
        factors = order.argsort()[groups]
        weights = self._weights(effect, counts > 0)
        vector = weights @ sums / len(features)

        dtype = features.dtype
        scores = features @ self.classifier.weight.to(dtype).T
        return PaperOutput(
            logits=self._logits(vector).to(dtype),
            vector=vector.to(dtype),
            scores=scores,
            bias=self.classifier.bias,
            contributions=scores * (weights[factors, None] / len(features)).to(dtype),
            grouping=Grouping(factors, effect, weights),
            separation=self._separation(sums, counts).to(dtype),
        )

    def _logits(self, vectors: Tensor) -> Tensor:
        return vectors @ self.classifier.weight.double().T + self.classifier.bias.double()

    def _effects(self, sums: Tensor, counts: Tensor) -> Tensor:
        whole = self._logits(sums.sum(0) / counts.sum()).log_softmax(-1)
        without = self._logits(effects.leave_one_out_means(sums, counts)).log_softmax(-1)
        return DIVERGENCES[self.options.effect](whole, without).clamp(min=0) * (counts > 0)

    def _weights(self, effect: Tensor, occupied: Tensor) -> Tensor:
        if self.options.weighting == "fixed":
            effect = effect.new_tensor(self.options.fixed_weights) * occupied
        return effects.normalised(effect, occupied)

    def _separation(self, sums: Tensor, counts: Tensor) -> Tensor:
        gap = sums[0] / counts[0] - effects.leave_one_out_means(sums, counts)[0]
        has_other_tiles = counts[1] > 0
        return self.metric(gap).norm() * has_other_tiles

    def loss(self, bags: Sequence[Bag], labels: Tensor, progress: Progress) -> Tensor:
        outputs = [self(bag.features) for bag in bags]
        logits = torch.stack([output.logits for output in outputs])
        separation = torch.stack([output.separation for output in outputs]).mean()
        return self.task.loss(logits, labels) - self.options.gamma * separation
