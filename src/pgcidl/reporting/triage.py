"""Which slides a reader should look at first, and why."""

from collections.abc import Sequence

from pgcidl.evaluation.predictions import OK, Prediction


def flags_of(row: Prediction, classes: Sequence[str]) -> list[str]:
    flags = {
        "misclassified": row.is_wrong(classes),
        "failed": row.status != OK,
        "uncertain": row.is_uncertain,
        "unlike training": row.unlike,
        "seen in training": row.seen,
    }
    return [name for name, applies in flags.items() if applies]


def in_reading_order(rows: Sequence[Prediction], classes: Sequence[str]) -> list[Prediction]:
    """Errors, the most confident first; failed slides; then the least sure."""

    def place(row: Prediction) -> tuple[int, float]:
        confidence = max(row.probabilities, default=0)
        if row.is_wrong(classes):
            return 0, -confidence
        return 1 if row.status != OK else 2 if row.is_uncertain else 3, confidence

    return sorted(rows, key=place)
