"""Dropout that draws one random byte for each value."""

import torch
from torch import Tensor, nn

_LEVELS = 256


class ByteDropout(nn.Module):
    """`nn.Dropout` for a `rate` that is a multiple of 1/256.

    On a CPU, drawing a whole random number for each value slows CLAM's training.
    """

    def __init__(self, rate: float) -> None:
        super().__init__()
        self._lowest_kept = round(rate * _LEVELS)

    def forward(self, values: Tensor) -> Tensor:
        if not (self.training and self._lowest_kept):
            return values
        words = values.new_empty((values.numel() + 7) // 8, dtype=torch.int64)
        draws = words.random_(-(2**63), None).view(torch.uint8)[: values.numel()]
        kept = draws.ge_(self._lowest_kept).view(values.shape).to(values.dtype)
        return values * kept.mul_(_LEVELS / (_LEVELS - self._lowest_kept))
