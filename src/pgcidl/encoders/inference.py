"""Faster inference with frozen weights on x86 CPUs, by linear layers packed for oneDNN."""

import copy
from itertools import chain
from typing import Any

import torch
from timm.layers import PatchEmbed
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
            elif type(layer) is PatchEmbed or name == "patch_embed":
                setattr(parent, name, _InFloat32(layer))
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

    def forward(self, values: Tensor) -> Tensor:
        values = values.to(self._packed.dtype).contiguous()
        return torch.ops.mkldnn._linear_pointwise(values, self._packed, self._bias, "none", [], "")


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
