"""What a reader should look at first: which slides and which tiles, and why."""

from collections import Counter
from collections.abc import Sequence

from pgcidl.evaluation.predictions import OK, Prediction
from pgcidl.runs.slide import HIGHEST, LOWEST, SlideResult
from pgcidl.targets.base import Target


def flags_of(row: Prediction) -> list[str]:
    flags = {
        row.answer.error_name if row.answer else "": row.is_wrong,
        "failed": row.status != OK,
        "uncertain": row.is_uncertain,
        "unlike training": row.unlike,
        "seen in training": row.seen,
    }
    return [name for name, applies in flags.items() if applies]


def in_reading_order(rows: Sequence[Prediction]) -> list[Prediction]:
    """Sort confident errors first, then failed slides, then the others from the least sure."""

    def place(row: Prediction) -> tuple[int, float]:
        confidence = row.answer.confidence if row.answer else 0
        if row.is_wrong:
            return 0, -confidence
        return 1 if row.status != OK else 2 if row.is_uncertain else 3, confidence

    return sorted(rows, key=place)


def errors_by(column: str, rows: Sequence[Prediction]) -> list[tuple[str, int, int]]:
    """Each patient or site with an error: its name, errors and labelled slides, the worst first."""
    rows = [row for row in rows if row.answer and row.label and getattr(row, column)]
    slides = Counter(getattr(row, column) for row in rows)
    errors = Counter(getattr(row, column) for row in rows if row.is_wrong)
    return [(name, count, slides[name]) for name, count in errors.most_common()]


def example_titles(slide: SlideResult, target: Target) -> dict[str, str]:
    """Titles for the extreme tiles. Attention argues neither way."""
    if slide.scores_are_evidence and target.is_number:
        name = target.output_name(slide.score_class)
        return {HIGHEST: f"Raise the {name} most", LOWEST: f"Lower the {name} most"}
    if slide.scores_are_evidence:
        words = {HIGHEST: "for", LOWEST: "against"}
        return {role: f"Argue most {word} {slide.score_class}" for role, word in words.items()}
    return {HIGHEST: "Highest in the heatmap", LOWEST: "Lowest in the heatmap"}
