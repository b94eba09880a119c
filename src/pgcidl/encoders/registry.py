"""Encoders by name."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from pgcidl._errors import PgcidlError
from pgcidl._units import TilePx
from pgcidl.encoders import swin, timm_models
from pgcidl.encoders.spec import TUNED, EncoderSpec, Rgb

if TYPE_CHECKING:
    from pgcidl.encoders.encoder import Encoder

DEFAULT_ENCODER = swin.SWIN_TINY_MID.name
PRESETS = {spec.name: spec for spec in (swin.SWIN_TINY, swin.SWIN_TINY_MID)}
FAMILIES: dict[str, Callable[[str], EncoderSpec]] = {"timm": timm_models.timm_spec}


def find_encoder(name: str) -> EncoderSpec:
    family, _, member = name.partition(":")
    if name in PRESETS:
        return PRESETS[name]
    if family in FAMILIES and member:
        return FAMILIES[family](member)
    choices = ", ".join([*PRESETS, *(f"{family}:NAME" for family in FAMILIES)])
    raise PgcidlError(
        f"There is no encoder named {name!r}, and no such path. Choose from: {choices}, or the "
        "folder of a run that trained one."
    )


def local_encoder(folder: Path) -> EncoderSpec:
    """A downloaded repository: timm's model if its config.json names one, or else our Swin."""
    path = folder / "config.json"
    try:
        config = json.loads(path.read_bytes()) if path.exists() else {}
        architecture, tag = config.get("architecture"), config.get("pretrained_cfg", {}).get("tag")
    except (ValueError, AttributeError) as error:
        raise PgcidlError(f"{path} is damaged. Download the model again.") from error
    name = f"timm:{architecture}{f'.{tag}' if tag else ''}" if architecture else DEFAULT_ENCODER
    spec = find_encoder(name)
    return dataclasses.replace(spec, pretrained=lambda tile_px, _: spec.pretrained(tile_px, folder))


def find_architecture(name: str) -> EncoderSpec:
    """The encoder that one of this name started from."""
    return find_encoder(name.removesuffix(TUNED))


def untrained_encoder(name: str, mean: Rgb, std: Rgb, tile_px: TilePx) -> Encoder:
    from pgcidl.encoders.encoder import Encoder

    spec = dataclasses.replace(find_architecture(name), name=name, mean=mean, std=std)
    return Encoder(spec, spec.build(tile_px), tile_px)
