"""Terms of the loss that `pgcidl-v1` and `pgcidl-v2` share."""

from torch import Tensor
from torch.nn import functional

_REHEARSED_MARGIN = 3.0  # the log-odds above normal tissue at which a tile is as likely lesion


def order_losses(logits: Tensor, truth: Tensor) -> Tensor:
    """The squared earth mover's distance (Hou, Yu and Samaras 2016) to one-hot labels (..., C)."""
    return (logits.softmax(-1) - truth).cumsum(-1).square().sum(-1)


def rehearsal_loss(values: Tensor, has_lesion: Tensor, in_lesion: Tensor) -> Tensor:
    """Binary cross-entropy of lesion tiles against the tiles of slides without that lesion.

    `values` (B, K) are single tiles' evidence, and `has_lesion` (B, K) is said of their slides.
    Evidence counts from the mean without the lesion, so nothing is gained by shifting all tiles.
    """
    without = (~has_lesion).to(values.dtype)
    centre = (values * without).sum(0) / without.sum(0).clamp(min=1)
    losses = functional.binary_cross_entropy_with_logits(
        values - centre - _REHEARSED_MARGIN, 1 - without, reduction="none"
    )
    return (losses * (~has_lesion | in_lesion[:, None])).sum(1).mean()
