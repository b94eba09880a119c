"""Partial whitening, which damps the directions of most variance: stain and tissue type."""

from collections.abc import Iterable

import torch
from torch import Tensor

_KNEE = 2.0  # directions with less variance than this keep their length; a feature has 1


def partial_whitening(bags: Iterable[Tensor]) -> Tensor:
    """The matrix (I + Σ / knee)^-½, (D, D), with Σ the second moment of standardised tiles (N, D).

    Lesions vary less than stain and tissue type, so they stand out more. Full whitening would
    enlarge the faint directions, which a few slides cannot pin down.
    """
    products, count = torch.zeros((), dtype=torch.float64), 0
    for tiles in bags:
        products, count = products + (tiles.T @ tiles).double(), count + len(tiles)
    variances, axes = torch.linalg.eigh(products / count)
    return (axes * (1 + variances / _KNEE).rsqrt()) @ axes.T
