"""Checks of the factor maps that need no outlines, only the slides' labels."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.special import bdtrc

from pgcidl.runs.folder import Run
from pgcidl.runs.slide import Factor

_MAX_P_VALUE = 0.01
_LEAST_FOUND, _LEAST_AGREEMENT = 0.5, 0.7


def check_maps(tumours: Sequence[tuple[str, Factor]], run: Run) -> tuple[dict[str, Any], list[str]]:
    """Count the held-out slides that show tumour, and doubt maps that cannot be relied on.

    `tumours` has each slide's label and its tumour factor.
    """
    target = run.target
    shown: dict[str, list[bool]] = {"normal": [], "lesion": []}
    for label, tumour in tumours:
        if target.has_normal_label and target.truth(label) is not None:
            kind = "normal" if target.means_no_lesion(label) else "lesion"
            shown[kind].append(tumour.tiles > 0)
    counts = {
        kind: {"n": len(own), "count": sum(own), "value": sum(own) / len(own) if own else None}
        for kind, own in shown.items()
    }
    doubts: list[str] = []
    if run.false_alarms:
        # A patient's label need not hold for each slide, so there a lesion may rightly be absent.
        lesion = shown["lesion"] if run.settings["level"] == "slide" else []
        doubts += _doubts_of_levels(shown["normal"], lesion, run.false_alarms)
    if run.false_alarms or run.map_follows_answer:
        doubts += _doubts_of_folds([tumour for _, tumour in tumours])
    return {"slides_with_tumour": counts if any(shown.values()) else None}, doubts


def _doubts_of_levels(normal: list[bool], lesion: list[bool], rate: float) -> Iterator[str]:
    if any(normal) and bdtrc(sum(normal) - 1, len(normal), rate) < _MAX_P_VALUE:
        yield (
            f"{sum(normal)} of {len(normal)} normal slides show tumour, where at most about "
            f"{100 * rate:g}% should. Do not trust the maps. The slides may differ from the "
            "training slides in stain or tissue, or have wrong labels."
        )
    if sum(lesion) < _LEAST_FOUND * len(lesion):
        yield (
            f"Only {sum(lesion)} of {len(lesion)} slides with a lesion show tumour, so a map "
            "without any says little. A higher --model-option false_alarms finds more."
        )


def _doubts_of_folds(tumours: Sequence[Factor]) -> Iterator[str]:
    shares = [tumour.agreement for tumour in tumours if tumour.agreement is not None]
    if shares and (mean := np.mean(shares)) < _LEAST_AGREEMENT:
        yield (
            f"The models that predict together disagree: on average only {mean:.0%} of them mark a "
            "red tile. Do not trust the maps; they depend on which slides trained the model."
        )
