"""A network's stages: the parameters of each, and a feature vector made from the early ones."""

import torch
from torch import Tensor, nn


def stages_of(network: nn.Module) -> list[list[nn.Parameter]]:
    """Group a network's parameters by stage, from the input to the output.

    The stages are timm's, which in a vision transformer are its blocks, or else the top-level
    modules. The stem belongs to the first stage, and a lone normalisation to the stage before it.
    """
    from timm.models import group_parameters

    network = getattr(network, "timm_model", network)
    if matcher := getattr(network, "group_matcher", None):
        stem, *parts = group_parameters(network, matcher(coarse=True), return_values=True).values()
    else:
        stem = list(network.parameters(recurse=False))
        parts = [list(child.parameters()) for child in network.children()]
    stages = [stem + (parts[0] if parts else [])]
    for part in parts[1:]:
        if any(parameter.ndim > 1 for parameter in part):
            stages.append(part)
        else:
            stages[-1] += part
    return stages


class StageMeans(nn.Module):
    """Concatenates the mean token of each of a network's stages: (B, 3, P, P) -> (B, Σ widths).

    It is meant for the early stages, which keep texture that the last one discards.
    """

    def __init__(self, patch_embed: nn.Module, layers: nn.Module) -> None:
        super().__init__()
        self.patch_embed, self.layers = patch_embed, layers

    def forward(self, pixels: Tensor) -> Tensor:
        dtype = pixels.dtype  # also under autocast
        return torch.cat([tokens.mean((1, 2), dtype=dtype) for tokens in self.tokens(pixels)], 1)

    def tokens(self, pixels: Tensor) -> list[Tensor]:
        """Each stage's tokens, (B, h, w, width)."""
        stages = [self.patch_embed(pixels)]
        for stage in self.layers.children():
            stages.append(stage(stages[-1]))
        return stages[1:]

    def group_matcher(self, coarse: bool) -> dict[str, str]:
        """Patterns for the parameter names of each stage, in timm's convention."""
        return {"stem": "^patch_embed", "blocks": r"^layers\.(\d+)"}


class ConvolutionalStageMeans(StageMeans):
    """The same for stages whose channels come first, as a ConvNeXt's do."""

    def tokens(self, pixels: Tensor) -> list[Tensor]:
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        return [planes.permute(0, 2, 3, 1) for planes in super().tokens(pixels)]
