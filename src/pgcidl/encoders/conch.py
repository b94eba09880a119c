"""The image encoders of CONCH (Lu et al., Nature Medicine 2024) and CONCH 1.5, before projection.

CONCH 1.5 interpolates its position embeddings at every pass. Here that is done once, for 448 px,
and timm resamples the result for other sizes.
"""

import math
from collections.abc import Mapping
from typing import Any

import timm
import torch
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.encoders.tokens import Tokens, as_grid

_HEADS = 8
_IMAGE_TOWER = "visual.trunk.", "visual.attn_pool_contrast.", "visual.ln_contrast."
_POOLING = "attn_pool_contrast."
_POSITIONS = "trunk.pos_embed"
_SECOND_GRID = 14  # the tokens a side for which CONCH 1.5 keeps positions
_WITH_PREVIOUS = (99999,)  # timm's mark for parameters that join the stage before them


class _Pooling(nn.Module):
    """One learnt query attends to all tokens. The names are those of CONCH's weights."""

    def __init__(self, token_width: int, width: int, bias: bool) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.randn(1, width))
        self.ln_q = nn.LayerNorm(width)
        self.ln_k = nn.LayerNorm(token_width)
        self.attn = nn.MultiheadAttention(
            width, _HEADS, bias=bias, kdim=token_width, vdim=token_width, batch_first=True
        )

    def forward(self, tokens: Tensor) -> Tensor:
        query = self.ln_q(self.query).expand(len(tokens), 1, -1)
        keys = self.ln_k(tokens)
        return self.attn(query, keys, keys, need_weights=False)[0][:, 0]

    def of_each(self, tokens: Tensor) -> Tensor:
        """What each token would give alone, when all the attention is on it."""
        biases = self.attn.in_proj_bias
        bias = None if biases is None else biases.chunk(3)[2]
        values = functional.linear(self.ln_k(tokens), self.attn.v_proj_weight, bias)
        return self.attn.out_proj(values)


class ConchNetwork(nn.Module):
    """A vision transformer with attention pooling: (B, 3, P, P) -> (B, 512), or 768 for 1.5.

    `description` has timm's `architecture` and `model_args`. Its `conch` is True, or "1.5".
    """

    def __init__(
        self, description: dict[str, Any], weights: Mapping[str, Tensor] | None = None
    ) -> None:
        super().__init__()
        self.description = description
        is_second = description["conch"] == "1.5"
        width = 768 if is_second else 512
        trunk: Any = timm.create_model(
            description["architecture"], num_classes=0, **description["model_args"]
        )
        self.trunk = trunk
        self.attn_pool_contrast = _Pooling(trunk.num_features, width, bias=not is_second)
        self.ln_contrast = nn.LayerNorm(width)
        if weights is not None:
            convert = _from_second if is_second else _from_first
            self.load_state_dict(convert(weights, trunk.patch_embed.grid_size[0]))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.ln_contrast(self.attn_pool_contrast(self.trunk.forward_features(pixels)))

    def with_tokens(self, pixels: Tensor) -> Tokens:
        sequence = self.trunk.forward_features(pixels)
        vectors = self.ln_contrast(self.attn_pool_contrast(sequence))
        grid = as_grid(sequence, math.isqrt(sequence.shape[1]))
        return Tokens(vectors, self.ln_contrast(self.attn_pool_contrast.of_each(grid)))

    def group_matcher(self, coarse: bool) -> dict[str, Any]:
        """Patterns for each stage's parameters. The pooling belongs to the last block."""
        return {
            "stem": r"^trunk\.(?:cls_token|pos_embed|patch_embed)",
            "blocks": [
                (r"^trunk\.blocks\.(\d+)", None),
                (r"^(?:trunk\.norm|attn_pool_contrast|ln_contrast)", _WITH_PREVIOUS),
            ],
        }


def _from_first(weights: Mapping[str, Tensor], side: int) -> dict[str, Tensor]:
    """The image tower of CONCH's file, with positions for side × side tokens."""
    tower = {
        name.removeprefix("visual."): tensor
        for name, tensor in weights.items()
        if name.startswith(_IMAGE_TOWER)
    }
    return tower | {_POSITIONS: _resized(tower[_POSITIONS], side)}


def _from_second(weights: Mapping[str, Tensor], side: int) -> dict[str, Tensor]:
    """The same for CONCH 1.5's file, whose pooling has other names and joins keys with values."""
    tower = dict(weights)
    keys, values = tower.pop(f"{_POOLING}to_kv.weight").chunk(2)
    tower[f"{_POOLING}attn.q_proj_weight"] = tower.pop(f"{_POOLING}to_q.weight")
    tower[f"{_POOLING}attn.k_proj_weight"] = keys
    tower[f"{_POOLING}attn.v_proj_weight"] = values
    tower[f"{_POOLING}attn.out_proj.weight"] = tower.pop(f"{_POOLING}to_out.weight")

    positions = _resized(tower[_POSITIONS].float(), _SECOND_GRID)
    planes = as_grid(positions, _SECOND_GRID).permute(0, 3, 1, 2)
    # The 0.1 is DINO's guard against rounding down. It shifts every position a little.
    factor = (side + 0.1) / _SECOND_GRID
    planes = functional.interpolate(planes, scale_factor=factor, mode="bicubic")
    return tower | {_POSITIONS: torch.cat([positions[:, :1], planes.flatten(2).mT], 1)}


def _resized(positions: Tensor, side: int) -> Tensor:
    return resample_abs_pos_embed(
        positions, [side, side], interpolation="bilinear", antialias=False
    )
