"""Records that describe an encoder without its weights. Importing this does not load PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pgcidl._units import TilePx, Tiling

if TYPE_CHECKING:
    from torch import nn

Rgb = tuple[float, float, float]
MAX_WIDTH = 8192  # values for a tile. Models hold square matrices of this side.
TUNED = "+tuned"  # ends the name of an encoder that a run has trained
LOCAL = "local:"  # begins the name of a user's folder
MODULE = "module:"  # begins the name of a user's Python module
EMBEDDINGS = "slide embeddings of "  # begins the name of features with one vector for a slide
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
Build = Callable[[TilePx], "nn.Module"]
Pretrained = Callable[[TilePx, Path | None], "nn.Module"]


def is_users_own(name: str) -> bool:
    """Whether the encoder is fine-tuned, local or a module, so that its weights are on no hub."""
    return name.endswith(TUNED) or name.startswith((LOCAL, MODULE))


@dataclass(frozen=True)
class EncoderSpec:
    """An architecture with its pretrained weights, default tiling and pixel normalisation.

    `build(tile_px)` makes the untrained network, (B, 3, P, P) -> (B, D).
    `pretrained(tile_px, folder)` makes it with its weights, from the hub or from `folder`.
    `trained_on` has the SHA-256 of each slide that trained or validated those weights here.
    """

    name: str
    tiling: Tiling
    mean: Rgb
    std: Rgb
    build: Build
    pretrained: Pretrained
    trained_on: frozenset[str] = frozenset()
    repository: str = ""
    licence: str = ""
    scale_note: str = ""  # for the user, if the tiling's scale is a guess

    @property
    def is_module(self) -> bool:
        """Whether it is a user's own `nn.Module`."""
        return self.name.startswith(MODULE)

    def tuned_on(self, slides: Iterable[str]) -> EncoderSpec:
        """The spec of this encoder after training on the slides with these SHA-256 hashes."""
        name = self.name.removesuffix(TUNED) + TUNED
        return replace(self, name=name, trained_on=self.trained_on.union(slides))


@dataclass(frozen=True)
class EncoderIdentity:
    """An encoder's fingerprint, which tells whether two sets of features came from the same one.

    Of another tool's encoder, only the width and what its files say of it are known.
    """

    name: str
    weights_sha256: str
    width: int
    mean: Rgb | None
    std: Rgb | None

    @classmethod
    def of_other_tool(cls, name: str, width: int) -> EncoderIdentity:
        return cls(name, "", width, None, None)

    @property
    def is_other_tools(self) -> bool:
        return not self.weights_sha256

    @property
    def is_embedding(self) -> bool:
        return self.name.startswith(EMBEDDINGS)

    def __str__(self) -> str:
        if self.is_other_tools:
            unit = "slide" if self.is_embedding else "tile"
            return f"{self.name} with {self.width} values a {unit}"
        return f"{self.name} (weights {self.weights_sha256[:8]})"
