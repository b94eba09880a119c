"""The summary of several targets: `targets.csv`, `targets.json`, a forest plot and a report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from pgcidl._atomic import write_text
from pgcidl._csv import write_csv
from pgcidl._errors import PgcidlError
from pgcidl._names import counted
from pgcidl._notices import DIVIDED_PATIENTS, Notice
from pgcidl.comparison.figures import save_figure
from pgcidl.comparison.tables import (
    Row,
    Table,
    estimate_cells,
    estimate_text,
    intervals_note,
    p_text,
    shown_interval,
)
from pgcidl.evaluation.chance import LEVEL
from pgcidl.evaluation.intervals import Estimate
from pgcidl.evaluation.scores import Scores
from pgcidl.formats import TARGETS, Record
from pgcidl.reporting.links import link_runs
from pgcidl.reporting.methods import methods_paragraph
from pgcidl.reporting.story import Story, shared_notices, shared_warning
from pgcidl.reporting.style import figure_style, rendered
from pgcidl.results.answers import OK
from pgcidl.runs.layout import REPORT_FILE, TARGETS_FILE, TARGETS_FOLDER, target_folder

_COVARIATE_SCORES = "covariates_alone", "together", "added"


def listed_targets(folder: Path) -> tuple[list[str], dict[str, str]]:
    """The columns of a folder of several targets, and the cause for each that failed."""
    path = folder / TARGETS_FILE
    rows = TARGETS.read(path, dict[str, Any])["targets"] if path.is_file() else []
    failed = {row["target"]: row["message"] for row in rows if row["status"] != OK}
    return [row["target"] for row in rows], failed


def trained_targets(folder: Path) -> list[str]:
    """The columns that have a run in this folder. A folder of one target has none."""
    columns, failed = listed_targets(folder)
    return [column for column in columns if column not in failed]


def write_summary(
    out: Path, columns: Sequence[str], failed: Mapping[str, str], notices: Sequence[Notice] = ()
) -> dict[str, Any]:
    """Summarise the finished runs of `columns`. `failed` has the cause for each that has none."""
    from scipy.stats import false_discovery_control

    stories = {name: Story.open(target_folder(out, name)) for name in columns if name not in failed}
    if not stories:
        raise PgcidlError(f"No target could be done. {next(iter(failed.values()))}")
    first = next(iter(stories.values()))
    scores = first.run.target.scores
    p_values = {name: story.metrics["p_against_chance"] for name, story in stories.items()}
    tested = {name: p for name, p in p_values.items() if p is not None}
    rates = dict(zip(tested, false_discovery_control([*tested.values()]).tolist(), strict=True))
    estimates = {name: _estimates(story) for name, story in stories.items()}
    names = dict.fromkeys(name for found in estimates.values() for name in found)
    rows = []
    for column in columns:
        metrics = stories[column].metrics if column in stories else {}
        row = {"target": column, "n": metrics.get("n"), "n_patients": metrics.get("n_patients")}
        if not first.run.target.is_number:
            row |= _rarest_class(metrics)
        for name in names:
            row |= estimate_cells(name, estimates.get(column, {}).get(name))
        row |= {"p": tested.get(column), "fdr": rates.get(column)}
        row["divided_patients"] = metrics.get("n_divided_patients")
        row["status"] = "failed" if column in failed else OK
        rows.append(row | {"message": failed.get(column, "")})
    summary = {
        "metric": scores.main,
        "title": scores.main_title,
        "level": first.metrics["level"],
        "targets": rows,
    }
    write_csv(out / "targets.csv", list(rows[0]), ([*row.values()] for row in rows))
    _write_report(out, summary, stories, notices)
    TARGETS.write(out / TARGETS_FILE, summary)
    return TARGETS.read(out / TARGETS_FILE, dict[str, Any])


def _rarest_class(metrics: Record) -> Row:
    """The class with the fewest scored slides or patients, which limits what a score can show."""
    if not metrics.get("n"):
        return {"rarest_class": None, "n_rarest": None}
    counts = dict(zip(metrics["classes"], map(sum, metrics["confusion"]), strict=True))
    rarest = min(counts, key=counts.__getitem__)
    return {"rarest_class": rarest, "n_rarest": counts[rarest]}


def _estimates(story: Story) -> dict[str, Estimate]:
    metrics = story.metrics
    scores = story.run.target.scores
    found = {name: metrics[name] for name in (scores.main, *scores.headlines)}
    if metrics["within_sites"]:
        found["within_sites"] = metrics["within_sites"][scores.main]
    if metrics["covariates"]:
        found |= {name: metrics["covariates"][name] for name in _COVARIATE_SCORES}
    return found


def summary_table(summary: Mapping[str, Any]) -> Table:
    """The summary as text, for the report and the terminal."""
    rows = summary["targets"]
    names = {summary["metric"]: summary["title"]}
    if "within_sites" in rows[0]:
        names["within_sites"] = "Within sites"
    if "added" in rows[0]:
        names |= {"covariates_alone": "Covariates alone", "added": "The slides add"}
    counts = [f"{summary['level'].title()}s"]
    if "n_rarest" in rows[0]:
        counts.append("Rarest class")
    return Table(
        "Scores",
        ["Target", *names.values(), *counts, "p", "False discovery rate"],
        [
            [
                row["target"],
                *(estimate_text(row, name) for name in names),
                *_count_cells(row),
                *(p_text(row[name]) for name in ("p", "fdr")),
            ]
            for row in rows
        ],
        f"{intervals_note(rows)} p tests whether a score is "
        "better than chance, and allows for cross-validation. The false discovery rate is "
        "Benjamini and Hochberg's: the share of false finds to expect if this target and all "
        "stronger ones count as found.",
    )


def _count_cells(row: Row) -> list[str]:
    cells = [str(row["n"]) if row["status"] == OK else "failed"]
    if "n_rarest" in row:
        cells.append(f"{row['n_rarest']} labelled {row['rarest_class']}" if row["n"] else "")
    return cells


def _write_report(
    out: Path, summary: Record, stories: Mapping[str, Story], notices: Sequence[Notice]
) -> None:
    first = next(iter(stories.values()))
    scores = first.run.target.scores
    scored = [row for row in summary["targets"] if row[scores.main] is not None]
    with figure_style():
        forest = save_figure(_forest(scored, scores), out, "forest") if scored else None
    shared, by_target = shared_notices(stories, notices)
    page = rendered(
        "targets.html.j2",
        name=out.resolve().name,
        run=first.run,
        rows=summary["targets"],
        table=summary_table(summary),
        headline=_headline(scored, stories),
        unscored={name: story for name, story in stories.items() if story.has_only_answers},
        folders=link_runs(out, {name: target_folder(out, name) for name in stories}),
        has_maps=any(story.has_maps for story in stories.values()),
        level=LEVEL,
        meaning=scores.metrics[scores.main].meaning,
        methods=methods_paragraph(first),
        forest=forest,
        folder=TARGETS_FOLDER,
        warning=shared_warning(stories.values()),
        notices=shared,
        by_run=by_target,
    )
    write_text(out / REPORT_FILE, page)


def _headline(scored: Sequence[Row], stories: Mapping[str, Story]) -> tuple[str, str]:
    if all(story.has_only_answers for story in stories.values()):
        return (
            f"The answers for {counted(len(stories), 'target')} are below.",
            "No slide has a label that can be scored. `pgcidl evaluate` adds scores from a table.",
        )
    if not scored:
        return "No target has a score.", "Each target's own report says why."
    found = [row["target"] for row in scored if _is_found(row)]
    result = (
        f"{len(found)} of {len(scored)} {'is' if len(found) == 1 else 'are'} predicted better than "
        f"chance, at a false discovery rate of {LEVEL:.0%}"
    )
    if not found:
        return f"{result}.", "That does not rule out a weak link, which more patients might show."
    return (
        f"{result}: {', '.join(found)}.",
        "One in twenty such findings may still be chance. Confirm them on other patients.",
    )


def _is_found(row: Row) -> bool:
    return row["fdr"] is not None and row["fdr"] < LEVEL


def _forest(rows: Sequence[Row], scores: Scores) -> Figure:
    name = scores.main
    rows = sorted(rows, key=lambda row: row[name])
    labels = [f"{row['target']} (n = {row['n']})" for row in rows]
    width = 3.4 + 0.08 * max(map(len, labels))
    figure = Figure(figsize=(width, 1.3 + 0.3 * len(rows)), layout="constrained")
    axes = figure.add_subplot()
    axes.axvline(scores.chance, color="0.6", linestyle=":")
    for place, row in enumerate(rows):
        if ci := shown_interval(row, name):
            axes.plot(ci, [place] * 2, color="C0")
        axes.plot(
            row[name], place, "o", color="C0", markerfacecolor="C0" if _is_found(row) else "w"
        )
    axes.set_yticks(range(len(rows)), labels)
    axes.set(ylim=(-0.7, len(rows) - 0.3), xlabel=f"{scores.main_title}, with its 95% interval")
    if any(row["divided_patients"] for row in rows):
        figure.suptitle(DIVIDED_PATIENTS.sentence, fontsize=10, wrap=True)
    return figure
