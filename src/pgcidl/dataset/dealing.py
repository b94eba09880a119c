"""Dealing patients or sites into stratified parts."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pgcidl.dataset.tables.rows import Row

Group = list[Row]  # rows that stay together
Strata = Callable[[Sequence[Row]], Sequence[Sequence[str]]]  # the groups that each row is in
StrataOf = Mapping[str, Sequence[str]]  # the strata of each slide, by its id

_SIZE_SLACK = 0.1  # a part's number of patients may be off by this share


def deal_patients(patients: Sequence[Group], strata: StrataOf, count: int, key: str) -> list[Group]:
    """Divide patients into `count` parts, so that a change to one of them moves few others.

    A hash of the `key` and the patient's id names each one's home part. A linear programme then
    moves the fewest slides that give each part its even share of each stratum's patients.
    """
    from scipy import optimize, sparse

    members = _members(patients, strata) > 0
    everyone = np.ones((len(patients), 1), bool)
    members = np.hstack([members, everyone])
    even = members.sum(0) / count
    slack = np.zeros_like(even)
    slack[-1] = np.floor(_SIZE_SLACK * even[-1])
    in_one_part = sparse.kron(sparse.eye_array(len(patients)), np.ones((1, count)), "csr")
    in_each_part = sparse.kron(members.T.astype(float), sparse.eye_array(count), "csr")
    solved = optimize.milp(
        np.concatenate([_costs(patient, count, key) for patient in patients]),
        constraints=[
            (in_one_part, 1, 1),
            (
                in_each_part,
                np.repeat(np.floor(even) - slack, count),
                np.repeat(np.ceil(even) + slack, count),
            ),
        ],
        options={"presolve": False},
    )
    # With one stratum each, this is a network flow, whose solution has whole patients.
    parts: list[Group] = [[] for _ in range(count)]
    divided = []
    for patient, shares in zip(patients, solved.x.reshape(-1, count), strict=True):
        if np.isclose(shares.max(), 1):
            parts[shares.argmax()] += patient
        else:
            divided.append(patient)
    return deal_in(divided, parts, strata, key)


def _costs(patient: Group, count: int, key: str) -> NDArray[np.float64]:
    """What it costs to put a patient in each part: nothing at home, and else about their slides.

    Who leaves matters more than where to, which keeps the chains of moves short.
    """
    home, reluctance, *dislikes = _draws(patient[0].patient, key, count + 2)
    costs = len(patient) + 0.1 * reluctance + 0.001 * np.array(dislikes)
    costs[int(home * count)] = 0
    return costs


def deal_in(
    groups: Sequence[Group],
    parts: Sequence[Group],
    strata: StrataOf,
    key: str,
    weights: Sequence[float] | None = None,
    unit: str = "patient",
) -> list[Group]:
    """Add whole groups to the parts, which are to be as large as their `weights`, or else equal.

    Each group goes to the part that has the least of its strata. The large ones go first, but
    only roughly, so that another key gives other parts.
    scikit-learn's StratifiedGroupKFold refuses small cohorts, and may leave a part empty.
    """
    dealt = [list(part) for part in parts]
    order = sorted(groups, key=lambda g: -len(g) * (1 + _draws(getattr(g[0], unit), key, 1)[0]))
    counts = _members([*parts, *order], strata)
    shares = counts / counts.sum(0)
    held = shares[: len(parts)]
    sizes = np.ones(len(parts)) if weights is None else np.array(weights)
    for group, share in zip(order, shares[len(parts) :], strict=True):
        overlap = ((held + share / 2) @ share / sizes).round(12)
        *_, best = min((overlap[at], len(part), at) for at, part in enumerate(dealt))
        dealt[best] += group
        held[best] += share
    return dealt


def _members(groups: Sequence[Group], strata: StrataOf) -> NDArray[np.float64]:
    """How many patients each group has in each stratum: (groups, strata)."""
    counts = []
    for group in groups:
        pairs = {(row.patient, name) for row in group for name in strata[row.slide_id]}
        counts.append(Counter(name for _, name in pairs))
    names = sorted(set().union(*counts))
    return np.array([[found[name] for name in names] for found in counts], float)


def _draws(name: str, key: str, count: int) -> NDArray[np.float64]:
    """Numbers from 0 to under 1 that depend on the name and the key alone."""
    digest = hashlib.shake_128(f"{key}\n{name}".encode()).digest(4 * count)
    return np.frombuffer(digest, "<u4") / 2**32


def group_by(rows: list[Row], attribute: Literal["patient", "site"]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[getattr(row, attribute)].append(row)
    return list(groups.values())


def at_two_sites(rows: list[Row]) -> list[str]:
    patients = group_by(rows, "patient")
    return [slides[0].patient_id for slides in patients if len({row.site for row in slides}) > 1]


def without(rows: list[Row], removed: list[Row]) -> list[Row]:
    ids = {row.slide_id for row in removed}
    return [row for row in rows if row.slide_id not in ids]
