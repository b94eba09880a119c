"""A network's parameters by stage, from the input to the output."""

from torch import nn


def stages_of(network: nn.Module) -> list[list[nn.Parameter]]:
    """timm's stages, which in a vision transformer are its blocks; or else the top-level parts.

    The stem belongs to the first stage, and a lone normalisation to the stage before it.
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
