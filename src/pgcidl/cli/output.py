"""Printing each command's outcome. Results go to standard output, all else to standard error."""

import json
import logging
import sys
from collections.abc import Iterable
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.filesize import decimal

from pgcidl._console import duration, interval_text
from pgcidl._names import some_of
from pgcidl.runs.result import Result

SOME_FAILED, NOTHING_DONE = 1, 2
_MOST_ANSWERS = 20
_COVARIATES = {
    "covariates_alone": "Covariates alone",
    "together": "With the slides",
    "added": "The slides add",
}
_COLUMNS = ("slide_id", "status", "format", "mpp", "width", "height", "tiles", "label")


class StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time, because a progress bar replaces the stream while it is drawn.
        print(prefix + record.getMessage(), file=sys.stderr)


def show(command: str, outcome: Any, as_json: bool) -> int:
    """Print what a command's workflow returned, and return the exit status."""
    match command:
        case "inspect":
            return _print_inspection(outcome, as_json)
        case "doctor":
            return _print_findings(outcome)
        case "cache":
            print(f"{outcome.folder}: {outcome.files:,} feature files, {decimal(outcome.size)}")
            if outcome.freed is not None:
                print(f"Freed {decimal(outcome.freed)}.")
        case "list":
            for table in outcome:
                _print_columns([list(row) for row in table])
                print()
        case "compare":
            _print_comparison(outcome)
        case _ if outcome:
            (_print_plan if outcome.plan else _print_result)(outcome)
    return SOME_FAILED if getattr(outcome, "failed", None) else 0


def _print_result(result: Result) -> None:
    if result.metrics and "targets" in result.metrics:
        return _print_targets(result)
    if result.metrics:
        _print_answers(result)
    if result.metrics and result.metrics["n"]:
        from pgcidl.evaluation import maps, pixels
        from pgcidl.runs.folder import Run

        metrics, run = result.metrics, Run.read_finished(result.out)
        print(f"{metrics['n']} {metrics['level']}s scored, with 95% intervals:")
        for key, name in (
            run.target.headlines | maps.TITLES | pixels.TITLES | {"hazard_ratio": "Hazard ratio"}
        ).items():
            _print_estimate(name, metrics.get(key), metrics["n_patients"])
        for key, name in _COVARIATES.items():
            _print_estimate(name, (metrics.get("covariates") or {}).get(key), metrics["n_patients"])
        across = (metrics.get("across_folds") or {}).get(main := run.target.main_metric)
        if run.has_given_splits and across and across["sd"] is not None:
            spread = f"{across['mean']:.3f} ± {across['sd']:.3f}"
            print(f"{run.target.headlines[main]} over {across['n']} folds: {spread} (mean ± SD)")
        if run.divided_patients:
            print(run.note)
    return _print_path_and_failures(result, "Slides that failed")


def _print_answers(result: Result) -> None:
    from pgcidl.reporting.verdict import headline, slide_trust
    from pgcidl.runs.folder import Run

    run = Run.read_finished(result.out)
    rows = [row for row in run.predictions() if row.answer] if run.command == "predict" else []
    answers = [
        [r.slide_id, r.answer.describe(), slide_trust(r.answer, r.unlike)] for r in rows if r.answer
    ]
    _print_columns(answers[:_MOST_ANSWERS])
    if len(answers) > _MOST_ANSWERS:
        print(f"The other {len(answers) - _MOST_ANSWERS:,} are in predictions.csv.")
    print(*headline(run, result.metrics or {}), sep="\n")


def _print_estimate(name: str, estimate: dict[str, Any] | None, patients: int) -> None:
    if estimate:
        value, ci = estimate["value"], estimate["ci"]
        interval = f"  ({interval_text(ci, patients)})" if ci else ""
        print(f"  {name:<28} {'undefined' if value is None else f'{value:.3f}'}{interval}")


def _print_targets(result: Result) -> None:
    from pgcidl.comparison.target_summary import summary_table

    summary = result.metrics or {}
    if any(row["n"] for row in summary["targets"]):
        table = summary_table(summary)
        _print_columns([table.header, *table.cells])
    _print_path_and_failures(result, "Targets and slides that failed")


def _print_comparison(result: Result) -> None:
    from pgcidl.comparison.tables import readable_tables
    from pgcidl.runs.folder import Run

    run = Run.read(result.out)
    assert run and result.metrics
    scores = readable_tables(result.metrics["models"], run.target)[0]
    _print_columns([[row[0], *row[-4:]] for row in (scores.header, *scores.cells)])
    _print_path_and_failures(result, "Models and slides that failed")


def _print_plan(result: Result) -> None:
    plan, rows = result.plan or {}, [["fold", "part", "slides", "patients", "classes", "sites"]]
    for fold in plan["splits"]:
        for name, part in ((name, fold[name]) for name in ("train", "val", "test")):
            counts = str(len(part["slides"])), str(part["patients"])
            rows.append([fold["name"], name, *counts, part["classes"], some_of(part["sites"], 4)])
    _print_columns(rows)
    print(f"\n{plan['slides']:,} slides with {plan['tiles']:,} tiles. Rough estimates:")
    print(f"  Time    {duration(plan['seconds'])}, or less if training stops early")
    print(f"  Memory  {decimal(plan['memory_bytes'])}")
    cache, run = decimal(plan["cache_bytes"]), decimal(plan["run_bytes"])
    print(f"  Disk    {cache} more in the cache, and {run} in {result.out}")


def _print_findings(findings: Iterable[Any]) -> int:
    marks = []
    for finding in findings:
        marks.append(finding.mark)
        print(f"{finding.mark:<7}{finding.topic:<11}{finding.text}", flush=True)
        if finding.remedy:
            print(f"{'':<18}{finding.remedy}")
    return SOME_FAILED if "BROKEN" in marks else 0


def _print_path_and_failures(result: Result, heading: str) -> None:
    print((result.report or result.out).absolute())
    if result.failed:
        print(f"{heading} ({len(result.failed)}):", file=sys.stderr)
        for name, message in result.failed.items():
            print(f"  {name}: {message}", file=sys.stderr)


def _print_columns(rows: list[list[str]]) -> None:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(set_cell_size, row, widths)).rstrip())


def _print_inspection(inspection: dict[str, Any], as_json: bool) -> int:
    slides = inspection["slides"]
    good = [slide for slide in slides if slide["status"] == "ok"]
    if as_json:
        print(json.dumps(inspection, indent=2))
    else:
        _print_columns([list(_COLUMNS), *([_cell(s[name]) for name in _COLUMNS] for s in slides)])
        tiles = sum(slide["tiles"] for slide in good)
        print(f"\n{len(good)} of {len(slides)} slides can be used, with {tiles:,} tiles.")
        for problem in inspection["problems"]:
            print(f"- {problem}")
    return NOTHING_DONE if not inspection["usable"] else SOME_FAILED * (good != slides)


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
