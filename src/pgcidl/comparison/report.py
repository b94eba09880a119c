"""Everything that a comparison writes beside its models' folders."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from pgcidl._atomic import write_text
from pgcidl._console import log
from pgcidl._names import listed
from pgcidl._notices import Notices
from pgcidl.comparison.figures import (
    anova_figure,
    cost_figure,
    map_figure,
    plane_figure,
    roc_figure,
    save_figure,
)
from pgcidl.comparison.rows import ModelRun, are_same_runs, differences, model_rows
from pgcidl.comparison.specs import ModelSpec
from pgcidl.comparison.tables import Row, readable_tables, write_tables
from pgcidl.evaluation.annotations import Annotations
from pgcidl.evaluation.comparing import MIN_SLIDES, one_way_anova, principal_plane
from pgcidl.evaluation.scores import Scores, numbered
from pgcidl.formats import COMPARISON
from pgcidl.reporting.links import link_runs
from pgcidl.reporting.methods import methods_paragraph
from pgcidl.reporting.overview import as_pictured
from pgcidl.reporting.story import shared_notices, shared_warning
from pgcidl.reporting.style import figure_style, rendered
from pgcidl.results.answers import Prediction
from pgcidl.runs import layout
from pgcidl.runs.slides import SlideRecords
from pgcidl.targets.base import Target

Drawn = tuple[str, str, Figure]  # the file's name, the caption and the figure

_MAX_MAPS = 4
# Earlier releases drew `umap` in place of `pca`.
_OWN_FIGURES = ("roc.*", "cost.*", "umap.*", "pca.*", "anova.*", "maps-[0-9].*")


def write_comparison(
    out: Path,
    specs: Sequence[ModelSpec],
    failed: Mapping[str, str],
    target: Target,
    outlines: Annotations | None,
    notices: Notices,
) -> dict[str, Any]:
    """Write the tables, figures and report unless they are current. Return `comparison.json`."""
    models = [ModelRun.read(spec) for spec in specs if spec.label not in failed]
    rows = model_rows(specs, models, failed, target.scores)
    path = out / layout.COMPARISON_FILE
    earlier = COMPARISON.read(path, dict[str, Any]) if path.exists() else {}
    if are_same_runs(rows, earlier.get("models", [])) and (out / layout.REPORT_FILE).exists():
        log.info(f"{out} already holds this comparison, finished. Nothing was changed.")
        return earlier
    path.unlink(missing_ok=True)
    for pattern in _OWN_FIGURES:
        for stale in (out / layout.FIGURES_FOLDER).glob(pattern):
            stale.unlink()
    slides = _common_slides(models)
    etas: dict[str, float] = {}
    figures = []
    with figure_style():
        for name, caption, figure in itertools.chain(
            _score_figures(models, target),
            _map_figures(models, slides, target, outlines),
            _vector_figures(models, slides, target, etas, notices),
        ):
            figures.append((save_figure(figure, out, name), caption))
    compared = differences(models, target.scores)
    for row in rows:
        row |= compared.get(row["label"], {}) | {"eta_squared": etas.get(row["label"])}
    tables = readable_tables(rows, target.scores, any(model.story.has_maps for model in models))
    write_tables(out, rows, tables)
    shared, by_model = shared_notices({model.label: model.story for model in models}, notices)
    page = rendered(
        "comparison.html.j2",
        tables=tables,
        folders=link_runs(out, {model.label: model.spec.out for model in models}),
        name=out.resolve().name,
        headline=headline(rows, target.scores),
        warning=shared_warning(model.story for model in models),
        meaning=target.scores.metrics[target.scores.main].meaning,
        methods=_methods(models),
        models=models,
        failed=failed,
        target=target,
        figures=figures,
        notices=shared,
        by_run=by_model,
    )
    write_text(out / layout.REPORT_FILE, page)
    # Last, because it marks the tables and figures as whole.
    COMPARISON.write(path, {"classes": target.outputs, "models": rows})
    return COMPARISON.read(path, dict[str, Any])


def headline(rows: Sequence[Row], scores: Scores) -> tuple[str, str]:
    main = scores.main
    scored = [row for row in rows if row[main] is not None]
    if not scored:
        return "", ""
    top = max(round(row[main], 3) for row in scored)
    reference = scored[0]["label"]
    best = [row["label"] for row in scored if round(row[main], 3) == top]
    verb = "has" if len(best) == 1 else "share"
    answer = f"{listed(best)} {verb} the highest {scores.main_title}, {top:.3f}."
    if len(scored) == 1:
        return f"{reference} has {scores.main_title} {top:.3f}.", "No other model has a score."
    clear = [row["label"] for row in scored if row[f"{main}_verdict"] in ("higher", "lower")]
    if not clear:
        return answer, f"No model differs from {reference} by more than chance could explain."
    verb = "differs" if len(clear) == 1 else "differ"
    return answer, f"{listed(clear)} {verb} from {reference} by more than chance could explain."


def _methods(models: Sequence[ModelRun]) -> str:
    first, *others = models
    paragraph = methods_paragraph(first.story)
    if not others:
        return paragraph
    return (
        f"{paragraph} It was compared on the same splits with "
        f"{listed([model.label for model in others])}. Each model had its own training settings. "
        f"Differences from {first.label} were tested by a paired "
        "permutation test over patients, with Holm's correction."
    )


def _common_slides(models: Sequence[ModelRun]) -> list[Prediction]:
    ids = set.intersection(*({row.slide_id for row in model.scored} for model in models))
    return sorted((r for r in models[0].scored if r.slide_id in ids), key=lambda r: r.slide_id)


def _score_figures(models: Sequence[ModelRun], target: Target) -> Iterator[Drawn]:
    if ranked := [m for m in models if m.main_score["value"] is not None]:
        if not target.is_number:
            yield (
                "roc",
                "ROC curves of the held-out slides. A better model bends nearer the top left.",
                roc_figure(ranked, target),
            )
        yield (
            "cost",
            "What each model costs to store and to train, against its score.",
            cost_figure(ranked, target),
        )


def _map_figures(
    models: Sequence[ModelRun],
    slides: list[Prediction],
    target: Target,
    outlines: Annotations | None,
) -> Iterator[Drawn]:
    """Draw each stratum's first slide by name, so that none is picked for how it looks."""
    mapped = [model for model in models if not model.story.run.model.why_no_map]
    if not mapped:
        return
    records = {model.label: SlideRecords(model.story.run) for model in mapped}

    def is_drawn(row: Prediction) -> bool:
        folders = [slides.folder(row.slide_id) for slides in records.values()]
        return all((folder / layout.OVERVIEW_FILE).exists() for folder in folders)

    drawn = list(filter(is_drawn, slides))
    strata = target.labels.strata([row.label for row in drawn]) if drawn else []
    names = sorted(set(strata)) if target.is_number else [c for c in target.outputs if c in strata]
    first = mapped[0].label
    for number, stratum in enumerate(names[:_MAX_MAPS], 1):
        row = drawn[strata.index(stratum)]
        maps = {label: stored.with_map(row.slide_id) for label, stored in records.items()}
        outline = outlines and outlines.lesion_of(maps[first])
        picture, outline = as_pictured(records[first].folder(row.slide_id), maps[first], outline)
        maps = {label: slide.cropped() for label, slide in maps.items()}
        caption = (
            f"The first {stratum} slide by name, with each model's prediction. Heatmaps show "
            "ranks, so every slide has bright tiles, a normal one too."
        )
        yield (
            f"maps-{number}",
            caption,
            map_figure(maps, picture, target, target.labels.display_label(row.label), outline),
        )


def _vector_figures(
    models: Sequence[ModelRun],
    slides: list[Prediction],
    target: Target,
    etas: dict[str, float],
    notices: Notices,
) -> Iterator[Drawn]:
    """Draw the slide vectors, and put each model's η² into `etas`. Both are by class."""
    if target.is_number:
        return
    fold = min((row.fold for row in slides), default="")
    slides = [row for row in slides if row.fold == fold]
    if len(slides) < MIN_SLIDES:
        notices.note(
            "few_vectors",
            f"The slide vectors are not drawn: that needs {MIN_SLIDES} held-out slides "
            f"from one fold, and there are {len(slides)}.",
        )
        return
    truth, _ = target.scores.arrays(slides)
    classes = target.outputs
    planes = {}
    for model in models:
        records = SlideRecords(model.story.run)
        vectors = np.array([records.read(row.slide_id).vector for row in slides])
        planes[model.label] = principal_plane(vectors)
    lines = {label: plane[:, 0] for label, plane in planes.items()}
    patients = numbered(slides, "patient")
    anovas = {label: one_way_anova(line, truth, patients) for label, line in lines.items()}
    etas |= {label: anova.eta_squared for label, anova in anovas.items() if anova}
    which = f"{len(slides)} held-out slides"
    which += f" of fold {fold}, since each fold's model has a space of its own" if fold else ""
    caption = f"The vectors from which each model decided, for the {which}."
    yield "pca", caption, plane_figure(planes, truth, classes)
    caption = (
        "The same vectors on their first principal axis. η² is the share of their variance that "
        "lies between the classes. It describes this axis, and is no test of one model against "
        "another."
    )
    yield "anova", caption, anova_figure(lines, anovas, truth, classes)
