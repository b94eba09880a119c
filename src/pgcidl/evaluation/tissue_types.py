"""Which tissue decides: each type's share of the tiles, and its part of the model's answers."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pgcidl.evaluation.intervals import Estimate, Indices, Statistic, Values, estimate, ratio
from pgcidl.evaluation.scores import Scoring, numbered
from pgcidl.results.answers import Prediction
from pgcidl.results.slide import SlideResult

Strata = Callable[[Sequence[str]], list[str]]


def summarise_types(
    rows: Sequence[Prediction], slides: Mapping[str, SlideResult], scoring: Scoring, strata: Strata
) -> dict[str, Any] | None:
    """The entry `tissue_types` of `metrics.json`, from the bags that the model has not learnt."""
    bags = defaultdict(list)
    for row in rows:
        if row.answer and (scoring.include_seen or not row.seen):
            bags[slides[row.slide_id].bag].append(row)
    sums = [[slides[row.slide_id].tissue_types for row in bag] for bag in bags.values()]
    if not sums or not all(map(all, sums)):
        return None
    units = [scoring.joined(bag) for bag in bags.values()]
    tiles = np.array([np.sum([s.tiles for s in bag if s], axis=0) for bag in sums])
    shares = tiles / tiles.sum(1, keepdims=True)
    added = None  # (bags, types, outputs)
    if all(found and found.contributions for bag in sums for found in bag):
        by_slide = [[[*(s.contributions or {}).values()] for s in bag if s] for bag in sums]
        added = np.array([np.sum(bag, axis=0).T for bag in by_slide])
    labelled = [index for index, unit in enumerate(units) if unit.truth is not None]
    names = strata([units[index].label for index in labelled]) if labelled else []
    groups = {}
    for name in _in_order(names, [units[index].truth for index in labelled]):
        members = [index for index, of in zip(labelled, names, strict=True) if of == name]
        pushes = None if added is None else _pushes(added[members], units[members[0]].truth)
        groups[name] = {
            "n": len(members),
            "share": shares[members].mean(0).tolist(),
            "push": pushes,
        }
    return {
        "n": len(units),
        "n_patients": len({unit.patient for unit in units}),
        "share": shares.mean(0).tolist(),
        "part": None if added is None else _parts(added, numbered(units, "patient")),
        "by_label": groups,
    }


def _in_order(names: Sequence[str], truths: Sequence[Any]) -> list[str]:
    """The groups in the order of their classes, or of their lowest numbers."""
    return list(dict.fromkeys(name for _, name in sorted(zip(truths, names, strict=True))))


def _pushes(added: Values, truth: Any) -> list[float]:
    """Each type's mean contribution to a number, or to this class against the others' mean."""
    means = added.mean(0)
    if means.shape[1] == 1:
        return means[:, 0].tolist()
    return (means[:, truth] - np.delete(means, truth, 1).mean(1)).tolist()


def _parts(added: Values, patients: Indices) -> list[Estimate]:
    """Each type's covariance with the sum of all, as a share of that sum's variance.

    The shares add up to 1. What is added to all classes alike changes no answer, and is left out.
    """
    if added.shape[2] > 1:
        added = added - added.mean(2, keepdims=True)

    def part_of(index: int) -> Statistic:
        def part(counts: Values, _: Indices, added: Values) -> Values:
            total = added.sum(1)
            return ratio(_scatter(counts, added[:, index], total), _scatter(counts, total, total))

        return part

    parts = {str(index): part_of(index) for index in range(added.shape[1])}
    return list(estimate(parts, patients, added - added.mean(0), patients).values())


def _scatter(counts: Values, first: Values, second: Values) -> Values:
    """The sum of products of two deviations (n, outputs), in each resample."""
    of_means = ((counts @ first) * (counts @ second)).sum(1) / counts.sum(1)
    return np.round(counts @ (first * second).sum(1) - of_means, 12)
