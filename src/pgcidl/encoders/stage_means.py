"""A tile's vector from a Swin's early stages, which keep texture that the last one discards."""

import torch
from torch import Tensor, nn


class StageMeans(nn.Module):
    """Each stage's tokens averaged, and the averages joined: (B, 3, P, P) -> (B, Σ widths)."""

    def __init__(self, patch_embed: nn.Module, layers: nn.Module) -> None:
        super().__init__()
        self.patch_embed, self.layers = patch_embed, layers

    def forward(self, pixels: Tensor) -> Tensor:
        tokens, means = self.patch_embed(pixels), []
        for stage in self.layers.children():
            tokens = stage(tokens)
            means.append(tokens.mean((1, 2), dtype=pixels.dtype))  # also under autocast
        return torch.cat(means, 1)

    def group_matcher(self, coarse: bool) -> dict[str, str]:
        """The stages, as timm's models name theirs."""
        return {"stem": "^patch_embed", "blocks": r"^layers\.(\d+)"}
