"""What sets a cohort's slides apart besides their tissue: patients, sites, oddities and copies."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgcidl.dataset.cohort import SlideInput
from pgcidl.dataset.leaks import near_copies, nearest
from pgcidl.dataset.tile_sample import TileSample
from pgcidl.evaluation.comparing import principal_plane
from pgcidl.evaluation.intervals import sums_by
from pgcidl.models.training_set import BagSummary

_FEWEST_SLIDES = 8  # to say what is usual
_OUTLYING = 2  # times the usual distance to a slide's neighbours


@dataclass(frozen=True)
class SameSite:
    """Of `n` slides, the `share` whose nearest slide of another patient is of their own site."""

    n: int
    share: float
    by_chance: float


@dataclass(frozen=True)
class Survey:
    """`between` has the share of the tiles' variance that lies between patients, and sites.

    `outliers` has each one's distance to its neighbours, as a multiple of the usual one. `copies`
    have the same tiles, and `rescans` may be of the same tissue. `plane` has each slide's mean
    features on their first two principal axes.
    """

    between: dict[str, float]
    same_site: SameSite | None
    outliers: dict[str, float]
    copies: list[list[str]]
    rescans: list[list[str]]
    plane: dict[str, tuple[float, float]]


def survey(
    slides: Sequence[SlideInput], summaries: Mapping[str, BagSummary], sample: TileSample
) -> Survey:
    ids = [slide.slide_id for slide in slides]
    means = _standardised(
        np.array([summaries[name].sums[0] / summaries[name].tiles for name in ids])
    )
    tiles = _standardised(sample.features)
    between = {"patient": _share_between(tiles, sample.numbered("patient"))}
    if all(slide.row.site for slide in slides):
        between["site"] = _share_between(tiles, sample.numbered("site"))
    outliers = {}
    same_site = None
    if len(slides) >= _FEWEST_SLIDES:
        neighbours, distances = nearest(means)
        apart = np.median(distances, axis=1)
        apart = apart / np.median(apart)
        falling = np.argsort(-apart)
        outliers = {ids[at]: float(apart[at]) for at in falling if apart[at] > _OUTLYING}
        same_site = _same_site(slides, neighbours)
    plane = principal_plane(means) if len(slides) > 1 else np.zeros((1, 2))
    return Survey(
        {name: share for name, share in between.items() if share is not None},
        same_site,
        outliers,
        *near_copies(summaries),
        plane={name: (x, y) for name, (x, y) in zip(ids, plane.round(4).tolist(), strict=True)},
    )


def _standardised(values: NDArray[Any]) -> NDArray[Any]:
    centred = values - values.mean(0)
    centred /= np.where(np.ptp(values, axis=0) > 0, centred.std(0), np.inf)
    return centred


def _share_between(tiles: NDArray[np.floating], groups: NDArray[np.int64]) -> float | None:
    """The share of the variance that the groups explain, beyond what any such groups would."""
    sizes = np.bincount(groups)
    if not 1 < len(sizes) < len(tiles):
        return None
    total = np.einsum("nd,nd->", tiles, tiles, dtype=np.float64)
    within = total - (np.square(sums_by(groups, tiles)).sum(1) / sizes).sum()
    return float(max(0, 1 - within / (len(tiles) - len(sizes)) / (total / (len(tiles) - 1))))


def _same_site(slides: Sequence[SlideInput], neighbours: NDArray[np.intp]) -> SameSite | None:
    rows = [slide.row for slide in slides]
    sites = Counter(row.site for row in rows)
    if len(sites) < 2 or "" in sites:
        return None
    patients = Counter(row.patient for row in rows)
    found = []
    for row, near in zip(rows, neighbours, strict=True):
        if other := next((rows[at] for at in near if rows[at].patient != row.patient), None):
            relatives = patients[row.patient]
            chance = max(0, sites[row.site] - relatives) / (len(rows) - relatives)
            found.append((other.site == row.site, chance))
    return SameSite(len(found), *np.mean(found, axis=0).tolist()) if found else None
