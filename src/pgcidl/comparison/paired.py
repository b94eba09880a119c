"""`compare --runs`: finished runs or predictions, paired on the slides that they all scored."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pgcidl._atomic import write_text
from pgcidl._errors import PgcidlError
from pgcidl._names import counted, id_key, listed, some_of
from pgcidl._notices import Notices
from pgcidl.comparison.figures import roc_figure, save_figure
from pgcidl.comparison.report import headline
from pgcidl.comparison.rows import ScoredRun, differences, score_cells, with_same_columns
from pgcidl.comparison.tables import scores_table, write_tables
from pgcidl.evaluation.scores import Scoring
from pgcidl.evaluation.summary import main_scores
from pgcidl.formats import COMPARISON
from pgcidl.reporting.story import Story, shared_notices, shared_warning
from pgcidl.reporting.style import figure_style, rendered
from pgcidl.results.answers import OK, Prediction
from pgcidl.runs import layout
from pgcidl.runs.tables import read_predictions
from pgcidl.settings import Level

Slides = Mapping[str, Prediction]  # by the key of their id

_MOST_RELABELLED = 0.1  # past this share of the slides, the runs are of different questions


def write_paired(folders: Sequence[Path], out: Path, level: Level) -> dict[str, Any]:
    """Write the tables, the figure and the report, and return `comparison.json`."""
    stories = dict(zip(_labels(folders), map(Story.open, folders), strict=True))
    _check_targets(stories)
    _check_out(out)
    notices = Notices()
    runs = _on_shared_slides(stories, level, notices)
    target = runs[0].story.run.target
    scores = target.scores
    compared = differences(runs, scores)
    rows = []
    for run in runs:
        folder = str(run.story.run.folder.absolute())
        row = {"model": run.story.run.model.name, **score_cells(run.story.metrics, scores)}
        row |= compared[run.label] | {"label": run.label, "folder": folder, "status": OK}
        rows.append(row)
    rows = with_same_columns(rows)
    tables = [scores_table(rows, scores, scores.compared)]
    # First, so that an interrupted command finds the folder to be its own.
    COMPARISON.write(out / layout.COMPARISON_FILE, {"classes": target.outputs, "models": rows})
    write_tables(out, rows, tables)
    for stale in (out / layout.FIGURES_FOLDER).glob("roc.*"):
        stale.unlink()
    figures = []
    if not target.is_number and runs[0].main_score["value"] is not None:
        with figure_style():
            figure = save_figure(roc_figure(runs, target), out, "roc")
        figures.append((figure, "ROC curves on the shared slides."))
    shared, by_run = shared_notices(stories, notices)
    page = rendered(
        "paired.html.j2",
        name=out.resolve().name,
        warning=shared_warning(stories.values()),
        headline=headline(rows, scores),
        meaning=scores.metrics[scores.main].meaning,
        stories=stories,
        tables=tables,
        figures=figures,
        notices=shared,
        by_run=by_run,
        methods=_methods(runs),
    )
    write_text(out / layout.REPORT_FILE, page)
    return COMPARISON.read(out / layout.COMPARISON_FILE, dict[str, Any])


def _labels(folders: Sequence[Path]) -> list[str]:
    """Each folder's name or, where two are alike, its path from where they part."""
    paths = [folder.resolve() for folder in folders]
    if len(set(paths)) < max(len(paths), 2):
        raise PgcidlError("--runs takes two or more different runs, as in: --runs first second")
    if len({path.name for path in paths}) == len(paths):
        return [path.name for path in paths]
    return [path.relative_to(os.path.commonpath(paths)).as_posix() for path in paths]


def _check_targets(stories: Mapping[str, Story]) -> None:
    targets = {label: story.run.target for label, story in stories.items()}
    if len({(target.labels.family, tuple(target.outputs)) for target in targets.values()}) > 1:
        found = "; ".join(f"{label}: {target}" for label, target in targets.items())
        raise PgcidlError(
            f"The runs predict different things ({found}). Compare runs with the same kind of "
            "label, and the same classes in the same order."
        )


def _check_out(out: Path) -> None:
    is_ours = (out / layout.COMPARISON_FILE).is_file() and not (out / layout.RUN_FILE).exists()
    layout.refuse_other_files(out, is_ours=is_ours)


def _on_shared_slides(
    stories: Mapping[str, Story], level: Level, notices: Notices
) -> list[ScoredRun]:
    """Score each run again, on the slides that all have. If any counts patients, all do."""
    slides = {label: _scored_slides(label, story) for label, story in stories.items()}
    keys = _shared_keys(slides, notices)
    if any(story.scoring.level == "patient" for story in stories.values()):
        level = "patient"
    known = {key: _best_known([found[key] for found in slides.values()]) for key in keys}
    runs = []
    for label, story in stories.items():
        scoring = Scoring(story.scoring.scores, level, False, story.scoring.cross_validated)
        scored = scoring.scored([replace(known[k], answer=slides[label][k].answer) for k in keys])
        metrics = {**story.metrics, **main_scores(scored, scoring), "level": level}
        runs.append(ScoredRun(label, replace(story, metrics=metrics), scored))
    return runs


def _scored_slides(label: str, story: Story) -> Slides:
    """A run's labelled slides that its model had not learnt from."""
    rows = Scoring(story.scoring.scores).scored(read_predictions(story.run))
    if not rows:
        raise PgcidlError(
            f"{label} has no held-out slide with a label. Give it labels with `pgcidl evaluate`."
        )
    return {id_key(row.slide_id): row for row in rows}


def _shared_keys(slides: Mapping[str, Slides], notices: Notices) -> list[str]:
    """The slides that all runs scored, against the same label."""
    first, *others = slides.values()
    shared = [key for key in first if all(key in found for found in others)]
    if not shared:
        examples = (
            f"{label} has {some_of((row.slide_id for row in found.values()), 2)}"
            for label, found in slides.items()
        )
        raise PgcidlError(f"The runs scored no slide in common: {'; '.join(examples)}.")
    agreed = {
        key for key in shared if all(found[key].truth == first[key].truth for found in others)
    }
    differing = [first[key].slide_id for key in shared if key not in agreed]
    remedy = "To score them alike, give each run the same table with `pgcidl evaluate --out`."
    if len(differing) > _MOST_RELABELLED * len(shared):
        raise PgcidlError(
            f"The runs have different labels for {len(differing)} of their {len(shared)} shared "
            f"slides: {some_of(differing)}. {remedy}"
        )
    notices.about("labels_differ", differing, "Slides whose labels differ are left out")
    ids = {key: row.slide_id for found in slides.values() for key, row in found.items()}
    in_all = set(shared)
    unshared = [name for key, name in ids.items() if key not in in_all]
    notices.about("not_shared", unshared, "Slides that not every run scored are left out")
    return [key for key in shared if key in agreed]


def _best_known(rows: Sequence[Prediction]) -> Prediction:
    """One slide, with the first patient and site that any run has for it."""
    return replace(
        rows[0],
        patient_id=next((row.patient_id for row in rows if row.patient_id), ""),
        site=next((row.site for row in rows if row.site), ""),
    )


def _methods(runs: Sequence[ScoredRun]) -> str:
    first, *others = runs
    metrics = first.story.metrics
    is_doubled = any(run.story.scoring.cross_validated for run in runs)
    return (
        f"The held-out predictions of {listed([run.label for run in others])} were compared with "
        f"those of {first.label}, on the {counted(metrics['n'], metrics['level'])} that all had "
        "scored against the same label. Intervals came from bootstrap resamples of the patients. "
        "Differences were tested by a paired permutation test over patients, with Holm's correction"
        f"{', and with their variance doubled for cross-validation' if is_doubled else ''}."
    )
