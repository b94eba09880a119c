"""Step 1 of `pgcidl-paper`: k-means within one slide, under a positive semi-definite metric."""

import torch
from torch import Tensor, nn
from torch.nn import functional

GROUPS = 3
_MAX_ITERATIONS = 30  # a large bag with no clusters would drift on for hundreds
# Equal tiles can be projected to points that differ by float32 rounding; that is no structure.
_ROUNDING = 1e-5


class LearnedMetric(nn.Module):
    """The projection z -> Az, (..., D) -> (..., r): ‖Aa − Ab‖ is the distance under W = AᵀA.

    A is used at unit Frobenius norm. Otherwise scaling it up would lower the loss for ever.
    """

    def __init__(self, in_features: int, rank: int) -> None:
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(rank, in_features) / in_features**0.5)

    def forward(self, vectors: Tensor) -> Tensor:
        return vectors @ (self.matrix / self.matrix.norm()).to(vectors.dtype).T


def euclidean_metric(vectors: Tensor) -> Tensor:
    """The ablation of `LearnedMetric`: A is the identity, at the same unit norm."""
    return vectors / vectors.shape[-1] ** 0.5


@torch.no_grad()
def k_means(points: Tensor) -> Tensor:
    """Cluster points into three groups, whatever their order: (N, r) -> (N,).

    Lloyd's iterations, started from equal cuts of the range along the first principal axis.
    A group that is empty stays empty.
    """
    # In float64 the order of summation is too slight to move a point across a boundary.
    centred = points.to(torch.float64, copy=True)
    centred -= centred.mean(0)
    scatter = centred.T @ centred
    # Written so that values that are not finite end here too, and show in the logits.
    if not scatter.trace().sqrt() > _ROUNDING * points.norm():
        return points.new_zeros(len(points), dtype=torch.long)
    groups = equal_cuts(centred @ _principal_axis(scatter))
    sums, counts = group_sums(centred, groups)
    columns = centred.to(points.dtype).T
    membership = torch.eye(GROUPS, dtype=sums.dtype, device=sums.device)
    for _ in range(_MAX_ITERATIONS):
        nearest = _nearest_centre(columns, sums, counts)
        (moved,) = (nearest != groups).nonzero(as_tuple=True)
        if not len(moved):
            break
        change = membership[nearest[moved]] - membership[groups[moved]]
        sums.addmm_(change.T, centred[moved])
        counts += change.sum(0)
        groups = nearest
    return groups


def _nearest_centre(columns: Tensor, sums: Tensor, counts: Tensor) -> Tensor:
    """The index of each point's nearest centre: (r, N), (K, r), (K,) -> (N,)."""
    centres = (sums / counts.clamp(min=1)[:, None]).to(columns.dtype)
    # ‖p − c‖² without ‖p‖², which is the same for every centre.
    offsets = centres.square().sum(1).masked_fill(counts == 0, torch.inf)
    first, second, third = torch.addmm(offsets[:, None], centres, columns, alpha=-2)
    # Several times quicker than argmin over so short an axis.
    return (second < first).long().masked_fill(third < first.minimum(second), 2)


def equal_cuts(values: Tensor) -> Tensor:
    """Which third of their range each value is in: (N,) -> (N,)."""
    low, high = values.aminmax()
    return ((values - low) / (high - low) * GROUPS).long().clamp(max=GROUPS - 1)


def group_sums(vectors: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's sum (K, D) and count (K,), from `vectors` (N, D) and `groups` (N,).

    It is a matrix product, because scattering is not deterministic on a GPU.
    """
    members = functional.one_hot(groups, GROUPS).to(vectors.dtype)
    return members.T @ vectors, members.sum(0)


def _principal_axis(scatter: Tensor) -> Tensor:
    axis = torch.linalg.eigh(scatter).eigenvectors[:, -1]
    # The solver may return either sign, and that would number the groups the other way round.
    return axis * axis[axis.abs().argmax()].sign()
