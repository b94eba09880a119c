"""The re-embedded regional transformer."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.models.baselines.base import Baseline, adam, cosine_by_epoch
from pgcidl.models.baselines.layers import (
    HEADS,
    WIDTH,
    attention_pooling,
    by_head,
    filtered_along_rows,
    square_side,
    tanh_attention,
)
from pgcidl.models.contract import Recipe, SlideOutput, Task
from pgcidl.models.options import at_least_one, one_of, require

_REGIONS_A_SIDE = 8


class _SelfAttention(nn.Module):
    """Self-attention among tokens. With `taps`, each head's scores are filtered along queries."""

    def __init__(self, heads: int, taps: int | None = None) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.position = nn.Conv1d(heads, heads, taps, groups=heads) if taps else None
        self.out = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1))

    def forward(self, groups: Tensor) -> Tensor:
        """Attend within each group: (B, n, 512) -> the same."""
        queries, keys, values = self.qkv(groups).chunk(3, -1)
        if self.position:
            # Filtering the queries filters the scores, and the bias cancels in the softmax.
            taps, bias = self.position.parameters()
            queries = queries + filtered_along_rows(queries, taps[:, 0]) + 0 * bias.sum()
        queries, keys, values = (by_head(third, self.heads) for third in (queries, keys, values))
        mixed = functional.scaled_dot_product_attention(queries, keys, values)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def alone(self, tokens: Tensor) -> Tensor:
        """Let each of (N, 512) attend only to itself, which leaves its value."""
        values = functional.linear(tokens, self.qkv.weight[-WIDTH:], self.qkv.bias[-WIDTH:])
        return self.out(values)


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
            require(WIDTH % self.cross_heads == 0, "cross_heads", f"a divisor of {WIDTH}")

    options: Options
    depends_on_order = True
    # Its time grows with the square of the number of tiles.
    traits = replace(Baseline.traits, citation="Tang et al. 2024", max_tiles=150_000)
    recipe = Recipe(200, adam(1e-5), 2e-4, schedule=cosine_by_epoch(), patience=30, min_epochs=130)

    def __init__(self, task: Task, options: Options) -> None:
        super().__init__(task, options)
        self.embed = nn.Sequential(nn.Linear(task.in_features, WIDTH), nn.ReLU(), nn.Dropout(0.25))
        self.region_norm = nn.LayerNorm(WIDTH)
        self.cross_norm = nn.LayerNorm(WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.within = _SelfAttention(HEADS, options.taps)
        self.across = _SelfAttention(options.cross_heads)
        bound = 1 / math.sqrt(options.summaries)
        self.summarise = nn.Parameter(torch.empty(WIDTH, options.summaries))
        nn.init.uniform_(self.summarise, -bound, bound)
        self.attend = tanh_attention(WIDTH, 128, bias=False)
        self.classifier = nn.Linear(WIDTH, task.classes)
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv1d):
                nn.init.xavier_normal_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def read(self, features: Tensor) -> SlideOutput:
        embedded = self.embed(features)
        hidden = self._re_embedded(embedded)
        hidden = self.norm(hidden + embedded if self.options.long_skip == "on" else hidden)
        return attention_pooling(hidden, self.attend(hidden), self.classifier, tiles_alone=False)

    def _re_embedded(self, embedded: Tensor) -> Tensor:
        normed = self.region_norm(embedded)
        if len(embedded) > _REGIONS_A_SIDE**2:
            hidden = embedded + _unfolded(self.within(_regions(normed)), len(normed))
            return hidden + self._across_regions(hidden)
        # A region of one tile gets exactly 0 from the others. Adam steps on a zero gradient, but
        # not on none, so the unused weights stay in the graph.
        layers = self.within.position, self.cross_norm, self.across
        unused = [weights for layer in layers if layer for weights in layer.parameters()]
        zero = 0 * sum(weights.sum() for weights in [self.summarise, *unused])
        return embedded + self.within.alone(normed) + zero

    def _across_regions(self, hidden: Tensor) -> Tensor:
        regions = _regions(self.cross_norm(hidden))
        scores = regions @ self.summarise
        summaries = scores.softmax(1).mT @ regions
        answers = self.across(summaries.transpose(0, 1)).transpose(0, 1)
        lowest = scores.amin(1, keepdim=True)
        highest = scores.amax(1, keepdim=True)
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
    grid = regions.reshape(_REGIONS_A_SIDE, _REGIONS_A_SIDE, side, side, WIDTH)
    return grid.transpose(1, 2).reshape(-1, WIDTH)[:count]
