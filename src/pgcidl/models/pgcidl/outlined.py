"""Completing `pgcidl-v2`'s map from the training slides' outlines."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pgcidl.models.bag import Bag
from pgcidl.models.pgcidl.out_of_fold import OutOfFold
from pgcidl.models.pgcidl.regions import BACKGROUND, MICROENVIRONMENT, TUMOUR
from pgcidl.models.pgcidl.tissue import Samples, fit_tissue, has_two_tissues, overlap

_CLEARLY = 0.05  # of Dice


def fit_outlined(fitting: OutOfFold) -> None:
    """Fit the tissue rows in place, and let them group the tiles unless the regions are better.

    Outlines of a few small lesions teach less than all the slide labels do. Outlines of whole
    tumours teach far more. So both rules are scored against the outlines, out of fold.
    """
    slides = [_samples(bag) for bag, _ in fitting.training() if bag.outline]
    if not has_two_tissues(slides):
        return
    rows, bias = fit_tissue(slides)
    scorer, first = fitting.scorer, len(fitting.rules.spread) + 1
    paints = fitting.task.normal_class is None or _paints_better(fitting, slides)
    scorer.rows[:, first : first + 3] = rows
    fitting.rules.tissue.copy_(torch.cat([bias, bias.new_tensor([paints])]))
    if any(slide.shares[:, MICROENVIRONMENT].any() for slide in slides):
        scorer.rows[:, first - 1] = rows[MICROENVIRONMENT] - rows[BACKGROUND]
        scorer.offsets[first - 1] = bias[MICROENVIRONMENT] - bias[BACKGROUND]


def _samples(bag: Bag) -> Samples:
    assert bag.outline
    vectors = Bag(bag.outline.vectors.to(bag.stored), scaling=bag.scaling).features
    return Samples(vectors, bag.outline.shares.to(vectors), bag.outline.is_drawn)


def _paints_better(fitting: OutOfFold, slides: list[Samples]) -> bool:
    order = sorted(range(len(slides)), key=lambda n: bool(slides[n].shares[:, TUMOUR].any()))
    half_of = {number: place % 2 for place, number in enumerate(order)}
    others = [[own for n, own in enumerate(slides) if half_of[n] != half] for half in (0, 1)]
    if not all(map(has_two_tissues, others)):
        return False
    fits, overlaps = [*map(fit_tissue, others)], []
    for number, (bag, factors) in enumerate(_with_regions(fitting)):
        assert bag.outline
        (rows, bias), shares = fits[half_of[number]], bag.outline.tiles.to(bag.stored)
        painted = (bag.features @ rows.T + bias).argmax(1)
        overlaps.append(torch.stack([overlap(own == TUMOUR, shares) for own in (painted, factors)]))
    both, either = torch.stack(overlaps).sum(0).T
    by_painting, by_regions = (both / either).tolist()
    return by_painting > by_regions - _CLEARLY


def _with_regions(fitting: OutOfFold) -> Iterator[tuple[Bag, Tensor]]:
    for batch in fitting.batches():
        for bag, factors in zip(batch.bags, batch.reading.factors, strict=True):
            if bag.outline:
                yield bag, factors[: bag.tiles]
