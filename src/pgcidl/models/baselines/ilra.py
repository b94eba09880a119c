"""Iterative low-rank attention."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.models.baselines.base import Baseline, adam, cosine_by_epoch
from pgcidl.models.baselines.layers import HEADS
from pgcidl.models.contract import Recipe, SlideOutput, Task
from pgcidl.models.options import at_least_one

_WIDTH = 256


class _Block(nn.Module):
    """Cross-attention of queries (P, a) to (N, b), where one side is the tiles and one is small."""

    def __init__(self, query_width: int, context_width: int, *, gated: bool = True) -> None:
        super().__init__()
        self.query = nn.Linear(query_width, _WIDTH)
        self.key = nn.Linear(context_width, _WIDTH)
        self.value = nn.Linear(context_width, _WIDTH)
        self.attention = nn.MultiheadAttention(_WIDTH, HEADS)
        self.first_norm = nn.LayerNorm(_WIDTH)
        self.second_norm = nn.LayerNorm(_WIDTH)
        self.feed = nn.Linear(_WIDTH, _WIDTH)
        self.gate = nn.Linear(query_width, _WIDTH) if gated else None

    def from_tiles(self, latent: Tensor, tiles: Tensor) -> tuple[Tensor, Tensor]:
        """A few vectors attend to the tiles: their new values (P, 256), and their weights (P, N).

        The key and value maps act on the queries and on the pooled tiles, not on each tile.
        The inner key map's bias cancels in the softmax.
        """
        asked = self.query(latent)
        to_query, to_key, to_value = self.attention.in_proj_weight.view(3, HEADS, -1, _WIDTH)
        query_bias, _, value_bias = self.attention.in_proj_bias.view(3, HEADS, 1, -1)
        directions = (asked @ to_query.mT + query_bias) @ to_key / math.sqrt(_WIDTH // HEADS)
        products = directions @ self.key.weight @ tiles.T + directions @ self.key.bias[:, None]
        weights = products.softmax(2)
        by_head = self.value(weights @ tiles) @ to_value.mT + value_bias
        answers = self.attention.out_proj(by_head.transpose(0, 1).flatten(1))
        return self._mixed(latent, asked + answers), weights.mean(0)

    def to_tiles(self, tiles: Tensor, latent: Tensor) -> Tensor:
        """The tiles attend to a few vectors: (N, 256). One vector gives all the same answer."""
        asked = self.query(tiles)
        distinct = asked if len(latent) > 1 else asked[:1]
        keys, values = self.key(latent), self.value(latent)
        answers, _ = self.attention(distinct, keys, values, need_weights=False)
        return self._mixed(tiles, asked + answers)

    def _mixed(self, queries: Tensor, answered: Tensor) -> Tensor:
        mixed = self.first_norm(answered)
        mixed = self.second_norm(mixed + self.feed(mixed).relu())
        return mixed if self.gate is None else mixed * functional.silu(self.gate(queries))


class _Round(nn.Module):
    """Latent vectors attend to the tiles, and the tiles to them: (N, width) -> (N, 256)."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.latent = _latent(rank)
        self.gather = _Block(_WIDTH, width)
        self.scatter = _Block(width, _WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.scatter.to_tiles(tokens, self.gather.from_tiles(self.latent, tokens)[0])


class Ilra(Baseline):
    """ILRA-MIL: attention between tiles through a low-rank bottleneck.

    Xiang and Zhang, "Exploring Low-Rank Property in Multiple Instance Learning for Whole Slide
    Image Classification", ICLR 2023.

    Tiles exchange information only through `rank` latent vectors, twice, and a learnt query then
    pools them. The default rank is that of the released experiment.

    Departures: the paper's contrastive loss belongs to its encoder, and is left out. No heatmap
    was released: ours is the pooling's attention.
    """

    @dataclass(frozen=True)
    class Options:
        rank: int = at_least_one(1)

    traits = replace(Baseline.traits, citation="Xiang and Zhang 2023")
    recipe = Recipe(100, adam(0.0), 1e-4, schedule=cosine_by_epoch())

    def __init__(self, task: Task, options: Options) -> None:
        super().__init__(task, options)
        first = _Round(task.in_features, options.rank)
        self.rounds = nn.Sequential(first, _Round(_WIDTH, options.rank))
        self.seed = _latent(1)
        self.pool = _Block(_WIDTH, _WIDTH, gated=False)
        self.classifier = nn.Linear(_WIDTH, task.classes)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_normal_(layer.weight)

    def read(self, features: Tensor) -> SlideOutput:
        (vector,), (attention,) = self.pool.from_tiles(self.seed, self.rounds(features))
        return SlideOutput(self.classifier(vector), vector, attention)


def _latent(rows: int) -> nn.Parameter:
    bound = math.sqrt(6 / (_WIDTH * (rows + 1)))
    return nn.Parameter(torch.empty(rows, _WIDTH).uniform_(-bound, bound))
