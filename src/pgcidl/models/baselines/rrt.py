"""The re-embedded regional transformer."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.models.baselines.attention import HEADS, attention_pooling
from pgcidl.models.baselines.base import Baseline
from pgcidl.models.baselines.folding import filtered_along_rows, square_side
from pgcidl.models.baselines.optimising import adam, cosine_by_epoch
from pgcidl.models.contract import Recipe, SlideOutput, Task
from pgcidl.models.options import at_least_one, one_of, require

_WIDTH, _REGIONS_A_SIDE = 512, 8


class _SelfAttention(nn.Module):
    """Self-attention among tokens. With `taps`, each head's scores are filtered along queries."""

    def __init__(self, heads: int, taps: int | None = None) -> None:
        super().__init__()
        self.heads, self.qkv = heads, nn.Linear(_WIDTH, 3 * _WIDTH)
        self.position = nn.Conv1d(heads, heads, taps, groups=heads) if taps else None
        self.out = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Dropout(0.1))

    def forward(self, groups: Tensor) -> Tensor:
        """Attend within each group: (B, n, 512) -> the same."""
        return self.out(self._mixed(self.qkv(groups)))

    def in_regions(self, tokens: Tensor) -> Tensor:
        """Attend within the regions of (N, 512). Their padding is kept out of the linear maps."""
        regions = _regions(functional.linear(tokens, self.qkv.weight)) + self.qkv.bias
        return self.out(_unfolded(self._mixed(regions), len(tokens)))

    def alone(self, tokens: Tensor) -> Tensor:
        """Let each of (N, 512) attend only to itself, which leaves its value."""
        weight, bias = (weights[-_WIDTH:] for weights in self.qkv.parameters())
        return self.out(functional.linear(tokens, weight, bias))

    def _mixed(self, projected: Tensor) -> Tensor:
        queries, keys, values = projected.chunk(3, -1)
        if self.position:
            # Filtering the queries filters the scores, and the bias cancels in the softmax.
            taps, bias = self.position.parameters()
            queries = queries + filtered_along_rows(queries, taps[:, 0]) + 0 * bias.sum()
        by_head = (
            t.unflatten(-1, (self.heads, -1)).transpose(1, 2) for t in (queries, keys, values)
        )
        mixed = functional.scaled_dot_product_attention(*by_head)
        return mixed.transpose(1, 2).flatten(2)


class Rrt(Baseline):
    """RRT-MIL: self-attention within and across regions of tiles, followed by attention pooling.

    Tang, Zhou, Huang, Zhu, Zhang and Liu, "Feature Re-Embedding: Towards Foundation Model-Level
    Performance in Computational Pathology", CVPR 2024.

    The list of tiles is folded into 64 regions. Tiles attend to their own region, and then a few
    summaries of each region attend to the other regions'. Attention pooling follows.

    Departures: none in the network. Early stopping has the source's values for CAMELYON16.
    """

    @dataclass(frozen=True)
    class Options:
        taps: int = at_least_one(15)
        summaries: int = at_least_one(3)
        cross_heads: int = at_least_one(8)
        long_skip: str = one_of("on", "off", default="off")

        def __post_init__(self) -> None:
            require(self.taps % 2 == 1, "taps", "odd")
            require(_WIDTH % self.cross_heads == 0, "cross_heads", f"a divisor of {_WIDTH}")

    options: Options
    depends_on_order = True
    traits = replace(Baseline.traits, max_tiles=150_000)  # its time grows with the square
    recipe = Recipe(200, adam(1e-5), 2e-4, schedule=cosine_by_epoch(), patience=30, min_epochs=130)

    def __init__(self, task: Task, options: Options) -> None:
        super().__init__(task, options)
        self.embed = nn.Sequential(nn.Linear(task.in_features, _WIDTH), nn.ReLU(), nn.Dropout(0.25))
        self.region_norm, self.cross_norm, self.norm = (nn.LayerNorm(_WIDTH) for _ in range(3))
        self.within = _SelfAttention(HEADS, options.taps)
        self.across = _SelfAttention(options.cross_heads)
        bound = 1 / math.sqrt(options.summaries)
        self.summarise = nn.Parameter(
            torch.empty(_WIDTH, options.summaries).uniform_(-bound, bound)
        )
        self.attend = nn.Sequential(
            nn.Linear(_WIDTH, 128, bias=False), nn.Tanh(), nn.Linear(128, 1, bias=False)
        )
        self.classifier = nn.Linear(_WIDTH, task.classes)
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv1d):
                nn.init.xavier_normal_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def read(self, features: Tensor) -> SlideOutput:
        hidden = self._re_embedded(embedded := self.embed(features))
        hidden = self.norm(hidden + embedded if self.options.long_skip == "on" else hidden)
        return attention_pooling(hidden, self.attend(hidden), self.classifier, tiles_alone=False)

    def _re_embedded(self, embedded: Tensor) -> Tensor:
        normed = self.region_norm(embedded)
        if len(embedded) > _REGIONS_A_SIDE**2:
            hidden = embedded + self.within.in_regions(normed)
            return hidden + self._across_regions(hidden)
        # A region of one tile gets exactly 0 from the others.
        # Adam steps on a zero gradient, but not on none.
        layers = self.within.position, self.cross_norm, self.across
        idle = [weights for layer in layers if layer for weights in layer.parameters()]
        zero = 0 * torch.stack([weights.sum() for weights in (self.summarise, *idle)]).sum()
        return embedded + self.within.alone(normed) + zero

    def _across_regions(self, hidden: Tensor) -> Tensor:
        regions = _regions(self.cross_norm(hidden))
        scores = regions @ self.summarise
        summaries = scores.softmax(1).mT @ regions
        answers = self.across(summaries.transpose(0, 1)).transpose(0, 1)
        lowest, highest = scores.amin(1, keepdim=True), scores.amax(1, keepdim=True)
        shares = scores.softmax(2) * (scores - lowest) / (highest - lowest + 1e-8)
        return _unfolded(shares @ answers, len(hidden))


def _regions(tokens: Tensor) -> Tensor:
    """Fold tokens (N, W) into 64 square regions (64, w², W), padded with zero rows."""
    side = math.ceil(square_side(len(tokens)) / _REGIONS_A_SIDE)
    padded = functional.pad(tokens, (0, 0, 0, (_REGIONS_A_SIDE * side) ** 2 - len(tokens)))
    grid = padded.view(_REGIONS_A_SIDE, side, _REGIONS_A_SIDE, side, -1)
    return grid.transpose(1, 2).reshape(_REGIONS_A_SIDE**2, side**2, -1)


def _unfolded(regions: Tensor, count: int) -> Tensor:
    side = math.isqrt(regions.shape[1])
    grid = regions.reshape(_REGIONS_A_SIDE, _REGIONS_A_SIDE, side, side, _WIDTH)
    return grid.transpose(1, 2).reshape(-1, _WIDTH)[:count]
