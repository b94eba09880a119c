"""Attention-challenging multiple instance learning."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.models.baselines.base import Baseline, cosine
from pgcidl.models.baselines.layers import HEADS, Gate, pooled_values, query_products
from pgcidl.models.contract import Progress, Recipe, SlideOutput, Task
from pgcidl.models.options import at_least_one, checked


class _Acmil(Baseline):
    """The options, masking and loss that both forms of ACMIL share."""

    @dataclass(frozen=True)
    class Options:
        branches: int = at_least_one(5)
        top: int = at_least_one(10)
        masked: float = checked(0.6, lambda share: 0 <= share < 1, "from 0 to below 1")

    options: Options
    traits = replace(Baseline.traits, citation="Zhang et al. 2024")
    recipe = Recipe(
        epochs=50,
        optimiser=partial(torch.optim.AdamW, weight_decay=1e-5, fused=True),
        learning_rate=1e-4,
        optimiser_name="AdamW",
        schedule=lambda progress: cosine(progress.done),
        criterion=("auc", "weighted_f1"),
    )

    def __init__(self, task: Task, options: Options) -> None:
        super().__init__(task, options)
        given = task.in_features
        self.width = 128 if given == 384 else HEADS * math.ceil(given / 2 / HEADS)
        self.embed = nn.Sequential(nn.Linear(given, self.width, bias=False), nn.ReLU())
        self.branch_classifiers = nn.ModuleList(
            nn.Linear(self.width, task.classes) for _ in range(options.branches)
        )
        self.classifier = nn.Linear(self.width, task.classes)

    @abstractmethod
    def branched(self, hidden: Tensor) -> tuple[SlideOutput, Tensor, Tensor]:
        """The output, and each branch's vector (J, w) and attention (heads, J, N)."""

    def read(self, features: Tensor) -> SlideOutput:
        return self.branched(self.embed(features))[0]

    def challenged(self, scores: Tensor) -> Tensor:
        """Softmax over the tiles (..., N). Training hides some of each row's highest scores."""
        if self.training:
            top = scores.topk(min(self.options.top, scores.shape[-1])).indices
            count = int(self.options.masked * top.shape[-1])
            drawn = torch.rand(top.shape, device=top.device).topk(count).indices
            scores = scores.scatter(-1, top.gather(-1, drawn), torch.finfo(scores.dtype).min)
        return scores.softmax(-1)

    def slide_loss(self, features: Tensor, label: Tensor, progress: Progress) -> Tensor:
        output, vectors, attention = self.branched(self.embed(features))
        loss = self.task_loss(output.logits, label)
        branches = self.options.branches
        if branches == 1:
            return loss
        pairs = zip(self.branch_classifiers, vectors, strict=True)
        logits = torch.stack([classifier(vector) for classifier, vector in pairs])
        directions = functional.normalize(attention, dim=-1)
        likeness = (directions @ directions.mT).mean(0).triu(1).sum() / math.comb(branches, 2)
        return loss + self.task_loss(logits, label) + likeness


class AcmilGated(_Acmil):
    """ACMIL: several attention branches, trained not to rely on a few tiles.

    Zhang, Li, Sun, Zheng, Zhu and Yang, "Attention-Challenging Multiple Instance Learning for
    Whole Slide Image Classification", ECCV 2024.

    Five gated attention branches must each classify the slide, and differ from each other. In
    training, 6 of each branch's 10 most attended tiles are hidden. Their mean attention predicts.

    Departures: a feature width that the source lacks is halved, up to a multiple of 8, and the F1
    that helps to choose the epoch is weighted by class.
    """

    def __init__(self, task: Task, options: _Acmil.Options) -> None:
        super().__init__(task, options)
        self.attend = Gate(self.width, 128, options.branches)

    def branched(self, hidden: Tensor) -> tuple[SlideOutput, Tensor, Tensor]:
        attention = self.challenged(self.attend(hidden).T)
        vectors = attention @ hidden
        vector = vectors.mean(0)
        mean = attention.mean(0)
        parts = mean[:, None] * (hidden @ self.classifier.weight.T)
        output = SlideOutput(self.classifier(vector), vector, mean, self.classifier.bias, parts)
        return output, vectors, attention[None]


class _Readout(nn.Module):
    """Pools tiles (N, w) by multi-head attention (heads, N) into one vector (w,)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.value = nn.Linear(width, width)
        self.out = nn.Sequential(
            nn.Linear(width, width), nn.Dropout(0.1), nn.LayerNorm(width, eps=1e-6)
        )

    def forward(self, attention: Tensor, hidden: Tensor) -> Tensor:
        return self.out(pooled_values(attention, self.value, hidden))


class _Question(nn.Module):
    """The tiles' attention logits for a learnt query: (N, w) -> (heads, N)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.token = nn.Parameter(1e-6 * torch.randn(width))
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        products = query_products(self.query(self.token), self.key, hidden)
        return products / math.sqrt(len(self.token) / HEADS)


class AcmilMultiHead(_Acmil):
    """ACMIL (Zhang et al., ECCV 2024) with a learnt query and 8 heads in each branch.

    Departures: those of `AcmilGated`, whose branches and masking it takes, as the source gives
    none for this form. The heatmap is also averaged over the heads.
    """

    def __init__(self, task: Task, options: _Acmil.Options) -> None:
        super().__init__(task, options)
        self.questions = nn.ModuleList(_Question(self.width) for _ in range(options.branches))
        self.readouts = nn.ModuleList(_Readout(self.width) for _ in range(options.branches))
        self.readout = _Readout(self.width)

    def branched(self, hidden: Tensor) -> tuple[SlideOutput, Tensor, Tensor]:
        attention = self.challenged(torch.stack([ask(hidden) for ask in self.questions], 1))
        vector = self.readout(attention.mean(1), hidden)
        branches = [readout(attention[:, n], hidden) for n, readout in enumerate(self.readouts)]
        output = SlideOutput(self.classifier(vector), vector, attention.mean((0, 1)))
        return output, torch.stack(branches), attention
