"""Everything that a comparison writes beside its models' folders."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from pgcidl._atomic import write_text
from pgcidl._console import Warnings, log
from pgcidl._names import listed
from pgcidl.comparison.canvas import FIGURES_FOLDER, save_figure
from pgcidl.comparison.map_figure import map_figure
from pgcidl.comparison.rows import ModelRun, comparison_rows, runs_digest
from pgcidl.comparison.score_figures import cost_figure, roc_figure
from pgcidl.comparison.specs import ModelSpec
from pgcidl.comparison.tables import Row, readable_tables, write_tables
from pgcidl.comparison.vector_figures import anova_figure, plane_figure
from pgcidl.evaluation import embedding
from pgcidl.evaluation.chance import LEVEL
from pgcidl.evaluation.predictions import Prediction
from pgcidl.formats import COMPARISON
from pgcidl.reporting.annotations import Annotations
from pgcidl.reporting.methods import methods_paragraph
from pgcidl.reporting.page import data_url, rendered
from pgcidl.reporting.style import figure_style
from pgcidl.reporting.verdict import gravest_first
from pgcidl.runs import layout
from pgcidl.runs.folder import Run
from pgcidl.runs.slide import SlideResult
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
    warnings: Warnings,
) -> dict[str, Any]:
    """Write the tables, figures and report unless they are current. Return `comparison.json`."""
    runs = [ModelRun(s, failed[s.label]) if s.label in failed else ModelRun.read(s) for s in specs]
    path, digest = out / layout.COMPARISON_FILE, runs_digest(runs, target)
    earlier = COMPARISON.read(path, dict[str, Any]) if path.exists() else {}
    is_current = runs_digest(runs, target, earlier.get("models", [])) == digest
    if is_current and (out / layout.REPORT_FILE).exists():
        log.info(f"{out} already holds this comparison, finished. Nothing was changed.")
        return earlier
    path.unlink(missing_ok=True)
    models, etas = [run for run in runs if run.failure is None], dict[str, float]()
    for stale in [path for name in _OWN_FIGURES for path in (out / FIGURES_FOLDER).glob(name)]:
        stale.unlink()
    slides, figures = _common_slides(models), []
    with figure_style():
        for name, caption, figure in itertools.chain(
            _score_figures(models, target),
            _map_figures(models, slides, target, outlines),
            _vector_figures(models, slides, target, etas, warnings),
        ):
            png = save_figure(figure, out, name).read_bytes()
            figures.append({"name": name, "caption": caption, "url": data_url("png", png)})
    rows = [row | {"eta_squared": etas.get(row["label"])} for row in comparison_rows(runs, target)]
    write_tables(out, rows, target)
    page = rendered(
        "comparison.html.j2",
        tables=readable_tables(rows, target),
        name=out.resolve().name,
        headline=_headline(rows, target),
        meaning=target.meaning,
        methods=_methods(models),
        models=models,
        failed=[run for run in runs if run.failure is not None],
        target=target,
        figures=figures,
        warnings=gravest_first([*warnings, *(w for m in models for w in m.metrics["warnings"])]),
    )
    write_text(out / layout.REPORT_FILE, page)
    # Last, because it marks the tables and figures as whole.
    COMPARISON.write(path, {"runs_sha256": digest, "classes": target.outputs, "models": rows})
    return COMPARISON.read(path, dict[str, Any])


def _headline(rows: Sequence[Row], target: Target) -> tuple[str, str] | None:
    main = target.main_metric
    if not (scored := [row for row in rows if row.get(main) is not None]):
        return None
    top, reference = max(round(row[main], 3) for row in scored), scored[0]["label"]
    best = [row["label"] for row in scored if round(row[main], 3) == top]
    verb = "has" if len(best) == 1 else "share"
    answer = f"{listed(best)} {verb} the highest {target.headlines[main]}, {top:.3f}."
    clear = [r["label"] for r in scored if (p := r[f"{main}_p"]) is not None and p < LEVEL]
    if not clear:
        return answer, f"No model differs from {reference} by more than chance could explain."
    verb = "differs" if len(clear) == 1 else "differ"
    return answer, f"{listed(clear)} {verb} from {reference} by more than chance could explain."


def _methods(models: Sequence[ModelRun]) -> str:
    first, *others = models
    paragraph = methods_paragraph(Run.read_finished(first.spec.out), first.metrics)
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
    if ranked := [m for m in models if m.metrics[target.main_metric]["value"] is not None]:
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

    def folders(row: Prediction) -> dict[str, Path]:
        return {m.label: layout.slide_folder(m.spec.out, row.slide_id) for m in models}

    def is_drawn(row: Prediction) -> bool:
        return all((folder / layout.OVERVIEW_FILE).exists() for folder in folders(row).values())

    drawn = [row for row in slides if is_drawn(row)]
    strata = target.strata([row.label for row in drawn]) if drawn else []
    names = sorted(set(strata)) if target.is_number else [c for c in target.outputs if c in strata]
    for number, stratum in enumerate(names[:_MAX_MAPS], 1):
        row = drawn[strata.index(stratum)]
        maps = {name: SlideResult.read(f, target).with_table(f) for name, f in folders(row).items()}
        outline = outlines and outlines.lesion_of(maps[models[0].label])
        picture = folders(row)[models[0].label] / layout.THUMBNAIL_FILE
        caption = (
            f"The first {stratum} slide by name, with each model's prediction. Heatmaps show "
            "ranks, so every slide has bright tiles, a normal one too."
        )
        yield (
            f"maps-{number}",
            caption,
            map_figure(maps, picture, target, target.spoken(row.label), outline),
        )


def _vector_figures(
    models: Sequence[ModelRun],
    slides: list[Prediction],
    target: Target,
    etas: dict[str, float],
    warnings: Warnings,
) -> Iterator[Drawn]:
    """Draw the slide vectors, and put each model's η² into `etas`. Both are by class."""
    if target.is_number:
        return
    fold = min((row.fold for row in slides), default="")
    slides = [row for row in slides if row.fold == fold]
    if len(slides) < embedding.MIN_SLIDES:
        warnings.add(
            f"The slide vectors are not drawn: that needs {embedding.MIN_SLIDES} held-out slides "
            f"from one round of cross-validation, and there are {len(slides)}."
        )
        return
    truth, _ = target.arrays(slides)
    classes = target.outputs
    planes = {}
    for model in models:
        folders = (layout.slide_folder(model.spec.out, row.slide_id) for row in slides)
        vectors = np.array([SlideResult.read(folder, target).vector for folder in folders])
        planes[model.label] = embedding.principal_plane(vectors)
    lines = {label: plane[:, 0] for label, plane in planes.items()}
    anovas = {label: embedding.one_way_anova(line, truth) for label, line in lines.items()}
    etas |= {label: anova.eta_squared for label, anova in anovas.items() if anova}
    which = f"{len(slides)} held-out slides"
    which += f" of round {fold}, since each round's model has a space of its own" if fold else ""
    caption = f"The vectors from which each model decided, for the {which}."
    yield "pca", caption, plane_figure(planes, truth, classes)
    caption = (
        "The same vectors on their first principal axis. η² is the share of their variance that "
        "lies between the classes. It describes this axis, and is no test of one model against "
        "another."
    )
    yield "anova", caption, anova_figure(lines, anovas, truth, classes)
