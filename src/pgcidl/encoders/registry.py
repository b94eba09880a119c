"""Encoders by name."""

from collections.abc import Callable

from pgcidl._errors import PgcidlError
from pgcidl.encoders import swin, timm_models
from pgcidl.encoders.spec import EncoderSpec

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
    raise PgcidlError(f"There is no encoder named {name!r}. Choose from: {choices}.")
