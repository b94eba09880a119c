"""The summary of several targets: `targets.csv`, `targets.json`, a forest plot and a report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from pgcidl._atomic import write_text
from pgcidl._csv import write_csv
from pgcidl._errors import PgcidlError
from pgcidl._notices import DIVIDED_PATIENTS, Notice
from pgcidl.comparison.figures import save_figure
from pgcidl.comparison.tables import Row, Table, estimate_cells, estimate_text, p_text
from pgcidl.evaluation.chance import LEVEL
from pgcidl.evaluation.intervals import Estimate
from pgcidl.evaluation.scores import Scores
from pgcidl.formats import TARGETS, Record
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
        row = {"target": column, "n": metrics.get("n")}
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
    return Table(
        "Scores",
        ["Target", f"{summary['level'].title()}s", *names.values(), "p", "False discovery rate"],
        [
            [
                row["target"],
                "failed" if row["status"] != OK else str(row["n"]),
                *(estimate_text(row, name) for name in names),
                *(p_text(row[name]) for name in ("p", "fdr")),
            ]
            for row in rows
        ],
        "The ranges are 95% intervals from resampling the patients. p tests whether a score is "
        "better than chance, and allows for cross-validation. The false discovery rate is "
        "Benjamini and Hochberg's: the share of false finds to expect if this target and all "
        "stronger ones count as found.",
    )


def _write_report(
    out: Path, summary: Record, stories: Mapping[str, Story], notices: Sequence[Notice]
) -> None:
    first = next(iter(stories.values()))
    scores = first.run.target.scores
    scored = [row for row in summary["targets"] if row[scores.main] is not None]
    with figure_style():
        forest = save_figure(_forest(scored, scores), out, "forest") if scored else ""
    shared, by_target = shared_notices(stories, notices)
    page = rendered(
        "targets.html.j2",
        name=out.resolve().name,
        run=first.run,
        rows=summary["targets"],
        table=summary_table(summary),
        scored=scored,
        found=[row["target"] for row in scored if _is_found(row)],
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


def _is_found(row: Row) -> bool:
    return row["fdr"] is not None and row["fdr"] < LEVEL


def _forest(rows: Sequence[Row], scores: Scores) -> Figure:
    name = scores.main
    rows = sorted(rows, key=lambda row: row[name])
    figure = Figure(figsize=(7, 1.3 + 0.3 * len(rows)), layout="constrained")
    axes = figure.add_subplot()
    axes.axvline(scores.chance, color="0.6", linestyle=":")
    for place, row in enumerate(rows):
        if row[f"{name}_low"] is not None:
            axes.plot([row[f"{name}_low"], row[f"{name}_high"]], [place] * 2, color="C0")
        axes.plot(
            row[name], place, "o", color="C0", markerfacecolor="C0" if _is_found(row) else "w"
        )
    axes.set_yticks(range(len(rows)), [f"{row['target']} (n = {row['n']})" for row in rows])
    axes.set(ylim=(-0.7, len(rows) - 0.3), xlabel=f"{scores.main_title}, with its 95% interval")
    if any(row["divided_patients"] for row in rows):
        axes.set_title(DIVIDED_PATIENTS.sentence, fontsize=10)
    return figure
