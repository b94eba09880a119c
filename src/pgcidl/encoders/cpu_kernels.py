"""Replacements for `nn.Linear` and `nn.Softmax` that run faster on a CPU."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_VECTOR_LENGTH = 16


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
