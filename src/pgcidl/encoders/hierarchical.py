"""The networks of the presets that need code: ConvNeXt-T, Swin-T and CTransPath.

Each is made for a tile size, and has random weights unless it is given a repository's.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from pgcidl._errors import PgcidlError
from pgcidl._units import TilePx

if TYPE_CHECKING:
    from torch import Tensor, nn

_CONVNEXT_STRIDE_PX = 16  # of the third stage
_SWIN_STRIDE_PX = 32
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


def convnext(tile_px: TilePx, weights: dict[str, Tensor] | None) -> nn.Module:
    """ConvNeXt-T (Liu et al., CVPR 2022), cut after its third stage."""
    import timm

    from pgcidl.encoders.tokens import StageMeans

    if tile_px % _CONVNEXT_STRIDE_PX:
        raise PgcidlError(
            f"ConvNeXt would cut the edges off tiles of {tile_px} px. Set --tile-px to a "
            f"multiple of {_CONVNEXT_STRIDE_PX}."
        )
    whole: Any = timm.create_model("convnext_tiny", num_classes=0)
    network = StageMeans(whole.stem, whole.stages[:3], channel_axis=1)
    if weights is not None:
        renamed = {
            name.replace("stem.", "patch_embed.").replace("stages.", "layers."): tensor
            for name, tensor in weights.items()
        }
        network.load_state_dict({name: renamed[name] for name in network.state_dict()})
    return network


def swin(tile_px: TilePx, weights: dict[str, Tensor] | None) -> Any:
    """Swin-T (Liu et al., ICCV 2021).

    The weights were trained at 224 px with window 7. A smaller tile gets a window the size of its
    last feature map, so 3 at 96 px, and keeps the position biases of the offsets that still occur.
    """
    import timm

    from pgcidl.encoders.cpu_kernels import with_cpu_kernels

    settings: dict[str, Any] = {"img_size": tile_px, "window_size": _window(tile_px)}
    if weights is not None:
        settings["weight_init"] = "skip"
    network = timm.create_model("swin_tiny_patch4_window7_224", num_classes=0, **settings)
    if weights is not None:
        network.load_state_dict(convert_weights(weights, _window(tile_px)))
    return with_cpu_kernels(network)


def cut_swin(third_blocks: int, tile_px: TilePx, weights: dict[str, Tensor] | None) -> nn.Module:
    """Swin-T cut within its third stage, which has six blocks. The first two have two each."""
    from pgcidl.encoders.tokens import StageMeans

    whole = swin(tile_px, weights)
    whole.layers[2].blocks = whole.layers[2].blocks[:third_blocks]
    return StageMeans(whole.patch_embed, whole.layers[:3])


def ctranspath(tile_px: TilePx, weights: dict[str, Any] | None) -> nn.Module:
    """CTransPath (Wang et al., Medical Image Analysis 2022): Swin-T with a convolutional stem."""
    from torch import nn

    network = swin(tile_px, None)
    network.patch_embed.proj = nn.Sequential(
        nn.Conv2d(3, 12, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(12),
        nn.ReLU(),
        nn.Conv2d(12, 24, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(24),
        nn.ReLU(),
        nn.Conv2d(24, 96, 1),
    )
    if weights is not None:
        network.load_state_dict(convert_weights(weights.get("model", weights), _window(tile_px)))
    return network


def convert_weights(source: dict[str, Tensor], window: int) -> dict[str, Tensor]:
    """Convert a Swin of `transformers` or of any timm to today's timm, without its classifier."""
    import torch

    converted = {}
    # timm merges patches at the start of a stage, and the others at the end of the one before.
    merges_last = any(key.endswith("layers.0.downsample.reduction.weight") for key in source)
    for key, tensor in source.items():
        if key.startswith(("head.", "classifier.")) or key.endswith(_COMPUTED):
            continue
        if ".key." in key or ".value." in key:
            continue
        if ".query." in key:
            parts = ("query", "key", "value")
            tensor = torch.cat([source[key.replace("query", part)] for part in parts])
        if key.endswith("relative_position_bias_table"):
            tensor = _crop_bias_table(tensor, window)
        for old, new in _RENAMES:
            key = key.replace(old, new)
        if merges_last and ".downsample." in key:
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
    if tile_px % _SWIN_STRIDE_PX or tile_px < 2 * _SWIN_STRIDE_PX:
        raise PgcidlError(
            f"Swin cannot take tiles of {tile_px} px. Set --tile-px to a multiple of "
            f"{_SWIN_STRIDE_PX}, from {2 * _SWIN_STRIDE_PX} up."
        )
    return min(_TRAINED_WINDOW, tile_px // _SWIN_STRIDE_PX)
