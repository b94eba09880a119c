"""The summary of several targets: `targets.csv`, `targets.json`, a forest plot and a report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from pgcidl._atomic import write_text
from pgcidl._csv import write_csv
from pgcidl._errors import PgcidlError
from pgcidl.comparison.canvas import save_figure
from pgcidl.comparison.tables import Table, estimate_text, p_text
from pgcidl.evaluation.chance import LEVEL
from pgcidl.evaluation.predictions import OK
from pgcidl.formats import TARGETS, Record
from pgcidl.reporting.methods import methods_paragraph
from pgcidl.reporting.page import data_url, rendered
from pgcidl.reporting.style import figure_style
from pgcidl.reporting.verdict import gravest_first
from pgcidl.runs.folder import Run
from pgcidl.runs.layout import REPORT_FILE, TARGETS_FILE, TARGETS_FOLDER, target_folder
from pgcidl.runs.result import Result
from pgcidl.targets.base import Target

Row = dict[str, Any]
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
    out: Path,
    columns: Sequence[str],
    failed: Mapping[str, str],
    failed_slides: Mapping[str, str],
    warnings: Sequence[str] = (),
) -> Result:
    """Summarise the finished runs of `columns`. `failed` has the cause for each that has none."""
    from scipy.stats import false_discovery_control

    runs = {c: Run.read_finished(target_folder(out, c)) for c in columns if c not in failed}
    if not runs:
        raise PgcidlError(f"No target could be done. {next(iter(failed.values()))}")
    metrics = {column: run.metrics() for column, run in runs.items()}
    first, first_metrics = next(iter(runs.values())), next(iter(metrics.values()))
    has_covariates = any(own["covariates"] for own in metrics.values())
    tested = {c: p for c, own in metrics.items() if (p := own["p_against_chance"]) is not None}
    rates = dict(zip(tested, false_discovery_control([*tested.values()]).tolist(), strict=True))
    rows = [
        {
            "target": column,
            **_scores(metrics.get(column, {}), first.target, has_covariates),
            "p": tested.get(column),
            "fdr": rates.get(column),
            "divided_patients": metrics.get(column, {}).get("n_divided_patients"),
            "status": "failed" if column in failed else OK,
            "message": failed.get(column, ""),
        }
        for column in columns
    ]
    summary = {
        "metric": first.target.main_metric,
        "title": first.target.headlines[first.target.main_metric],
        "level": first_metrics["level"],
        "targets": rows,
    }
    said = {c: gravest_first([*runs[c].warnings, *metrics[c]["warnings"]]) for c in runs}
    shared = [w for w in next(iter(said.values())) if all(w in own for own in said.values())]
    shared = gravest_first([*warnings, *shared])
    own = {c: [w for w in said[c] if w not in shared] for c in runs}
    write_csv(out / "targets.csv", list(rows[0]), ([*row.values()] for row in rows))
    _write_report(out, summary, first, first_metrics, shared, own)
    TARGETS.write(out / TARGETS_FILE, summary)
    record = TARGETS.read(out / TARGETS_FILE, dict[str, Any])
    return Result(
        out=out, report=out / REPORT_FILE, metrics=record, failed={**failed, **failed_slides}
    )


def _scores(metrics: Mapping[str, Any], target: Target, has_covariates: bool) -> Row:
    estimates = {name: metrics.get(name) for name in (target.main_metric, *target.headlines)}
    for name in _COVARIATE_SCORES * has_covariates:
        estimates[name] = (metrics.get("covariates") or {}).get(name)
    row = {"n": metrics.get("n")}
    for name, estimate in estimates.items():
        low, high = (estimate or {}).get("ci") or (None, None)
        row |= {name: (estimate or {}).get("value"), f"{name}_low": low, f"{name}_high": high}
    return row


def summary_table(summary: Mapping[str, Any]) -> Table:
    """The summary as text, for the report and the terminal."""
    rows, names = summary["targets"], {summary["metric"]: summary["title"]}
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
    out: Path,
    summary: Mapping[str, Any],
    run: Run,
    metrics: Record,
    warnings: Sequence[str],
    by_target: Mapping[str, Sequence[str]],
) -> None:
    scored = [row for row in summary["targets"] if row[summary["metric"]] is not None]
    forest = ""
    if scored:
        with figure_style():
            png = save_figure(_forest(scored, run.target), out, "forest").read_bytes()
        forest = data_url("png", png)
    page = rendered(
        "targets.html.j2",
        name=out.resolve().name,
        run=run,
        rows=summary["targets"],
        table=summary_table(summary),
        scored=scored,
        found=[row["target"] for row in scored if _is_found(row)],
        level=LEVEL,
        meaning=run.target.meaning,
        methods=methods_paragraph(run, metrics),
        forest=forest,
        folder=TARGETS_FOLDER,
        warnings=warnings,
        by_target=by_target,
    )
    write_text(out / REPORT_FILE, page)


def _is_found(row: Row) -> bool:
    return row["fdr"] is not None and row["fdr"] < LEVEL


def _forest(rows: Sequence[Row], target: Target) -> Figure:
    name = target.main_metric
    rows = sorted(rows, key=lambda row: row[name])
    figure = Figure(figsize=(7, 1.3 + 0.3 * len(rows)), layout="constrained")
    axes = figure.add_subplot()
    axes.axvline(target.chance, color="0.6", linestyle=":")
    for place, row in enumerate(rows):
        if row[f"{name}_low"] is not None:
            axes.plot([row[f"{name}_low"], row[f"{name}_high"]], [place] * 2, color="C0")
        axes.plot(
            row[name], place, "o", color="C0", markerfacecolor="C0" if _is_found(row) else "w"
        )
    axes.set_yticks(range(len(rows)), [f"{row['target']} (n = {row['n']})" for row in rows])
    axes.set(
        ylim=(-0.7, len(rows) - 0.3), xlabel=f"{target.headlines[name]}, with its 95% interval"
    )
    if any(row["divided_patients"] for row in rows):
        axes.set_title("The splits divide some patients, so these scores are too good", fontsize=10)
    return figure
