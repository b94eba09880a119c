"""Double-tier feature distillation."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pgcidl.models.baselines.base import Baseline, adam, drop_halfway
from pgcidl.models.baselines.layers import WIDTH, Gate
from pgcidl.models.contract import Progress, Recipe, SlideOutput, Task, Traits
from pgcidl.models.options import at_least_one, one_of


class _Tier(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.attend = Gate(WIDTH, 128)
        self.classifier = nn.Linear(WIDTH, classes)

    def forward(self, hidden: Tensor, groups: int = 1) -> tuple[Tensor, Tensor]:
        """Cut (N, 512) into groups, and pool each by attention: logits (G, C) and vectors."""
        scores = self.attend(hidden).T.tensor_split(groups, 1)
        vectors = torch.block_diag(*(group.softmax(1) for group in scores)) @ hidden
        return self.classifier(vectors), vectors

    @torch.no_grad()
    def log_odds(self, group: Tensor) -> Tensor:
        """Each tile's log-odds (N, C) within its group."""
        return _log_odds(self.attend(group).softmax(0) * (group @ self.classifier.weight.T))


class Dtfd(Baseline):
    """DTFD-MIL: attention pooling in two tiers, within random groups of tiles and then across them.

    Zhang, Meng, Zhao, Qiao, Yang, Coupland and Zheng, "DTFD-MIL: Double-Tier Feature
    Distillation Multiple Instance Learning for Histopathology Whole Slide Image Classification",
    CVPR 2022.

    A first attention tier classifies random groups of tiles, and distils each into its pooled
    vector or its extreme tiles. A second tier classifies the slide from those. Each tier's
    cross-entropy trains that tier alone.

    Departures: in evaluation the groups come from a fixed seed, and there are never more groups
    than tiles. With over two classes, tiles are ranked by the group's predicted class. The heatmap
    is the first tier's log-odds with the slide as one group.
    """

    @dataclass(frozen=True)
    class Options:
        groups: int = at_least_one(4)
        distil: str = one_of("afs", "maxs", "maxmins", default="afs")

    options: Options
    depends_on_order = True
    traits = Traits(citation="Zhang et al. 2022", score_name="Log-odds of {label}")
    recipe = Recipe(
        epochs=200,
        optimiser=adam(1e-4),
        learning_rate=1e-4,
        schedule=drop_halfway(0.2),
        max_gradient_norm=5.0,
        criterion=("auc",),
        chooses_from=0.8,
    )

    def __init__(self, task: Task, options: Options) -> None:
        super().__init__(task, options)
        self.embed = nn.Sequential(nn.Linear(task.in_features, WIDTH, bias=False), nn.ReLU())
        self.first = _Tier(task.classes)
        self.second = _Tier(task.classes)

    def read(self, features: Tensor) -> SlideOutput:
        hidden = self.embed(features)
        logits, vectors = self.second(self._groups(hidden)[1])
        return SlideOutput(logits[0], vectors[0], self.first.log_odds(hidden))

    def slide_loss(self, features: Tensor, label: Tensor, progress: Progress) -> Tensor:
        group_logits, distilled = self._groups(self.embed(features))
        first = self.task_loss(group_logits, label)
        return first + self.task_loss(self.second(distilled.detach())[0], label)

    def _groups(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Run the first tier on random groups: each group's logits, and all distilled vectors."""
        generator = None if self.training else torch.Generator().manual_seed(0)
        shuffled = hidden[torch.randperm(len(hidden), generator=generator)]
        logits, vectors = self.first(shuffled, min(self.options.groups, len(hidden)))
        if self.options.distil == "afs":
            return logits, vectors
        groups = shuffled.tensor_split(len(logits))
        return logits, torch.cat(list(map(self._extreme_tiles, groups, logits)))

    def _extreme_tiles(self, group: Tensor, logits: Tensor) -> Tensor:
        by_class = 1 - self.negative_class if len(logits) == 2 else int(logits.argmax())
        ranked = self.first.log_odds(group)[:, by_class].argsort()
        ends = [-1] if self.options.distil == "maxs" else [-1, 0]
        return group[ranked[ends]]

    def clip_groups(self) -> list[list[nn.Parameter]]:
        parts = self.embed, self.first.attend, self.first.classifier, self.second
        return [list(part.parameters()) for part in parts]


def _log_odds(logits: Tensor) -> Tensor:
    """Each class's log-odds, 0 at an even share. In float64, as they are tiny in a large bag."""
    if logits.shape[1] == 1:  # a number or a risk
        return logits
    log_shares = logits.double().log_softmax(1)
    log_rest = (-log_shares.expm1()).clamp(min=torch.finfo(torch.float64).tiny).log()
    return (log_shares - log_rest + math.log(logits.shape[1] - 1)).to(logits.dtype)
