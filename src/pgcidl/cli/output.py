"""Printing each command's outcome. Results go to standard output, all else to standard error."""

from __future__ import annotations

import json
import logging
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len, set_cell_size
from rich.filesize import decimal

from pgcidl._console import duration
from pgcidl._names import some_of

if TYPE_CHECKING:  # each function imports what it needs, so that `--help` is quick
    from pgcidl.reporting.story import Story
    from pgcidl.workflows.results import Result

SOME_FAILED = 1
NOTHING_DONE = 2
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
        case "explore":
            print(*outcome.findings, sep="\n")
            _print_path_and_failures(outcome, "Slides that failed")
        case "compare":
            _print_comparison(outcome)
        case _ if outcome:
            (_print_plan if outcome.plan else _print_result)(outcome)
    return SOME_FAILED if getattr(outcome, "failed", None) else 0


def _print_result(result: Result) -> None:
    if result.metrics and "targets" in result.metrics:
        return _print_targets(result)
    if result.metrics:
        from pgcidl.reporting.story import Story

        story = Story.open(result.out)
        print(*filter(None, story.headline), sep="\n")
        if not story.run.training:
            _print_answers(story)
        if story.metrics["n"]:
            _print_scores(story)
        if story.run.model.why_no_map:
            print(story.run.model.why_no_map)
    return _print_path_and_failures(result, "Slides that failed")


def _print_answers(story: Story) -> None:
    answers, more = story.first_answers()
    _print_columns(answers)
    if more:
        print(f"The other {more:,} are in predictions.csv.")


def _print_scores(story: Story) -> None:
    from pgcidl.reporting import operating, subgroups
    from pgcidl.reporting.stability import StabilityStory
    from pgcidl.reporting.story import interval_text

    metrics = story.metrics
    print(f"{metrics['n']} {metrics['level']}s scored, with 95% intervals:")
    for title, estimate in (story.estimates | story.further_estimates).items():
        value = "undefined" if estimate["value"] is None else f"{estimate['value']:.3f}"
        interval = interval_text(estimate["ci"], metrics["n_patients"])
        print(f"  {title:<28} {value}" + (f"  ({interval})" if interval else ""))
    scores = story.run.target.scores
    across = metrics["across_folds"] and metrics["across_folds"][scores.main]
    training = story.run.training
    if training and training.has_given_splits and across and across["sd"] is not None:
        spread = f"{across['mean']:.3f} ± {across['sd']:.3f}"
        print(f"{scores.main_title} over {across['n']} folds: {spread} (mean ± SD)")
    lines = *operating.console_lines(story), *subgroups.console_lines(story)
    for line in (*lines, *StabilityStory(story).lines()):
        print(line)


def _print_targets(result: Result) -> None:
    from pgcidl.comparison.target_summary import summary_table, trained_targets
    from pgcidl.reporting import subgroups
    from pgcidl.reporting.stability import StabilityStory
    from pgcidl.reporting.story import Story, shared_warning
    from pgcidl.runs.layout import target_folder

    summary = result.metrics or {}
    columns = trained_targets(result.out)
    stories = {column: Story.open(target_folder(result.out, column)) for column in columns}
    if warning := shared_warning(stories.values()):
        print(warning)
    if any(row["n"] for row in summary["targets"]):
        table = summary_table(summary)
        _print_columns([table.header, *table.cells])
    for column, story in stories.items():
        for line in (*subgroups.console_lines(story), *StabilityStory(story).refit_lines()):
            print(f"{column}: {line}")
        if story.has_only_answers:
            print(f"{column}:")
            _print_answers(story)
    _print_path_and_failures(result, "Targets and slides that failed")


def _print_comparison(result: Result) -> None:
    from pgcidl.comparison.tables import scores_table
    from pgcidl.reporting.story import Story, shared_warning

    models = (result.metrics or {})["models"]
    folders = [row["folder"] for row in models if row["status"] == "ok"]
    stories = [Story.open(result.out / folder) for folder in folders]
    if warning := shared_warning(stories):
        print(warning)
    table = scores_table(models, stories[0].run.target.scores)
    _print_columns([table.header, *table.cells])
    _print_path_and_failures(result, "Models and slides that failed")


def _print_plan(result: Result) -> None:
    plan = result.plan or {}
    rows = [["fold", "part", "slides", "patients", "classes", "sites"]]
    for fold in plan["splits"]:
        for name in ("train", "val", "test"):
            part = fold[name]
            counts = str(len(part["slides"])), str(part["patients"])
            rows.append([fold["name"], name, *counts, part["classes"], some_of(part["sites"], 4)])
    _print_columns(rows)
    print(f"\n{plan['slides']:,} slides with {plan['tiles']:,} tiles. Rough estimates:")
    print(f"  Time    {duration(plan['seconds'])}, or less if training stops early")
    print(f"  Memory  {decimal(plan['memory_bytes'])}")
    cache = decimal(plan["cache_bytes"])
    run = decimal(plan["run_bytes"])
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
    if not inspection["usable"]:
        return NOTHING_DONE
    return 0 if good == slides else SOME_FAILED


def _cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
