"""`timm:NAME`: any pretrained model of timm's own collection, without its classifier."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from pgcidl._errors import PgcidlError
from pgcidl._units import Microns, TilePx, Tiling
from pgcidl.encoders.hub import weights_file
from pgcidl.encoders.spec import EncoderSpec

if TYPE_CHECKING:
    from torch import nn

_DEFAULT_MPP = 1.0  # 10×, as in the PG-CIDL paper


def timm_spec(name: str) -> EncoderSpec:
    import timm

    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError:  # a known architecture with an unknown tag
        config = None
    if config is None or not config.hf_hub_id:
        raise PgcidlError(
            f"timm has no pretrained model named {name!r}. Use a name from "
            "timm.list_pretrained(), such as resnet18.a1_in1k."
        )
    # The tag is spelled out, because timm may change which one a bare name stands for.
    full_name = f"{config.architecture}.{config.tag}" if config.tag else name
    repository = config.hf_hub_id

    def create(tile_px: TilePx, weights: Path | None = None) -> nn.Module:
        size = {"img_size": tile_px} if config.fixed_input_size else {}
        return timm.create_model(
            full_name,
            pretrained=weights is not None,
            pretrained_cfg_overlay={"file": str(weights), "custom_load": False}
            if weights
            else None,
            num_classes=0,
            **size,  # type: ignore[arg-type]
        )

    side = config.input_size[-1]
    red, green, blue = config.mean
    red_std, green_std, blue_std = config.std
    return EncoderSpec(
        name=f"timm:{full_name}",
        tiling=Tiling(Microns(side * _DEFAULT_MPP), TilePx(side)),
        mean=(red, green, blue),
        std=(red_std, green_std, blue_std),
        build=create,
        pretrained=lambda tile_px, folder: create(tile_px, weights_file(repository, folder)),
    )
