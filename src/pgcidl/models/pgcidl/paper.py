"""PG-CIDL as published: grouping by k-means, the groups' effects, and the model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.models.bag import Bag
from pgcidl.models.contract import Grouping, Progress, Recipe, SlideModel, SlideOutput, Task, Traits
from pgcidl.models.options import at_least_one, checked, non_negative, one_of, require
from pgcidl.models.pgcidl import CITATION

GROUPS = 3
_FIXED_WEIGHTS = 0.6, 0.3, 0.1
_MAX_ITERATIONS = 30  # a large bag with no clusters would drift on for hundreds
# Equal tiles can be projected to points that differ by float32 rounding; that is no structure.
_ROUNDING = 1e-5
_VANISHED = 1e-12  # below this total effect, float64 rounding would decide the weights


def kullback_leibler(whole: Tensor, without: Tensor) -> Tensor:
    """The Kullback–Leibler divergence, Σ_c P (log P − log Q)."""
    return (whole.exp() * (whole - without)).sum(-1)


def jensen_shannon(whole: Tensor, without: Tensor) -> Tensor:
    """The Jensen–Shannon divergence: the mean of KL(P ‖ M) and KL(Q ‖ M), M = (P + Q) / 2."""
    middle = torch.logaddexp(whole, without) - math.log(2)
    return (kullback_leibler(whole, middle) + kullback_leibler(without, middle)) / 2


def hellinger(whole: Tensor, without: Tensor) -> Tensor:
    """The Hellinger distance, ‖√P − √Q‖ / √2."""
    return ((whole / 2).exp() - (without / 2).exp()).norm(dim=-1) / math.sqrt(2)


def cosine(whole: Tensor, without: Tensor) -> Tensor:
    """The cosine distance, as half the squared distance of unit vectors to avoid cancellation."""
    gap = functional.normalize(whole.exp(), dim=-1) - functional.normalize(without.exp(), dim=-1)
    return gap.square().sum(-1) / 2


# Each maps log-probabilities of the whole slide (C,), and without each group (K, C), to (K,).
DIVERGENCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "kl": kullback_leibler,
    "cosine": cosine,
    "hellinger": hellinger,
    "jensen-shannon": jensen_shannon,
}


@dataclass(frozen=True, kw_only=True)
class PaperOutput(SlideOutput):
    """An output with `separation`, d_W(mean of the tumour group, mean of all other tiles)."""

    separation: Tensor


class PaperPgcidl(SlideModel):
    """PG-CIDL as published: groups the tiles, and weights each group by its effect on the output.

    Li, Bozorgtabar, Ping, Huang and Qin, "Positive Semi-definite Latent Factor
    Grouping-Boosted Cluster-reasoning Instance Disentangled Learning for WSI Representation".

    1. Group the tiles by k-means under d_W(a, b) = ‖A(a − b)‖.
    2. D_k = KL(f(mean of all z) ‖ f(mean of the z outside group k)), and w_k = D_k / Σ D.
    3. Predict f((1/N) Σ_k w_k Σ_{i∈k} z_i), with the same linear layer f.

    The loss is cross-entropy − γ · separation. docs/method.md lists the choices that the paper
    leaves open, and where training departs from it.
    """

    @dataclass(frozen=True)
    class Options:
        grouping: str = one_of("learned", "euclidean", default="learned")
        rank: int = at_least_one(64)
        effect: str = checked("kl", DIVERGENCES.__contains__, f"one of {', '.join(DIVERGENCES)}")
        weighting: str = one_of("effect", "fixed", default="effect")
        fixed_weights: tuple[float, ...] = _FIXED_WEIGHTS
        gamma: float = non_negative(0.1)

        def __post_init__(self) -> None:
            weights = self.fixed_weights
            falls = len(weights) == GROUPS and math.inf > weights[0] >= weights[1] >= weights[2] > 0
            wanted = "three positive numbers in falling order, such as 0.6,0.3,0.1"
            require(falls, "fixed_weights", wanted)
            is_consistent = self.weighting == "fixed" or weights == _FIXED_WEIGHTS
            require(is_consistent, "weighting", "fixed for fixed_weights to be used")

    options: Options
    traits = Traits(
        citation=CITATION,
        map_caveat=(
            "Red here is the group of tiles whose removal changes the prediction most. Every "
            "slide has such a group, a normal slide too, and a large group is favoured whatever it "
            "holds. The map shows how this model decided; it is not an outline of the lesion."
        ),
        needs_classes=True,
        end_to_end_recipes=("paper", "warm"),
    )
    recipe = Recipe(
        epochs=10,
        optimiser=torch.optim.AdamW,
        optimiser_name="AdamW",
        learning_rate=2e-3,
        schedule=lambda progress: 1 - progress.done,
        max_gradient_norm=5.0,
    )

    def __init__(self, task: Task, options: Options) -> None:
        super().__init__(task, options)
        width = task.in_features
        self.classifier = nn.Linear(width, task.classes)
        rank = max(1, min(options.rank, width - 1))
        is_learned = options.grouping == "learned"
        self.metric = LearnedMetric(width, rank) if is_learned else euclidean_metric

    def forward(self, features: Tensor, cells: Tensor | None = None) -> PaperOutput:
        self.check_bag(features)
        # Effects are small differences of probabilities, which half precision would round away.
        with torch.autocast(features.device.type, enabled=False):
            return self._reason(features.to(torch.promote_types(features.dtype, torch.float32)))

    def _reason(self, features: Tensor) -> PaperOutput:
        with torch.no_grad():
            groups = k_means(self.metric(features))
        sums, counts = (total.double() for total in group_sums(features, groups))
        effect = self._effects(sums, counts)
        # Tumour has the largest effect and background the least, and empty groups come last.
        order = effect.detach().masked_fill(counts == 0, -1).argsort(descending=True, stable=True)
        # From here on, row k belongs to factor k.
        sums = sums[order]
        counts = counts[order]
        effect = effect[order]
        factors = order.argsort()[groups]
        weights = self._weights(effect, counts > 0)
        vector = weights @ sums / len(features)

        dtype = features.dtype
        scores = features @ self.classifier.weight.to(dtype).T
        return PaperOutput(
            logits=self._logits(vector).to(dtype),
            vector=vector.to(dtype),
            scores=scores,
            bias=self.classifier.bias,
            contributions=scores * (weights[factors, None] / len(features)).to(dtype),
            grouping=Grouping(factors, effect, weights),
            separation=self._separation(sums, counts).to(dtype),
        )

    def _logits(self, vectors: Tensor) -> Tensor:
        return vectors @ self.classifier.weight.double().T + self.classifier.bias.double()

    def _effects(self, sums: Tensor, counts: Tensor) -> Tensor:
        whole = self._logits(sums.sum(0) / counts.sum()).log_softmax(-1)
        without = self._logits(leave_one_out_means(sums, counts)).log_softmax(-1)
        return DIVERGENCES[self.options.effect](whole, without).clamp(min=0) * (counts > 0)

    def _weights(self, effect: Tensor, occupied: Tensor) -> Tensor:
        """w_k = D_k / Σ D, (K,). If all effects vanish, the occupied groups share equally."""
        if self.options.weighting == "fixed":
            effect = effect.new_tensor(self.options.fixed_weights) * occupied
        effect = torch.where(effect.sum() > _VANISHED, effect, occupied.to(effect.dtype))
        return effect / effect.sum()

    def _separation(self, sums: Tensor, counts: Tensor) -> Tensor:
        gap = sums[0] / counts[0] - leave_one_out_means(sums, counts)[0]
        has_other_tiles = counts[1] > 0
        return self.metric(gap).norm() * has_other_tiles

    def loss(self, bags: Sequence[Bag], labels: Tensor, progress: Progress) -> Tensor:
        outputs = [self(bag.features) for bag in bags]
        logits = torch.stack([output.logits for output in outputs])
        separation = torch.stack([output.separation for output in outputs]).mean()
        return self.task.loss(logits, labels) - self.options.gamma * separation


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
    axis = torch.linalg.eigh(scatter).eigenvectors[:, -1]
    # The solver may return either sign, and that would number the groups the other way round.
    along = centred @ (axis * axis[axis.abs().argmax()].sign())
    low, high = along.aminmax()
    groups = ((along - low) / (high - low) * GROUPS).long().clamp(max=GROUPS - 1)
    sums, counts = group_sums(centred, groups)
    rounded = centred.to(points.dtype)
    membership = torch.eye(GROUPS, dtype=sums.dtype, device=sums.device)
    for _ in range(_MAX_ITERATIONS):
        nearest = _nearest_centre(rounded, sums, counts)
        (moved,) = (nearest != groups).nonzero(as_tuple=True)
        if not len(moved):
            break
        change = membership[nearest[moved]] - membership[groups[moved]]
        sums.addmm_(change.T, centred[moved])
        counts += change.sum(0)
        groups = nearest
    return groups


def _nearest_centre(points: Tensor, sums: Tensor, counts: Tensor) -> Tensor:
    """The index of each point's nearest centre: (N, r), (K, r), (K,) -> (N,)."""
    centres = (sums / counts.clamp(min=1)[:, None]).to(points.dtype)
    # ‖p − c‖² without ‖p‖², which is the same for every centre.
    offsets = centres.square().sum(1).masked_fill(counts == 0, torch.inf)
    return torch.addmm(offsets, points, centres.T, alpha=-2).argmin(1)


def group_sums(vectors: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's sum (K, D) and count (K,), from `vectors` (N, D) and `groups` (N,).

    It is a matrix product, because scattering is not deterministic on a GPU.
    """
    members = functional.one_hot(groups, GROUPS).to(vectors.dtype)
    return members.T @ vectors, members.sum(0)


def leave_one_out_means(sums: Tensor, counts: Tensor) -> Tensor:
    """Mean of the bag without each group in turn: (K, D), (K,) -> (K, D)."""
    remaining = (counts.sum() - counts).clamp(min=1)
    return (sums.sum(0) - sums) / remaining[:, None]
