"""A network's tokens in the space of its vector, from the pass that makes the vector."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Tokens(NamedTuple):
    """The tiles' `vectors` (B, D), and a `grid` (B, h, w, D) that covers each tile.

    Each place has the vector that the network's last layers make of that token alone.
    """

    vectors: Tensor
    grid: Tensor


TokenReader = Callable[[Any, Tensor], Tokens]


class StageMeans(nn.Module):
    """Concatenates the mean token of each of a network's stages: (B, 3, P, P) -> (B, Σ widths).

    It is meant for the early stages, which keep texture that the last one discards.
    """

    def __init__(self, stem: nn.Module, stages: nn.Module, channel_axis: int = 3) -> None:
        super().__init__()
        self.patch_embed = stem  # these two names are part of the stored weights
        self.layers = stages
        self._channel_axis = channel_axis

    def forward(self, pixels: Tensor) -> Tensor:
        return self.with_grids(pixels)[0]

    def with_grids(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The vectors, which have the pixels' type, and each stage's tokens (B, h, w, width)."""
        values = self.patch_embed(pixels)
        grids = []
        for stage in self.layers.children():
            values = stage(values)
            grids.append(values.movedim(self._channel_axis, 3))
        return torch.cat([grid.mean((1, 2), dtype=pixels.dtype) for grid in grids], 1), grids

    def group_matcher(self, coarse: bool) -> dict[str, str]:
        """Patterns for the parameter names of each stage, in timm's convention."""
        return {"stem": "^patch_embed", "blocks": r"^layers\.(\d+)"}


def token_readers(network: nn.Module, is_users_module: bool) -> list[TokenReader]:
    """The ways in which this network might give its tokens. Only a trial tells if one works."""
    readers: list[TokenReader] = []
    if not is_users_module and hasattr(network, "with_tokens"):
        readers.append(type(network).with_tokens)  # type: ignore[attr-defined]
    if hasattr(network, "forward_features") and hasattr(network, "forward_head"):
        readers.append(timm_tokens)
    # It sets a hook, which is safe only because threads never share a user's module.
    if is_users_module and _average_pools(network):
        readers.append(_pooled_tokens)
    return readers


def as_grid(sequence: Tensor, side: int) -> Tensor:
    """The last side² tokens, which follow any class and register tokens: (B, side, side, C)."""
    return sequence[:, -side * side :].unflatten(1, (side, side))


def timm_tokens(model: Any, pixels: Tensor) -> Tokens:
    """The tokens of a model with timm's `forward_features` and `forward_head`."""
    features = model.forward_features(pixels)
    if features.ndim == 3:
        prefixes = getattr(model, "num_prefix_tokens", int(hasattr(model, "cls_token")))
        side = math.isqrt(features.shape[1] - prefixes)
        grid = features[:, prefixes:].unflatten(1, (side, side))
        # A token also takes the class token's place, so that any pooling gives that token.
        alone = grid.flatten(0, 2)[:, None].expand(-1, prefixes + 1, -1)
    elif features.shape[2] == features.shape[3]:
        grid = features.permute(0, 2, 3, 1)
        alone = grid.flatten(0, 2)[:, :, None, None]
    else:
        grid = features
        alone = grid.flatten(0, 2)[:, None, None, :]
    carried = model.forward_head(alone).unflatten(0, grid.shape[:3])
    return Tokens(model.forward_head(features), carried)


def _average_pools(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.modules() if isinstance(layer, nn.AdaptiveAvgPool2d)]


def _pooled_tokens(module: nn.Module, pixels: Tensor) -> Tokens:
    """The tokens that a module's last pooling averages. They pass its last layers as more tiles."""
    shapes = []

    def append_tokens(_: nn.Module, inputs: tuple[Tensor], pooled: Tensor) -> Tensor:
        grid = inputs[0].permute(0, 2, 3, 1)
        shapes.append(grid.shape[:3])
        return torch.cat([pooled, grid.flatten(0, 2)[:, :, None, None]])

    with _average_pools(module)[-1].register_forward_hook(append_tokens):
        vectors, carried = module(pixels).tensor_split([len(pixels)])
    return Tokens(vectors, carried.unflatten(0, shapes[-1]))
