"""ConvNeXt-T (Liu et al., CVPR 2022) with ImageNet-22k weights, cut after its third stage."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pgcidl._errors import PgcidlError
from pgcidl._units import Microns, TilePx, Tiling
from pgcidl.encoders.hub import read_weights
from pgcidl.encoders.spec import IMAGENET, EncoderSpec

if TYPE_CHECKING:
    from torch import nn

_REPOSITORY = "timm/convnext_tiny.fb_in22k"
_STRIDE_PX = 16  # of the third stage


def is_tiny(config: dict[str, Any]) -> bool:
    """Whether this is timm's config.json of these weights."""
    tag = config.get("pretrained_cfg", {}).get("tag")
    return config.get("architecture") == "convnext_tiny" and tag == "fb_in22k"


def _build(tile_px: TilePx) -> nn.Module:
    import timm

    from pgcidl.encoders.tokens import StageMeans

    if tile_px % _STRIDE_PX:
        raise PgcidlError(
            f"ConvNeXt would cut the edges off tiles of {tile_px} px. Set --tile-px to a "
            f"multiple of {_STRIDE_PX}."
        )
    network: Any = timm.create_model("convnext_tiny", num_classes=0)
    return StageMeans(network.stem, network.stages[:3], channel_axis=1)


def _pretrained(tile_px: TilePx, folder: Path | None) -> nn.Module:
    network = _build(tile_px)
    renamed = {
        name.replace("stem.", "patch_embed.").replace("stages.", "layers."): tensor
        for name, tensor in read_weights(_REPOSITORY, folder).items()
    }
    network.load_state_dict({name: renamed[name] for name in network.state_dict()})
    return network


CONVNEXT_TINY_MID = EncoderSpec(
    "convnext-tiny-mid",
    Tiling(Microns(96.0), TilePx(96)),
    *IMAGENET,
    build=_build,
    pretrained=_pretrained,
    repository=_REPOSITORY,
    licence="Apache-2.0",
)
