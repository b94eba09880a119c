"""The image encoder of CONCH (Lu et al., Nature Medicine 2024), before its projection."""

import math
from collections.abc import Mapping
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.encoders.tokens import Tokens, as_grid

_WIDTH, _HEADS = 512, 8
_OURS = "visual.trunk.", "visual.attn_pool_contrast.", "visual.ln_contrast."


class _Pooling(nn.Module):
    """One learnt query attends to all tokens. The names are those of the stored weights."""

    def __init__(self, token_width: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.randn(1, _WIDTH))
        self.ln_q, self.ln_k = nn.LayerNorm(_WIDTH), nn.LayerNorm(token_width)
        self.attn = nn.MultiheadAttention(
            _WIDTH, _HEADS, kdim=token_width, vdim=token_width, batch_first=True
        )

    def forward(self, tokens: Tensor) -> Tensor:
        query, keys = self.ln_q(self.query).expand(len(tokens), 1, -1), self.ln_k(tokens)
        return self.attn(query, keys, keys, need_weights=False)[0][:, 0]

    def of_each(self, tokens: Tensor) -> Tensor:
        """What each token would give alone, when all the attention is on it."""
        bias = self.attn.in_proj_bias.chunk(3)[2]
        values = functional.linear(self.ln_k(tokens), self.attn.v_proj_weight, bias)
        return self.attn.out_proj(values)


class ConchNetwork(nn.Module):
    """A ViT-B/16 with attention pooling: (B, 3, P, P) -> (B, 512)."""

    def __init__(
        self, description: dict[str, Any], weights: Mapping[str, Tensor] | None = None
    ) -> None:
        super().__init__()
        self.description = description
        trunk: Any = timm.create_model(
            description["architecture"], num_classes=0, **description["model_args"]
        )
        self.trunk, self.attn_pool_contrast = trunk, _Pooling(trunk.num_features)
        self.ln_contrast = nn.LayerNorm(_WIDTH)
        if weights is not None:
            own = (name for name in weights if name.startswith(_OURS))
            self.load_state_dict({name.removeprefix("visual."): weights[name] for name in own})

    def forward(self, pixels: Tensor) -> Tensor:
        return self.ln_contrast(self.attn_pool_contrast(self.trunk.forward_features(pixels)))

    def with_tokens(self, pixels: Tensor) -> Tokens:
        sequence = self.trunk.forward_features(pixels)
        vectors = self.ln_contrast(self.attn_pool_contrast(sequence))
        grid = as_grid(sequence, math.isqrt(sequence.shape[1]))
        return Tokens(vectors, self.ln_contrast(self.attn_pool_contrast.of_each(grid)))
