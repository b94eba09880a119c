"""Detecting data leakage from copies of one slide under several names."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pgcidl._errors import PgcidlError
from pgcidl._names import some_of
from pgcidl._notices import Notice, Notices
from pgcidl.dataset.folds import Fold
from pgcidl.models.training_set import BagSummary

_ROUNDING = 2**-8  # the largest relative error of bfloat16; that of float16 is smaller
_MAX_SHARE_OF_SCATTER = 1e-3  # different slides' sums differ by about twice their tiles' scatter
_SEARCH_WIDTH = 256
_ROWS_AT_ONCE = 256
_NEIGHBOURS = 20
_CANDIDATES = 3  # the next neighbour shows how close different slides come
_FEWEST_FOR_RESCANS = 16
_FALSE_FINDS = 0.01  # about this share of cohorts has two different slides within the limit
_MAX_SHARE_OF_DISTANCE = 0.4
_MAX_SHARE_OF_VARIANCE = 0.05  # the closest different patients in four TCGA cohorts have 0.12
_CERTAIN = Notice(
    "near_copies",
    "Copies of a slide, with its tiles reordered or rounded, are on two sides of a split, so the "
    "scores are too good.",
    "Keep one of each, or give them one patient_id.",
    "grave",
    about_model=True,
)
_SUSPECTED = Notice(
    "near_copies",
    "Slides on two sides of a split look like copies or rescans of each other. If they are, the "
    "scores are too good.",
    "Look at them, and give such slides one patient_id.",
    "caution",
    about_model=True,
)


class NearCopies(NamedTuple):
    """Groups of slide ids with the same tiles, and groups that may be scans of the same tissue."""

    certain: list[list[str]]
    suspected: list[list[str]]


def check_copies(contents: Mapping[str, str], folds: Sequence[Fold], notices: Notices) -> None:
    """Refuse identical slides on two sides of a split, and warn of any other copies.

    `contents` maps each slide id to a hash of the slide's content.
    """
    by_content = defaultdict(list)
    for slide_id in sorted(contents):
        by_content[contents[slide_id]].append(slide_id)
    copies = [names for names in by_content.values() if len(names) > 1]
    if divided := divided_copies(copies, folds):
        raise PgcidlError(
            "Identical slides are on two sides of a split, which would flatter the metrics: "
            f"{some_of(map(' = '.join, divided))}. Keep one of each."
        )
    notices.about("copies", map(" = ".join, copies), "Identical slides count twice")


def check_near_copies(
    summaries: Mapping[str, BagSummary],
    patient_of: Mapping[str, str],
    folds: Sequence[Fold],
    notices: Notices,
) -> None:
    """Name the slides of different patients that put the same tissue on two sides of a split."""
    for notice, copies in zip((_CERTAIN, _SUSPECTED), near_copies(summaries), strict=True):
        strangers = [ids for ids in copies if len({patient_of[name] for name in ids}) > 1]
        if divided := divided_copies(strangers, folds):
            notices.add(replace(notice, slides=tuple(map(" = ".join, divided))))


def divided_copies(copies: Sequence[list[str]], folds: Sequence[Fold]) -> list[list[str]]:
    """The groups of slides that lie on two sides of some split."""
    sides = [set(fold.test) for fold in folds]
    sides += [set(fold.val) for fold in folds if not fold.val_is_borrowed]
    return [ids for ids in copies if any(set(ids) & side and set(ids) - side for side in sides)]


def near_copies(summaries: Mapping[str, BagSummary]) -> NearCopies:
    """Find copies among slides by their mean features, whatever the order of their tiles.

    A copy is certain if only rounding separates it. It is suspected if the two means are far closer
    than those of their other neighbours, and than their own tiles are to each other.
    """
    ids = sorted(summaries)
    if len(ids) < 2:
        return NearCopies([], [])
    bags = [summaries[slide_id] for slide_id in ids]
    means = np.array([bag.sums[0] / bag.tiles for bag in bags])
    spreads = means.std(0)
    scale = np.divide(1, spreads, out=np.zeros_like(spreads), where=np.ptp(means, axis=0) > 0)
    squares = np.array([bag.sums[1] @ scale**2 / bag.tiles for bag in bags])
    variances = squares - means**2 @ scale**2
    neighbours, distances = nearest((means - means.mean(0)) * scale)
    limits = _rescan_limits(distances)
    certain = []
    suspected = []
    for (one, rank), other in np.ndenumerate(neighbours[:, :_CANDIDATES]):
        distance = distances[one, rank]
        is_small = distance**2 < _MAX_SHARE_OF_VARIANCE * (variances[one] + variances[other])
        if _differ_by_rounding(bags[one], bags[other]):
            certain.append({ids[one], ids[other]})
        elif is_small and distance < min(limits[one], limits[other]):
            suspected.append({ids[one], ids[other]})
    return NearCopies(_groups(certain), _groups(suspected))


def nearest(points: NDArray[np.float64]) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """Each point's nearest neighbours and their distances, from the nearest: two of (N, k)."""
    count, width = points.shape
    if width > _SEARCH_WIDTH:  # a random projection keeps each distance to within about a tenth
        axes = np.random.default_rng(0).normal(size=(width, _SEARCH_WIDTH))
        points = points @ axes / np.sqrt(_SEARCH_WIDTH)
    coords = points.astype(np.float32)
    norms = np.square(coords).sum(1)
    kept = min(_NEIGHBOURS, max(count // 2, _CANDIDATES), count - 1)
    neighbours = np.empty((count, kept), np.intp)
    distances = np.empty((count, kept), np.float32)
    for start in range(0, count, _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        squares = norms[rows, None] + norms - 2 * coords[rows] @ coords.T
        np.fill_diagonal(squares[:, rows], np.inf)
        neighbours[rows] = np.argpartition(squares, range(kept))[:, :kept]
        distances[rows] = np.sqrt(np.take_along_axis(squares, neighbours[rows], 1).clip(1e-12))
    return neighbours, distances


def _rescan_limits(distances: NDArray[np.float32]) -> NDArray[np.float32]:
    """For each slide, the distance within which a different slide is not to be expected.

    Among points that fill d dimensions, the count of neighbours grows as the distance to the power
    d. So where d is small, as with narrow features, a much closer neighbour is needed.
    """
    count, kept = distances.shape
    if count < _FEWEST_FOR_RESCANS:
        return np.zeros(count, np.float32)
    usual = distances[:, _CANDIDATES]
    growth = np.median(distances[:, -1] / usual)
    inverse_dimension = np.log(growth) / np.log(kept / (_CANDIDATES + 1))
    return usual * min(_MAX_SHARE_OF_DISTANCE, (_FALSE_FINDS / count) ** inverse_dimension)


def _differ_by_rounding(first: BagSummary, second: BagSummary) -> bool:
    """Whether the sums differ by no more than the tiles' independent rounding errors add up to."""
    if first.tiles != second.tiles:
        return False
    bound = _ROUNDING**2 * first.sums[1].sum()
    if first.tiles > 1:  # the tiles of uniform tissue may vary by less than rounding would
        scatter = np.sum(first.sums[1] - first.sums[0] ** 2 / first.tiles)
        bound = min(bound, _MAX_SHARE_OF_SCATTER * max(scatter, 0))
    if np.square(first.sums[0] - second.sums[0]).sum() > bound:
        return False
    roots = np.sqrt(first.sums[1]) - np.sqrt(second.sums[1])
    return bool(roots @ roots <= bound / first.tiles)


def _groups(pairs: list[set[str]]) -> list[list[str]]:
    """Join the pairs that share a slide."""
    group_of: dict[str, frozenset[str]] = {}
    for pair in pairs:
        joined = frozenset(pair).union(*(group_of.get(slide_id, ()) for slide_id in pair))
        group_of |= dict.fromkeys(joined, joined)
    return sorted(map(sorted, set(group_of.values())))
