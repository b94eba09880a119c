"""What PG-CIDL knows of its training slides, and how it divides them into inner folds."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from pgcidl.models.bag import Bag
from pgcidl.models.contract import LabelledBags
from pgcidl.models.pgcidl.hospitals import site_directions
from pgcidl.models.pgcidl.samples import Sample, Sampler, sample_outlines
from pgcidl.models.summary import Origin

INNER_FOLDS = 5


@dataclass(frozen=True)
class Cohort:
    """B training slides: their `labels` (B,), `origins`, and mean features `means` (B, D).

    The tiles' second moment has the eigenvalues `variances` (D,), along the columns of `axes`.
    """

    labels: Tensor
    origins: Sequence[Origin]
    means: Tensor
    variances: Tensor
    axes: Tensor
    has_positions: bool
    outlines: Sample | None
    _by_site: dict[tuple[str, ...], Tensor] = field(default_factory=dict)

    @classmethod
    def surveyed(cls, training: LabelledBags, sampler: Sampler) -> tuple[Self, Sample]:
        """The cohort and its first sample of tiles, from one pass. The sample gives the rest."""
        labels = []
        origins = []
        are_placed = []
        outlined = {}

        def bags() -> Iterator[Bag]:
            for number, (bag, label) in enumerate(training):
                labels.append(label)
                origins.append(bag.origin or Origin(str(number)))
                are_placed.append(bag.cells is not None or bag.tiles == 1)
                if bag.outline:
                    outlined[number] = bag.outline.scaled_as(bag)
                yield bag

        tiles = sampler.draw(bags())
        variances, axes = torch.linalg.eigh(tiles.second_moment())
        cohort = cls(
            labels=torch.tensor(labels),
            origins=origins,
            means=tiles.by_slide(tiles.vectors),
            variances=variances.clamp(min=0),
            axes=axes,
            has_positions=all(are_placed),
            outlines=sample_outlines(outlined),
        )
        return cohort, tiles

    @property
    def sites(self) -> list[str]:
        return [origin.site for origin in self.origins]

    def folds_by_patient(self) -> Tensor:
        return self._dealt([origin.patient for origin in self.origins])

    def folds_by_site(self) -> Tensor:
        """Whole sites, if each class has enough. Only they show what holds in a new hospital."""
        site_of = {origin.patient: origin.site or origin.patient for origin in self.origins}
        known = {pair for pair in zip(self.labels.tolist(), self.sites, strict=True) if pair[1]}
        counts = Counter(label for label, _ in known)
        if min(counts[label] for label in self.labels.tolist()) < INNER_FOLDS:
            return self.folds_by_patient()
        return self._dealt([site_of[origin.patient] for origin in self.origins])

    def weights(self, labels: Tensor, learns: Tensor, evens_sites: bool) -> Tensor:
        """Each slide's weight in each copy that `learns` (B, copies) from it, with a sum of 1.

        All classes of `labels` (B,) weigh the same, and a slide with the label -1 weighs nothing.
        """
        weights = (learns & (labels >= 0)[:, None]).float()
        if evens_sites:  # one large hospital must not define a class
            pairs = list(zip(labels.tolist(), self.sites, strict=True))
            sizes = Counter(pairs)
            weights = weights * torch.tensor([sizes[pair] for pair in pairs])[:, None].rsqrt()
        same_class = (labels[:, None] == labels.unique()).float()
        weights = weights / (same_class @ (same_class.T @ weights)).clamp(min=1e-12)
        return weights / weights.sum(0).clamp(min=1e-12)

    def site_directions(self, learns: Tensor) -> Tensor:
        """How sites differ (R, D) among the slides that a copy `learns` (B,) from."""
        pairs = zip(self.sites, learns.tolist(), strict=True)
        sites = tuple(site if is_learnt else "" for site, is_learnt in pairs)
        if sites not in self._by_site:
            self._by_site[sites] = site_directions(self.means, self.labels.tolist(), sites).float()
        return self._by_site[sites]

    def _dealt(self, groups: Sequence[str]) -> Tensor:
        """Each slide's fold. Groups are dealt in turn, class by class and from the largest."""
        labels = defaultdict(list)
        for group, label in zip(groups, self.labels.tolist(), strict=True):
            labels[group].append(label)
        order = sorted(labels, key=lambda group: (min(labels[group]), -len(labels[group]), group))
        fold_of = {group: place % INNER_FOLDS for place, group in enumerate(order)}
        return torch.tensor([fold_of[group] for group in groups])
