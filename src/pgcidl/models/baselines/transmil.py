"""Correlated multiple instance learning with a transformer."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.models.baselines.base import Baseline, with_lookahead
from pgcidl.models.baselines.layers import WIDTH, GridConv, NystromLayer, squared
from pgcidl.models.contract import NoOptions, Recipe, SlideOutput, Task


class TransmilBody(nn.Module):
    """A class token and the tiles pass two Nyström layers, with convolutions between them."""

    def __init__(self, in_features: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(in_features, WIDTH), nn.ReLU())
        self.token = nn.Parameter(torch.randn(1, WIDTH))
        self.first = NystromLayer(nn.Dropout(0.1))
        self.position = GridConv(WIDTH, 7, 5, 3)
        self.second = NystromLayer(nn.Dropout(0.1))

    def forward(self, features: Tensor, *, token_only: bool = False) -> tuple[Tensor, Tensor]:
        """Map (N, D) to the tokens (1 + s², 512), or only the first, and its attention (N,)."""
        tokens, _ = self.first(torch.cat([self.token, squared(self.embed(features))]))
        tokens = torch.cat([tokens[:1], self.position(tokens[1:])])
        tokens, attention = self.second(tokens, first_only=token_only)
        # `squared` copied the first tiles, and each copy's attention goes to its original.
        of_tiles, of_copies = attention[1:].tensor_split([len(features)])
        of_copies = functional.pad(of_copies, (0, len(of_tiles) - len(of_copies)))
        return tokens, (of_tiles + of_copies).clamp(min=0)


def _optimiser(groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    """RAdam with Lookahead, and weight decay only on parameters of two or more dimensions."""
    by_decay = []
    for group in groups:
        matrices = [weights for weights in group["params"] if weights.ndim > 1]
        vectors = [weights for weights in group["params"] if weights.ndim <= 1]
        by_decay.append(group | {"params": matrices, "weight_decay": 1e-5})
        by_decay.append(group | {"params": vectors, "weight_decay": 0.0})
    return with_lookahead(torch.optim.RAdam(by_decay, decoupled_weight_decay=True, foreach=True))


class Transmil(Baseline):
    """TransMIL: a two-layer transformer over the tiles, with Nyström attention.

    Shao, Bian, Chen, Wang, Zhang, Ji and Zhang, "TransMIL: Transformer based Correlated
    Multiple Instance Learning for Whole Slide Image Classification", NeurIPS 2021.

    logits = Lin(LN(the class token after `TransmilBody`)).

    Departures: any feature width; float32; each Nyström output stays with its own token, which the
    source's pinned library gets wrong. No heatmap was released: ours is the class token's attention
    in the second layer, with the approximation's negative values set to 0.
    """

    depends_on_order = True
    traits = replace(Baseline.traits, citation="Shao et al. 2021")
    recipe = Recipe(200, _optimiser, 2e-4, optimiser_name="RAdam", slides_per_step=2, patience=10)

    def __init__(self, task: Task, options: NoOptions) -> None:
        super().__init__(task, options)
        self.body = TransmilBody(task.in_features)
        self.norm = nn.LayerNorm(WIDTH)
        self.classifier = nn.Linear(WIDTH, task.classes)

    def read(self, features: Tensor) -> SlideOutput:
        tokens, attention = self.body(features, token_only=True)
        vector = self.norm(tokens[0])
        return SlideOutput(self.classifier(vector), vector, attention)
