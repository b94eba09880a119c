"""Finding an encoder by its name or folder."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from pgcidl._errors import PgcidlError
from pgcidl._units import TilePx
from pgcidl.encoders import convnext, presets, swin
from pgcidl.encoders.described import CONFIG_FILE, Description, network_from, repository_spec
from pgcidl.encoders.hub import read_settings
from pgcidl.encoders.spec import LOCAL, MODULE, TUNED, Build, EncoderSpec, Rgb, tiling_at_10x
from pgcidl.encoders.timm_models import timm_spec

if TYPE_CHECKING:
    from pgcidl.encoders.encoder import Encoder

DEFAULT_ENCODER = convnext.CONVNEXT_TINY_MID.name
PRESETS = {spec.name: spec for spec in presets.ALL}


def find_encoder(name: str, folder: Path | None = None) -> EncoderSpec:
    """The spec of a preset, `timm:NAME` or `hf:OWNER/NAME`. `folder` stands in for the hub."""
    family, _, member = name.partition(":")
    of_repository = [spec for spec in PRESETS.values() if spec.repository.lower() == member.lower()]
    if name in PRESETS:
        spec = PRESETS[name]
    elif family == "timm" and member:
        spec = timm_spec(member)
    elif family == "hf" and member:
        spec = of_repository[0] if of_repository else repository_spec(name, member, folder)
    else:
        raise PgcidlError(
            f"There is no encoder named {name!r}, and no such path. Choose from: "
            f"{', '.join(PRESETS)}, timm:NAME, hf:OWNER/NAME, or a folder with a model or a run."
        )
    return dataclasses.replace(
        spec, pretrained=lambda tile_px, given: spec.pretrained(tile_px, given or folder)
    )


def local_encoder(folder: Path) -> EncoderSpec:
    """The spec of a downloaded repository's encoder. Swin-T and ConvNeXt-T are cut as usual."""
    config = read_settings("", folder, CONFIG_FILE)
    if not config or swin.is_tiny(config):
        return find_encoder(swin.SWIN_TINY_MID.name, folder)
    if convnext.is_tiny(config):
        return find_encoder(convnext.CONVNEXT_TINY_MID.name, folder)
    kind = config.get("architecture") or config.get("model_type")
    return repository_spec(f"{LOCAL}{kind}", "", folder)


def find_architecture(name: str, description: Description | None) -> Build:
    """The function that builds the untrained network of the encoder with this name."""
    if description:
        return lambda _: network_from(description)
    if name.startswith(MODULE):
        raise PgcidlError(
            f"The encoder {name} is a Python module, whose code is not stored. Call "
            "pgcidl.predict, and give it that module as `encoder`."
        )
    return find_encoder(name.removesuffix(TUNED)).build


def untrained_encoder(
    name: str, description: Description | None, mean: Rgb, std: Rgb, tile_px: TilePx
) -> Encoder:
    """Build an encoder with random weights, to load stored or received ones into."""
    from pgcidl.encoders.encoder import Encoder

    build = find_architecture(name, description)
    spec = EncoderSpec(name, tiling_at_10x(tile_px), mean, std, build, lambda px, _: build(px))
    return Encoder(spec, build(tile_px), tile_px)
