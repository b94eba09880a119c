"""Folding the list of tiles into a square for convolutions. It is not the slide's real layout."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


def square_side(count: int) -> int:
    return math.isqrt(count - 1) + 1


def squared(tokens: Tensor) -> Tensor:
    """Pad the tokens to a square number of rows, with copies of the first rows."""
    copies = square_side(len(tokens)) ** 2 - len(tokens)
    return torch.cat([tokens, tokens[:copies]])


def unsquared(scores: Tensor, count: int) -> Tensor:
    """Undo `squared` for scores, by adding each copy's to its original's: (s²,) -> (count,)."""
    return scores[:count] + functional.pad(scores[count:], (0, 2 * count - len(scores)))


class GridConv(nn.Module):
    """The input plus one depthwise convolution of each size: (s², W) -> (s², W)."""

    def __init__(self, width: int, *sizes: int) -> None:
        super().__init__()
        self.filters = nn.ModuleList(
            nn.Conv2d(width, width, size, padding=size // 2, groups=width) for size in sizes
        )

    def forward(self, tokens: Tensor) -> Tensor:
        side = math.isqrt(len(tokens))
        grid = tokens.reshape(1, side, side, -1).permute(0, 3, 1, 2)
        filtered = sum((layer(grid) for layer in self.filters), grid)
        return filtered.permute(0, 2, 3, 1).reshape(tokens.shape)


def filtered_along_rows(tokens: Tensor, taps: Tensor) -> Tensor:
    """Convolve along n, with zero padding and one filter a head: (B, n, W), (heads, k) -> same."""
    width = tokens.shape[-1]
    kernel, reach = taps.repeat_interleave(width // len(taps), 0), taps.shape[1] // 2
    # On a CPU, only a narrow filter without padding has a fast gradient: so one padded column.
    column = functional.pad(tokens, (0, 0, reach, reach))[:, :, None].permute(0, 3, 1, 2)
    column = functional.conv2d(column, kernel[:, None, :, None], groups=width)
    return column.permute(0, 2, 3, 1)[:, :, 0]
