"""A tile's vector, cell by cell. It is a mean of tokens, so linear evidence splits exactly."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl._units import CELL_PX
from pgcidl.encoders.encoder import Encoder
from pgcidl.encoders.stages import StageMeans


@torch.no_grad()
def cell_vectors(encoder: Encoder, pixels: Tensor) -> Tensor:
    """Each cell's vector, of which the tile's is the mean: (B, 3, P, P) -> (B, D, n, n)."""
    assert isinstance(encoder.network, StageMeans)
    stages = encoder.network.tokens((pixels - encoder.mean) / encoder.std)
    return torch.cat([_on_cells(tokens, encoder.tile_px // CELL_PX) for tokens in stages], 1)


class CellEvidence(nn.Module):
    """A network that gives a tile's vector, and after it R + 1 planes of its n × n cells.

    The planes are the cells' products with `rows` (R, D), and their darkest colour from 0 to 1.
    """

    rows: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, encoder: Encoder, rows: Tensor) -> None:
        super().__init__()
        assert isinstance(encoder.network, StageMeans)
        self.network = encoder.network
        for name, tensor in {"rows": rows, "mean": encoder.mean, "std": encoder.std}.items():
            self.register_buffer(name, tensor.to(encoder.mean))

    def forward(self, pixels: Tensor) -> Tensor:
        stages, side = self.network.tokens(pixels), pixels.shape[-1] // CELL_PX
        with torch.autocast(pixels.device.type, enabled=False):
            means = [tokens.mean((1, 2), dtype=pixels.dtype) for tokens in stages]
            parts = zip(stages, self.rows.split([mean.shape[1] for mean in means], 1), strict=True)
            planes = [_on_cells(tokens.to(rows.dtype) @ rows.T, side) for tokens, rows in parts]
            colours = functional.avg_pool2d(pixels * self.std + self.mean, CELL_PX)
            evidence = torch.stack(planes).sum(0)
            return torch.cat([*means, evidence.flatten(1), colours.amin(1).flatten(1)], 1)


def _on_cells(tokens: Tensor, side: int) -> Tensor:
    """Average smaller tokens and repeat larger ones: (B, h, w, K) -> (B, K, side, side)."""
    planes = tokens.permute(0, 3, 1, 2)
    if planes.shape[-1] >= side:
        return functional.avg_pool2d(planes, planes.shape[-1] // side)
    return functional.interpolate(planes, side)
