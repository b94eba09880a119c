"""The comparison as CSV, Markdown and LaTeX."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pgcidl._atomic import write_text
from pgcidl._csv import write_csv
from pgcidl.evaluation.chance import LEVEL
from pgcidl.evaluation.predictions import OK
from pgcidl.targets.base import Target

Row = dict[str, Any]  # one model's line of `comparison.csv`

REFERENCE = "reference"
_NONE = "–"
_MAP_SCORES = {
    "added": "Adds to the covariates",
    "dice": "Dice",
    "tile_auc": "Tile AUC",
    "tumour_on_normal": "Tumour on normal",
    "faithfulness": "Faithfulness",
}
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": "$<$", ">": "$>$", "|": "$|$", "−": "$-$", "–": "--", "[": "{[}", "]": "{]}"},
}


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    cells: list[list[str]]
    note: str


def readable_tables(rows: Sequence[Row], target: Target) -> list[Table]:
    """The tables of scores and of costs as text, for Markdown, LaTeX and the report alike."""
    done = [row for row in rows if row["status"] == OK]
    main, titles = target.main_metric, {name: target.headlines[name] for name in target.compared}
    compared = sum(row[f"{main}_p"] is not None for row in done)
    scores = Table(
        "Held-out scores",
        ["Model", *titles.values(), f"{titles[main]} difference", "p", "Verdict"],
        [
            [
                row["label"],
                *(estimate_text(row, name) for name in titles),
                estimate_text(row, f"{main}_difference", "+.3f"),
                p_text(row[f"{main}_p"]),
                row[f"{main}_verdict"] or (_NONE if row["status"] == OK else "failed"),
            ]
            for row in rows
        ],
        f"{done[0]['n']} {done[0]['level']}s, with 95% intervals from resampling the patients. "
        f"Differences are from the {REFERENCE}, on the same slides. p is from a paired permutation "
        f"test, with Holm's correction for {compared} comparison{'s' * (compared != 1)}; "
        f"from {LEVEL} up, a difference is within noise. The intervals are not corrected, and "
        "neither covers the randomness of training."
        + " The given splits divide some patients, so the scores are too good."
        * bool(done[0].get("divided_patients")),
    )
    shown = {k: name for k, name in _MAP_SCORES.items() if any(r.get(k) is not None for r in done)}
    costs = Table(
        "Maps and cost",
        ["Model", *shown.values(), "Parameters", "Seconds an epoch", "Epochs"],
        [
            [
                row["label"],
                *(estimate_text(row, name) for name in shown),
                f"{row['parameters']:,}",
                f"{row['seconds_per_epoch']:.{2 if row['seconds_per_epoch'] < 10 else 0}f}",
                f"{row['epochs']:.0f}",
            ]
            for row in done
        ],
        ("Only PG-CIDL names tumour tiles, so only it has a Dice. " if "dice" in shown else "")
        + "Faithfulness says whether removing a heatmap's brightest tiles changes the answer: 0 "
        "means that the heatmap is no guide. "
        * ("faithfulness" in shown)
        + "Parameters are the numbers that a model learns, without the encoder's. An epoch is one "
        "pass over the training slides; its time is a median, and depends on what else the machine "
        "was doing. Epochs are counted for one round of cross-validation.",
    )
    return [scores, costs]


def write_tables(out: Path, rows: Sequence[Row], target: Target) -> None:
    write_csv(out / "comparison.csv", list(rows[0]), ([*row.values()] for row in rows))
    tables = readable_tables(rows, target)
    write_text(out / "comparison.md", "\n".join(map(_markdown, tables)))
    write_text(
        out / "comparison.tex", "% Needs booktabs and graphicx.\n" + "\n".join(map(_latex, tables))
    )


def estimate_text(row: Row, name: str, style: str = ".3f") -> str:
    value, low, high = row[name], row[f"{name}_low"], row[f"{name}_high"]
    if value is None:
        return _NONE
    interval = "" if low == high else f" ({low:{style}}, {high:{style}})"
    return f"{value:{style}}{interval}".replace("-", "−")


def p_text(p: float | None) -> str:
    return _NONE if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"


def _markdown(table: Table) -> str:
    def line(cells: Sequence[str]) -> str:
        texts = (re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(c.split())) for c in cells)
        return f"| {' | '.join(texts)} |\n"

    body = line(table.header) + "|---" * len(table.header) + "|\n" + "".join(map(line, table.cells))
    return f"## {table.title}\n\n{body}\n{table.note}\n"


def _latex(table: Table) -> str:
    def text(words: str) -> str:
        return " ".join(words.split()).translate(str.maketrans(_LATEX))

    def line(cells: Sequence[str]) -> str:
        return " & ".join(map(text, cells)) + " \\\\"

    lines = [
        r"\begin{table*}",
        rf"\caption{{{table.title}. {text(table.note)}}}",
        r"\resizebox{\textwidth}{!}{%",
        rf"\begin{{tabular}}{{l{'c' * (len(table.header) - 1)}}}",
        *(r"\toprule", line(table.header), r"\midrule", *map(line, table.cells), r"\bottomrule"),
        r"\end{tabular}}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"
