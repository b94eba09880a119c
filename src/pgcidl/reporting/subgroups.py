"""What is shown of the groups of `--by`: a forest plot for each column, and sentences."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from pgcidl._names import counted, listed
from pgcidl.evaluation.chance import LEVEL
from pgcidl.evaluation.subgroups import FEWEST_OF_A_KIND, FEWEST_PATIENTS, VARIANCE_MARGIN
from pgcidl.formats import Record
from pgcidl.reporting.charts import NotebookFigure
from pgcidl.reporting.story import Story, interval_text
from pgcidl.reporting.style import figure_style

MOST_LISTED = 10
_LONGEST_NAME = 30
_LEAST_P = 0.001


def verdict(story: Story, column: str) -> str:
    """What the test says of a column's groups."""
    test = story.metrics["group_tests"][column]
    title = story.run.target.scores.main_title
    p = test["p"]
    if p is None:
        return (
            f"There is no test: it needs two groups that are large enough and have their {title}."
        )
    total = len(story.metrics["groups"][column])
    tested = len(test["tested"])
    groups = f"the {tested} groups"
    if tested < total:
        groups += f", of {total}, that could be tested"
    p_text = f"p < {_LEAST_P}" if p < _LEAST_P else f"p = {p:.3f}"
    if p < LEVEL:
        return f"The {title} differs between {groups} ({p_text})."
    return f"No difference in the {title} is shown between {groups} ({p_text})."


def left_out(story: Story, column: str) -> str:
    """The count of what was scored and is in no group, or ""."""
    test = story.metrics["group_tests"][column]
    parts = []
    if test["n_missing"]:
        parts.append(f"{counted(test['n_missing'], story.metrics['level'])} without a value")
    if test["n_mixed"]:
        parts.append(f"{counted(test['n_mixed'], 'patient')} whose slides differ in it")
    return f"In no group: {listed(parts)}." if parts else ""


def remark(block: Record) -> str:
    """Why a group stays out of the test, or ""."""
    if block["undefined"]:
        return f"undefined: {block['undefined']}"
    return f"too small to test: {block['too_small']}" if block["too_small"] else ""


def interval_of(block: Record, name: str) -> str:
    """A score's interval in words. Resampling a few patients of a class gives too narrow a one."""
    if block["too_small"] and not block["undefined"]:
        return ""
    return interval_text(block[name]["ci"], block["n_patients"])


def console_lines(story: Story) -> Iterator[str]:
    main = story.run.target.scores.main
    for column, blocks in story.metrics.get("groups", {}).items():
        yield f"By {column}: {verdict(story, column)} {left_out(story, column)}".strip()
        if len(blocks) > MOST_LISTED:
            yield f"  The report has all {len(blocks)} groups."
            continue
        for name, block in blocks.items():
            score = block[main]
            parts = [counted(block["n"], story.metrics["level"]), remark(block)]
            if score["value"] is not None:
                interval = interval_of(block, main) or "no interval"
                parts.insert(0, f"{score['value']:.3f}  ({interval})")
            yield f"  {name:<28} {'; '.join(filter(None, parts))}"


def methods(story: Story) -> Iterator[str]:
    tests = story.metrics.get("group_tests")
    if not (tests and story.metrics["n"]):
        return
    yield f"The same predictions were also scored in groups by {listed(list(tests))}."
    if any(test["p"] is not None for test in tests.values()):
        yield (
            f"The {story.run.target.scores.main_title} was compared between a column's groups by "
            "a Wald F test, with a jackknife over patients; each group's variance was at least the "
            f"pooled one, and all were multiplied by {VARIANCE_MARGIN}. {rule(story)} These "
            "p-values were not corrected for the number of columns."
        )


def rule(story: Story) -> str:
    """Which groups enter the test."""
    kinds = {"classification": "of each class", "survival": "with an event"}
    kind = kinds.get(story.run.target.labels.family)
    among = f", among them {FEWEST_OF_A_KIND} {kind}" if kind else ""
    return f"The test took the groups of at least {FEWEST_PATIENTS} patients{among}."


def forest_data(story: Story, column: str) -> pd.DataFrame:
    """The main score of each of a column's groups. One that is too small has no interval here."""
    main = story.run.target.scores.main
    rows = []
    for name, block in story.metrics["groups"][column].items():
        interval = None if block["too_small"] else block[main]["ci"]
        counts = block["n"], block["n_patients"]
        rows.append([name, *counts, block[main]["value"], *(interval or (None, None))])
    table = pd.DataFrame(rows, columns=["group", "n", "n_patients", "value", "low", "high"])
    table.insert(0, "column", column)
    return table.astype(dict.fromkeys(("value", "low", "high"), float))


@figure_style()
def forest_figure(story: Story, column: str) -> Figure:
    """The chart of `forest_data`, for the groups that have a score, against that of all."""
    scores = story.run.target.scores
    data = forest_data(story, column).dropna(subset="value").reset_index()
    figure = NotebookFigure(figsize=(6.4, 1.1 + 0.27 * len(data)), layout="constrained")
    axes = figure.add_subplot(xlabel=f"{scores.main_title}, by {column}")
    axes.axvline(scores.chance, color="0.7", linestyle=":", label="Chance")
    whole = story.metrics[scores.main]["value"]
    if whole is not None:
        axes.axvline(whole, color="0.4", linestyle="--", linewidth=1, label="All")
    sound = data.dropna(subset="low")
    small = data.drop(sound.index)
    axes.hlines(sound.index, sound["low"], sound["high"], color="C0")
    axes.plot(sound["value"], sound.index, "o", color="C0")
    if len(small):
        axes.plot(small["value"], small.index, "o", color="0.5", mfc="none", label="Too small")
    labels = [f"{_short(name)} ({n})" for name, n in zip(data["group"], data["n"], strict=True)]
    axes.set(yticks=data.index, yticklabels=labels, ylim=(len(data) - 0.4, -0.6))
    figure.legend(loc="outside upper right", ncols=3, fontsize=9)
    return figure


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"
