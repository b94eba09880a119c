"""What is known of an encoder without its weights. Importing this does not load PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pgcidl._units import TilePx, Tiling

if TYPE_CHECKING:
    from pathlib import Path

    from torch import nn

Rgb = tuple[float, float, float]


@dataclass(frozen=True)
class EncoderSpec:
    """An architecture with its pretrained weights, default tiling and pixel normalisation.

    `build(tile_px)` makes the untrained network, (B, 3, P, P) -> (B, D).
    `pretrained(tile_px, folder)` makes it with its weights, from the hub or from `folder`.
    """

    name: str
    tiling: Tiling
    mean: Rgb
    std: Rgb
    build: Callable[[TilePx], nn.Module]
    pretrained: Callable[[TilePx, Path | None], nn.Module]


@dataclass(frozen=True)
class EncoderIdentity:
    """Enough to tell whether two sets of features came from the same encoder."""

    name: str
    weights_sha256: str
    width: int
    mean: Rgb
    std: Rgb

    def __str__(self) -> str:
        return f"{self.name} (weights {self.weights_sha256[:8]})"
