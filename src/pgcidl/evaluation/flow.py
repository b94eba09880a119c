"""How many slides came in, were excluded and why, and were analysed."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from pgcidl.evaluation.predictions import OK, Prediction
from pgcidl.evaluation.summary import scored
from pgcidl.evaluation.units import Scoring


def slide_flow(
    inputs: Sequence[Mapping[str, str]], predictions: Sequence[Prediction], scoring: Scoring
) -> dict[str, Any]:
    """`inputs` are the rows of `inputs.csv`. Where no slide has a label, none is needed."""
    excluded = Counter(row["status"] for row in inputs if row["status"] != OK)
    predicted = [row for row in predictions if row.status == OK]
    counted = scored(scoring.units(predicted), scoring.classes)
    key = (lambda row: row.patient) if scoring.level == "patient" else (lambda row: row.slide_id)
    keys, scored_slides = set(map(key, counted)), 0
    for row in predicted if any(row.label for row in predicted) else ():
        if row.seen and not scoring.include_seen:
            excluded[f"seen_{row.seen}"] += 1
        elif key(row) in keys:
            scored_slides += 1
        else:
            excluded["other_class" if row.label not in ("", *scoring.classes) else "no_label"] += 1
    return {
        "given": len(inputs),
        "excluded": dict(excluded.most_common()),
        "analysed": len(inputs) - excluded.total(),
        "training_only": sum(row["status"] == OK for row in inputs) - len(predicted),
        "scored": scored_slides,
        "tiles": sum(int(row["tiles"] or 0) for row in inputs),
    }
