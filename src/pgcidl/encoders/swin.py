"""Swin-T (Liu et al., ICCV 2021) with ImageNet weights, on small tiles.

The weights were trained at 224 px with window 7. A smaller tile gets a window the size of its
last feature map, so 3 at 96 px, and keeps the position biases of the offsets that still occur.
"""

from __future__ import annotations

import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pgcidl._errors import PgcidlError
from pgcidl._units import Microns, TilePx, Tiling
from pgcidl.encoders.hub import read_weights
from pgcidl.encoders.spec import IMAGENET, EncoderSpec

if TYPE_CHECKING:
    from torch import Tensor, nn

REPOSITORY = "microsoft/swin-tiny-patch4-window7-224"
_REPOSITORY_22K = "timm/swin_tiny_patch4_window7_224.ms_in22k"
_STRIDE_PX = 32
_TRAINED_WINDOW = 7

# timm merges patches at the start of a stage, and other layouts at the end of the one before.
_LATER_MERGING = tuple(
    (f"layers.{stage}.downsample", f"layers.{stage + 1}.downsample") for stage in (2, 1, 0)
)
# Applied in order, to turn a `transformers` key into timm's.
_RENAMES = (
    ("swin.embeddings.patch_embeddings.projection", "patch_embed.proj"),
    ("swin.embeddings.norm", "patch_embed.norm"),
    ("swin.layernorm", "norm"),
    ("swin.encoder.", ""),
    ("layernorm_before", "norm1"),
    ("layernorm_after", "norm2"),
    ("attention.self.query", "attn.qkv"),
    ("attention.self", "attn"),
    ("attention.output.dense", "attn.proj"),
    ("intermediate.dense", "mlp.fc1"),
    ("output.dense", "mlp.fc2"),
    *_LATER_MERGING,
)
_NOT_COPIED = ("classifier.", "relative_position_index", ".key.", ".value.")


def convert_weights(source: dict[str, Tensor], window: int) -> dict[str, Tensor]:
    """Convert a `transformers` checkpoint to timm's state dict, for the given window size."""
    import torch

    converted = {}
    for key, tensor in source.items():
        if any(part in key for part in _NOT_COPIED):
            continue
        if ".query." in key:
            parts = ("query", "key", "value")
            tensor = torch.cat([source[key.replace("query", part)] for part in parts])
        elif key.endswith("relative_position_bias_table"):
            tensor = _crop_bias_table(tensor, window)
        for old, new in _RENAMES:
            key = key.replace(old, new)
        converted[key] = tensor
    return converted


def adapt_timm_weights(source: dict[str, Tensor], tile_px: TilePx) -> dict[str, Tensor]:
    """Convert a checkpoint of today's timm or an older one, without its classifier."""
    renames = _LATER_MERGING if "layers.0.downsample.reduction.weight" in source else ()
    converted = {}
    for key, tensor in source.items():
        if key.startswith("head.") or key.endswith(("relative_position_index", "attn_mask")):
            continue
        if key.endswith("relative_position_bias_table"):
            tensor = _crop_bias_table(tensor, _window(tile_px))
        for old, new in renames:
            key = key.replace(old, new)
        converted[key] = tensor
    return converted


def _crop_bias_table(table: Tensor, window: int) -> Tensor:
    """Crop a table of relative position biases to ((2w − 1)², heads), for a smaller window w."""
    side = math.isqrt(len(table))
    centre = slice(side // 2 - window + 1, side // 2 + window)
    return table.reshape(side, side, -1)[centre, centre].flatten(0, 1)


def _window(tile_px: TilePx) -> int:
    if tile_px % _STRIDE_PX or tile_px < 2 * _STRIDE_PX:
        raise PgcidlError(
            f"Swin cannot take tiles of {tile_px} px. Set --tile-px to a multiple of "
            f"{_STRIDE_PX}, from {2 * _STRIDE_PX} up."
        )
    return min(_TRAINED_WINDOW, tile_px // _STRIDE_PX)


def _build(tile_px: TilePx, weight_init: str = "") -> nn.Module:
    import timm

    from pgcidl.encoders.cpu_kernels import with_cpu_kernels

    settings: dict[str, Any] = {"img_size": tile_px, "window_size": _window(tile_px)}
    network = timm.create_model(
        "swin_tiny_patch4_window7_224", num_classes=0, weight_init=weight_init, **settings
    )
    return with_cpu_kernels(network)


def _pretrained(tile_px: TilePx, folder: Path | None) -> nn.Module:
    weights, network = read_weights(REPOSITORY, folder), _build(tile_px, "skip")
    network.load_state_dict(convert_weights(weights, _window(tile_px)))
    return network


def _pretrained_22k(tile_px: TilePx, folder: Path | None) -> nn.Module:
    weights, network = read_weights(_REPOSITORY_22K, folder), _build(tile_px, "skip")
    network.load_state_dict(adapt_timm_weights(weights, tile_px))
    return network


def is_tiny(config: dict[str, Any]) -> bool:
    """Whether this is a `transformers` config.json of Swin-T. Its defaults are Swin-T's."""
    tiny = {"embed_dim": 96, "depths": [2, 2, 6, 2], "window_size": _TRAINED_WINDOW}
    return config.get("model_type") == "swin" and all(
        config.get(k, v) == v for k, v in tiny.items()
    )


SWIN_TINY = EncoderSpec(
    name="swin-tiny",
    tiling=Tiling(Microns(96.0), TilePx(96)),
    mean=IMAGENET[0],
    std=IMAGENET[1],
    build=_build,
    pretrained=_pretrained,
    repository=REPOSITORY,
    licence="Apache-2.0",
)
SWIN_TINY_22K = dataclasses.replace(
    SWIN_TINY,
    name="swin-tiny-22k",
    mean=(0.5, 0.5, 0.5),  # the PG-CIDL paper scales pixels to [−1, 1]
    std=(0.5, 0.5, 0.5),
    pretrained=_pretrained_22k,
    repository=_REPOSITORY_22K,
    licence="MIT",
)


def _three_stages(name: str, third_blocks: int) -> EncoderSpec:
    """Swin-T cut within its third stage, which has six blocks. The first two have two each."""

    def cut(swin: Any) -> nn.Module:
        from pgcidl.encoders.stages import StageMeans

        swin.layers[2].blocks = swin.layers[2].blocks[:third_blocks]
        return StageMeans(swin.patch_embed, swin.layers[:3])

    return dataclasses.replace(
        SWIN_TINY,
        name=name,
        build=lambda tile_px: cut(_build(tile_px)),
        pretrained=lambda tile_px, folder: cut(_pretrained(tile_px, folder)),
    )


SWIN_TINY_MID = _three_stages("swin-tiny-mid", third_blocks=6)
SWIN_TINY_SHORT = _three_stages("swin-tiny-short", third_blocks=2)
