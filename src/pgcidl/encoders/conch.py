"""The image encoder of CONCH (Lu et al., Nature Medicine 2024), before its projection."""

from collections.abc import Mapping
from typing import Any

import timm
import torch
from torch import Tensor, nn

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
