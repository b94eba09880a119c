"""`timm:NAME`: any pretrained model of timm's own collection, without its classifier."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pgcidl._errors import PgcidlError
from pgcidl._units import TilePx
from pgcidl.encoders.described import as_rgb
from pgcidl.encoders.hub import read_weights
from pgcidl.encoders.scale import guessed_tiling
from pgcidl.encoders.spec import EncoderSpec

if TYPE_CHECKING:
    from torch import Tensor, nn


def timm_spec(name: str) -> EncoderSpec:
    """The spec of timm's model `name`, with the input size and normalisation that timm states."""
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

    def create(tile_px: TilePx, weights: dict[str, Tensor] | None = None) -> nn.Module:
        size = {"img_size": tile_px} if config.fixed_input_size else {}
        source = {"state_dict": weights, "custom_load": False}
        # With its classifier at first, or timm would pass over weights that are missing.
        network: Any = timm.create_model(
            full_name,
            pretrained=weights is not None,
            pretrained_cfg_overlay=source,
            **size,  # type: ignore[arg-type]
        )
        network.reset_classifier(0)
        return network

    spec_name = f"timm:{full_name}"
    mean = as_rgb(config.mean)
    tiling, note = guessed_tiling(spec_name, config.input_size[-1], mean, repository)
    return EncoderSpec(
        name=spec_name,
        tiling=tiling,
        mean=mean,
        std=as_rgb(config.std),
        build=create,
        pretrained=lambda tile_px, folder: create(tile_px, read_weights(repository, folder)),
        scale_note=note,
    )
