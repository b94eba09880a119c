"""Layers that run faster on a CPU. docs/benchmarks.md has what each gains."""

import copy
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_VECTOR_LENGTH = 16
_USUAL_ROWS = 1024


class _Linear(nn.Linear):
    """A linear layer as a 1 × 1 convolution, for oneDNN. MKL's product is far slower on AMD."""

    def forward(self, values: Tensor) -> Tensor:
        plain = values.is_cpu and values.dtype == torch.float32
        if not plain or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
            return super().forward(values)
        image = values.reshape(len(values), -1, 1, self.in_features).permute(0, 3, 1, 2)
        image = functional.conv2d(image, self.weight[:, :, None, None], self.bias)
        return image.permute(0, 2, 3, 1).reshape(*values.shape[:-1], self.out_features)


class _Softmax(nn.Softmax):
    """A softmax that transposes rows too short to fill a vector register, as in a 3 × 3 window."""

    def forward(self, values: Tensor) -> Tensor:
        if not values.is_cpu or self.dim != -1 or values.shape[-1] >= _VECTOR_LENGTH:
            return super().forward(values)
        return values.flatten(0, -2).T.contiguous().softmax(0).T.reshape(values.shape)


class _PackedLinear(nn.Module):
    """A linear layer whose weights are laid out for oneDNN once, and not for every batch."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = layer.weight  # some models read these two directly
        self.bias = layer.bias
        weight = layer.weight.detach().to(dtype)
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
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


def is_plain_linear(layer: nn.Module) -> bool:
    return type(layer) in (nn.Linear, _Linear)


def with_cpu_kernels(network: nn.Module) -> nn.Module:
    """Switch the network's layers to the faster classes in place. Weights keep their names."""
    faster: dict[type, type] = {nn.Softmax: _Softmax}
    if torch.backends.mkldnn.is_available():
        faster[nn.Linear] = _Linear
    for layer in network.modules():
        layer.__class__ = faster.get(type(layer), type(layer))
    return network


def for_inference(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """A copy of a frozen network with packed layers. Below float32, run it under autocast."""
    from timm.layers import PatchEmbed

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
