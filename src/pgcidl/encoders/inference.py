"""Faster inference with frozen weights on x86 CPUs: packed oneDNN layers, fused Swin blocks."""

import copy
from itertools import chain
from typing import Any

import torch
from timm.layers import Mlp, PatchEmbed
from timm.models.swin_transformer import SwinTransformerBlock, window_partition
from torch import Tensor, nn

from pgcidl.encoders.cpu_kernels import is_plain_linear

_USUAL_ROWS = 1024


def for_inference(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """A faster copy of the network that shares its weights. Below float32, use autocast."""
    if missing_instructions(dtype):
        return network
    shared: dict[int, Any] = {id(t): t for t in chain(network.parameters(), network.buffers())}
    network = copy.deepcopy(network, shared)
    for parent in reversed(list(network.modules())):  # each after its children
        for name, layer in parent.named_children():
            if is_plain_linear(layer):
                setattr(parent, name, _PackedLinear(layer, dtype))
            elif type(layer) is SwinTransformerBlock and _has_whole_windows(layer):
                setattr(parent, name, _SwinBlock(layer, dtype))
            elif type(layer) is PatchEmbed or name == "patch_embed":
                setattr(parent, name, _InFloat32(layer))
        _fuse_gelu(parent)
    return network


def missing_instructions(dtype: torch.dtype) -> str:
    """What this CPU lacks for packed layers in `dtype`, or "" if nothing."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return "the CPU is not x86 with AVX2"
    if not torch.backends.mkldnn.is_available():
        raise RuntimeError("PyTorch was built without oneDNN")
    is_supported = dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return "" if is_supported else "the CPU has no bfloat16 instructions"


class _PackedLinear(nn.Module):
    """A linear layer whose weights are laid out for oneDNN once, and not for every batch."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias  # some models read these directly
        self._packed = torch.ops.mkldnn._reorder_linear_weight(
            layer.weight.detach().to(dtype), _USUAL_ROWS
        )
        self._bias = None if layer.bias is None else layer.bias.detach().to(dtype)
        self.then_gelu = False

    def forward(self, values: Tensor) -> Tensor:
        then: Any = ("gelu", [], "none") if self.then_gelu else ("none", [], "")
        values = values.to(self._packed.dtype).contiguous()
        return torch.ops.mkldnn._linear_pointwise(values, self._packed, self._bias, *then)


def _fuse_gelu(mlp: Any) -> None:
    is_usual = type(mlp) is Mlp and type(mlp.act) is nn.GELU and mlp.act.approximate == "none"
    if is_usual and isinstance(mlp.fc1, _PackedLinear):
        mlp.fc1.then_gelu, mlp.act = True, nn.Identity()


class _InFloat32(nn.Module):
    """Runs a layer outside autocast. Rounding the pixels costs much fidelity and saves little."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def __getattr__(self, name: str) -> Any:
        layer = super().__getattr__("layer")
        return layer if name == "layer" else getattr(layer, name)

    def forward(self, pixels: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return self.layer(pixels)


def _has_whole_windows(block: Any) -> bool:
    sides = zip(block.input_resolution, block.window_size, strict=True)
    return not block.dynamic_mask and not any(side % window for side, window in sides)


class _SwinBlock(nn.Module):
    """A Swin block with shift and windows as one reordering, and bias and mask as one table."""

    def __init__(self, block: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.block, (height, width) = block, block.input_resolution
        places = torch.arange(height * width).view(1, height, width, 1)
        shifted = places.roll([-shift for shift in block.shift_size], (1, 2))
        self._order = window_partition(shifted, block.window_size).flatten()
        self._back = self._order.argsort()
        bias = block.attn._get_rel_pos_bias().detach()
        bias = bias if block.attn_mask is None else bias + block.attn_mask[:, None]
        self._bias = bias.expand(height * width // block.window_area, -1, -1, -1).to(dtype)

    def forward(self, grid: Tensor) -> Tensor:
        block, attention, (_, heads, area, _) = self.block, self.block.attn, self._bias.shape
        tokens = grid.to(self._bias.dtype).flatten(1, 2)
        mixed = attention.qkv(block.norm1(tokens).index_select(1, self._order))
        query, key, value = mixed.view(-1, area, 3, heads, mixed.shape[-1] // 3 // heads).unbind(2)
        products = query.transpose(1, 2) @ key.permute(0, 2, 3, 1)
        logits = self._bias.add(products.view(-1, *self._bias.shape), alpha=attention.scale)
        attended = attention.softmax(logits).view_as(products) @ value.transpose(1, 2)
        attended = attended.transpose(1, 2).flatten(2).view(len(tokens), len(self._back), -1)
        tokens = tokens + attention.proj(attended.index_select(1, self._back))
        return tokens.add_(block.mlp(block.norm2(tokens))).view_as(grid)
