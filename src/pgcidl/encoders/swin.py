"""Swin-T (Liu et al., ICCV 2021), and CTransPath (Wang et al., Medical Image Analysis 2022).

The weights were trained at 224 px with window 7. A smaller tile gets a window the size of its
last feature map, so 3 at 96 px, and keeps the position biases of the offsets that still occur.
"""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pgcidl._errors import PgcidlError
from pgcidl._units import Microns, TilePx, Tiling
from pgcidl.encoders.hub import WEIGHTS_FILES, read_weights
from pgcidl.encoders.spec import IMAGENET, EncoderSpec

if TYPE_CHECKING:
    from torch import Tensor, nn

REPOSITORY = "microsoft/swin-tiny-patch4-window7-224"
_REPOSITORY_22K = "timm/swin_tiny_patch4_window7_224.ms_in22k"
# CTransPath's authors publish this file outside any hub. The repository is a third party's.
CTRANSPATH_FILE = "ctranspath.pth"
_CTRANSPATH_REPOSITORY = "1aurent/swin_tiny_patch4_window7_224.CTransPath"
_STRIDE_PX = 32
_TRAINED_WINDOW = 7
_COMPUTED = ("relative_position_index", "attn_mask")  # timm makes these for the window's size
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
)


def convert_weights(source: dict[str, Tensor], window: int) -> dict[str, Tensor]:
    """Convert a `transformers` checkpoint to timm's state dict, for the given window size."""
    import torch

    renamed = {}
    for key, tensor in source.items():
        if ".key." in key or ".value." in key:
            continue
        if ".query." in key:
            parts = ("query", "key", "value")
            tensor = torch.cat([source[key.replace("query", part)] for part in parts])
        for old, new in _RENAMES:
            key = key.replace(old, new)
        renamed[key] = tensor
    return _adapted(renamed, window)


def _adapted(source: dict[str, Tensor], window: int) -> dict[str, Tensor]:
    """Convert a checkpoint of today's timm or an older one, without its classifier."""
    # timm merges patches at the start of a stage, and older layouts at the end of the one before.
    is_older = "layers.0.downsample.reduction.weight" in source
    converted = {}
    for key, tensor in source.items():
        if key.startswith(("head.", "classifier.")) or key.endswith(_COMPUTED):
            continue
        if key.endswith("relative_position_bias_table"):
            tensor = _crop_bias_table(tensor, window)
        if is_older and ".downsample." in key:
            _, stage, rest = key.split(".", 2)
            key = f"layers.{int(stage) + 1}.{rest}"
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


def _build_ctranspath(tile_px: TilePx) -> nn.Module:
    """Swin-T with a convolutional stem."""
    from torch import nn

    network: Any = _build(tile_px)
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
    weights = read_weights(REPOSITORY, folder)
    network = _build(tile_px, "skip")
    network.load_state_dict(convert_weights(weights, _window(tile_px)))
    return network


def _pretrained_22k(tile_px: TilePx, folder: Path | None) -> nn.Module:
    weights = read_weights(_REPOSITORY_22K, folder)
    network = _build(tile_px, "skip")
    network.load_state_dict(_adapted(weights, _window(tile_px)))
    return network


def _pretrained_ctranspath(tile_px: TilePx, folder: Path | None) -> nn.Module:
    stored: Any = read_weights(_CTRANSPATH_REPOSITORY, folder, (*WEIGHTS_FILES, CTRANSPATH_FILE))
    network = _build_ctranspath(tile_px)
    network.load_state_dict(_adapted(stored.get("model", stored), _window(tile_px)))
    return network


def is_tiny(config: dict[str, Any]) -> bool:
    """Whether this is a `transformers` config.json of Swin-T. Its defaults are Swin-T's."""
    tiny = {"embed_dim": 96, "depths": [2, 2, 6, 2], "window_size": _TRAINED_WINDOW}
    is_swin = config.get("model_type") == "swin"
    return is_swin and all(config.get(name, value) == value for name, value in tiny.items())


def _three_stages(name: str, third_blocks: int) -> EncoderSpec:
    """Swin-T cut within its third stage, which has six blocks. The first two have two each."""

    def cut(swin: Any) -> nn.Module:
        from pgcidl.encoders.tokens import StageMeans

        swin.layers[2].blocks = swin.layers[2].blocks[:third_blocks]
        return StageMeans(swin.patch_embed, swin.layers[:3])

    return replace(
        SWIN_TINY,
        name=name,
        build=lambda tile_px: cut(_build(tile_px)),
        pretrained=lambda tile_px, folder: cut(_pretrained(tile_px, folder)),
    )


SWIN_TINY = EncoderSpec(
    "swin-tiny",
    Tiling(Microns(96.0), TilePx(96)),
    *IMAGENET,
    build=_build,
    pretrained=_pretrained,
    repository=REPOSITORY,
    licence="Apache-2.0",
)
SWIN_TINY_22K = replace(
    SWIN_TINY,
    name="swin-tiny-22k",
    mean=(0.5, 0.5, 0.5),  # the PG-CIDL paper scales pixels to [−1, 1]
    std=(0.5, 0.5, 0.5),
    pretrained=_pretrained_22k,
    repository=_REPOSITORY_22K,
    licence="MIT",
)
SWIN_TINY_MID = _three_stages("swin-tiny-mid", third_blocks=6)
SWIN_TINY_SHORT = _three_stages("swin-tiny-short", third_blocks=2)
CTRANSPATH = EncoderSpec(
    "ctranspath",
    Tiling(Microns(256.0), TilePx(224)),
    *IMAGENET,
    build=_build_ctranspath,
    pretrained=_pretrained_ctranspath,
    repository=_CTRANSPATH_REPOSITORY,
    licence="GPL-3.0",
)
