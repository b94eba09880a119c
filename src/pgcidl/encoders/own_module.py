"""A user's own `nn.Module` as an encoder."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from pgcidl._errors import PgcidlError
from pgcidl._launch import ranks
from pgcidl.encoders.scale import guessed_tiling
from pgcidl.encoders.spec import MODULE, EncoderSpec

if TYPE_CHECKING:
    from torch import nn

_PLAIN_PIXELS = {"input_size": (3, 224, 224), "mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}


def module_spec(module: nn.Module) -> EncoderSpec:
    """The spec of a module. It gets pixels in [0, 1], or as timm's `pretrained_cfg` says."""
    if ranks().world_size > 1:
        raise PgcidlError(
            "A module cannot be sent to torchrun's other processes. Use one process, or save the "
            "model in timm's or transformers' layout and give its folder."
        )
    stated: dict[str, Any] = _PLAIN_PIXELS | getattr(module, "pretrained_cfg", {})

    def copied(*_: object) -> nn.Module:
        return copy.deepcopy(module).cpu().float()

    name = MODULE + type(module).__name__
    mean = tuple(stated["mean"])
    text = f"{name} {stated.get('hf_hub_id')}"
    tiling, note = guessed_tiling(name, stated["input_size"][-1], mean, text)
    return EncoderSpec(name, tiling, mean, tuple(stated["std"]), copied, copied, scale_note=note)
