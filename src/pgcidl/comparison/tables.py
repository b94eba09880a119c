"""The tables of several runs, as CSV, Markdown and LaTeX."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pgcidl._atomic import write_text
from pgcidl._csv import write_csv
from pgcidl._names import counted
from pgcidl._notices import DIVIDED_PATIENTS
from pgcidl.evaluation.chance import LEVEL
from pgcidl.evaluation.intervals import Estimate
from pgcidl.evaluation.scores import Scores
from pgcidl.reporting.story import FEWEST_FOR_INTERVAL, has_interval
from pgcidl.reporting.style import markdown_text
from pgcidl.results.answers import OK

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
_MAP_NOTES = {
    "dice": "Only PG-CIDL names tumour tiles, so only it has a Dice.",
    "faithfulness": "Faithfulness says whether removing a heatmap's brightest tiles changes the "
    "answer: 0 means that the heatmap is no guide.",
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


def estimate_cells(name: str, estimate: Estimate | None) -> Row:
    low, high = (estimate and estimate["ci"]) or (None, None)
    return {name: estimate and estimate["value"], f"{name}_low": low, f"{name}_high": high}


def readable_tables(rows: Sequence[Row], scores: Scores, has_maps: bool) -> list[Table]:
    """The tables of scores and of costs as text, for Markdown, LaTeX and the report alike."""
    done = [row for row in rows if row["status"] == OK]
    return [scores_table(rows, scores, scores.compared), _costs_table(done, has_maps)]


def scores_table(rows: Sequence[Row], scores: Scores, names: Sequence[str] = ()) -> Table:
    """The main score and its test first, so that a narrow screen has them; then the `names`."""
    done = [row for row in rows if row["status"] == OK]
    main = scores.main
    first = {main: scores.main_title}
    if done[0].get("within_sites") is not None:
        first["within_sites"] = "Within sites"
    others = {name: scores.metrics[name].title for name in names if name != main}
    compared = counted(sum(row[f"{main}_p"] is not None for row in done), "comparison")
    note = (
        f"Scored on {counted(done[0]['n'], done[0]['level'])}. {intervals_note(done)} "
        f"Differences are from the {REFERENCE}, on the same slides. p is from a paired permutation "
        f"test that allows for any cross-validation, with Holm's correction for {compared}; from "
        f"{LEVEL} up, a difference is within noise. Only p is corrected."
    )
    if any(row.get("divided_patients") for row in done):
        note += f" {DIVIDED_PATIENTS.sentence}"
    cells = [
        [
            row["label"],
            *(estimate_text(row, name) for name in first),
            estimate_text(row, f"{main}_difference", "+.3f"),
            p_text(row[f"{main}_p"]),
            row[f"{main}_verdict"] or (_NONE if row["status"] == OK else "failed"),
            *(estimate_text(row, name) for name in others),
        ]
        for row in rows
    ]
    test = f"{scores.main_title} difference", "p", "Verdict"
    return Table(
        "Held-out scores", ["Model", *first.values(), *test, *others.values()], cells, note
    )


def _costs_table(rows: Sequence[Row], has_maps: bool) -> Table:
    shown = [name for name in _MAP_SCORES if any(row.get(name) is not None for row in rows)]
    if not has_maps:
        shown = [name for name in shown if name != "faithfulness"]
    notes = [_MAP_NOTES[name] for name in shown if name in _MAP_NOTES]
    notes.append(
        "Parameters are the numbers that a model learns, without the encoder's. An epoch is one "
        "pass over the training slides; its time is a median, and depends on what else the machine "
        "was doing. Epochs are counted for one fold."
    )
    cells = [
        [
            row["label"],
            *(estimate_text(row, name) for name in shown),
            f"{row['parameters']:,}",
            f"{row['seconds_per_epoch']:.{2 if row['seconds_per_epoch'] < 10 else 0}f}",
            f"{row['epochs']:.0f}",
        ]
        for row in rows
    ]
    header = ["Model", *(_MAP_SCORES[n] for n in shown), "Parameters", "Seconds an epoch", "Epochs"]
    return Table("Further scores, and cost" if shown else "Cost", header, cells, " ".join(notes))


def write_tables(out: Path, rows: Sequence[Row], tables: Sequence[Table]) -> None:
    write_csv(out / "comparison.csv", list(rows[0]), ([*row.values()] for row in rows))
    write_text(out / "comparison.md", "\n".join(map(_markdown, tables)))
    write_text(
        out / "comparison.tex", "% Needs booktabs and graphicx.\n" + "\n".join(map(_latex, tables))
    )


def shown_interval(row: Row, name: str) -> tuple[float, float] | None:
    """A score's interval, if the run's own report would show it."""
    ci = row[f"{name}_low"], row[f"{name}_high"]
    return ci if None not in ci and has_interval(ci, _patients(row)) else None


def _patients(row: Row) -> int:
    return int(row.get("n_patients", row["n"]) or 0)  # earlier releases stored only `n`


def intervals_note(rows: Sequence[Row]) -> str:
    are_enough = {_patients(row) >= FEWEST_FOR_INTERVAL for row in rows if row["n"]}
    sentences = []
    if True in are_enough:
        sentences.append("The ranges are 95% intervals from resampling the patients.")
    if False in are_enough:
        sentences.append(f"Under {FEWEST_FOR_INTERVAL} patients are too few for an interval.")
    return " ".join(sentences)


def estimate_text(row: Row, name: str, style: str = ".3f") -> str:
    if row[name] is None:
        return _NONE
    text = f"{row[name]:{style}}"
    if ci := shown_interval(row, name):
        text += f" ({ci[0]:{style}}, {ci[1]:{style}})"
    return text.replace("-", "−")


def p_text(p: float | None) -> str:
    if p is None:
        return _NONE
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def _markdown(table: Table) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(markdown_text, cells))} |\n"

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
