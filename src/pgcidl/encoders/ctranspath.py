"""CTransPath (Wang et al., Medical Image Analysis 2022): Swin-T with a convolutional stem.

Its authors publish `ctranspath.pth` outside any hub. The repository is a third party's conversion.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pgcidl._units import Microns, TilePx, Tiling
from pgcidl.encoders import swin
from pgcidl.encoders.hub import WEIGHTS_FILES, read_weights
from pgcidl.encoders.spec import IMAGENET, EncoderSpec

if TYPE_CHECKING:
    from torch import nn

AUTHORS_FILE = "ctranspath.pth"
_REPOSITORY = "1aurent/swin_tiny_patch4_window7_224.CTransPath"


def _build(tile_px: TilePx) -> nn.Module:
    from torch import nn

    network: Any = swin.SWIN_TINY.build(tile_px)
    network.patch_embed.proj = nn.Sequential(
        nn.Conv2d(3, 12, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(12),
        nn.ReLU(),
        nn.Conv2d(12, 24, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(24),
        nn.ReLU(),
        nn.Conv2d(24, 96, 1),
    )
    return network


def _pretrained(tile_px: TilePx, folder: Path | None) -> nn.Module:
    stored: dict[str, Any] = read_weights(_REPOSITORY, folder, (*WEIGHTS_FILES, AUTHORS_FILE))
    network = _build(tile_px)
    network.load_state_dict(swin.adapt_timm_weights(stored.get("model", stored), tile_px))
    return network


CTRANSPATH = EncoderSpec(
    name="ctranspath",
    tiling=Tiling(Microns(256.0), TilePx(224)),
    mean=IMAGENET[0],
    std=IMAGENET[1],
    build=_build,
    pretrained=_pretrained,
    repository=_REPOSITORY,
    licence="GPL-3.0",
)
