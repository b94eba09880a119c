"""Everything that a comparison writes beside its models' folders."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

import numpy as np
from matplotlib.figure import Figure
from shapely.geometry.base import BaseGeometry

from pgcidl._atomic import write_text
from pgcidl._console import Warnings, progress
from pgcidl.evaluation import embedding
from pgcidl.evaluation.comparison import Contender, Row
from pgcidl.evaluation.predictions import Prediction
from pgcidl.evaluation.summary import as_arrays, scored
from pgcidl.reporting.comparison.canvas import FIGURES_FOLDER, save_figure
from pgcidl.reporting.comparison.map_figure import map_figure
from pgcidl.reporting.comparison.score_figures import cost_figure, roc_figure
from pgcidl.reporting.comparison.tables import readable_tables, write_tables
from pgcidl.reporting.comparison.vector_figures import anova_figure, plane_figure
from pgcidl.reporting.layout import OVERVIEW_FILE, REPORT_FILE, slide_folder
from pgcidl.reporting.page import data_url, rendered
from pgcidl.reporting.slide_map import StoredSlide, read_slide
from pgcidl.reporting.style import figure_style

LesionOf = Callable[[StoredSlide], BaseGeometry | None]
Drawn = tuple[str, str, Figure]  # the file's name, the caption and the figure

_MAX_MAPS = 4
_OWN_FIGURES = ("roc.*", "cost.*", "umap.*", "pca.*", "anova.*", "maps-[0-9].*")


def write_comparison(
    out: Path,
    contenders: Sequence[Contender],
    rows: list[Row],
    classes: list[str],
    lesion_of: LesionOf | None,
    warnings: Warnings,
) -> None:
    """`rows` gain `eta_squared`."""
    models = [contender for contender in contenders if contender.failure is None]
    for stale in [path for name in _OWN_FIGURES for path in (out / FIGURES_FOLDER).glob(name)]:
        stale.unlink()
    for row in rows:
        row["eta_squared"] = None
    slides, figures = _common_slides(models, classes), []
    with figure_style():
        for drawing in (
            _score_figures(models, classes),
            _map_figures(out, models, slides, classes, lesion_of),
            _vector_figures(out, models, slides, classes, rows, warnings),
        ):
            for name, caption, figure in drawing:
                png = save_figure(figure, out, name).read_bytes()
                figures.append({"name": name, "caption": caption, "url": data_url("png", png)})
    write_tables(out, rows)
    page = rendered(
        "comparison/report.html.j2",
        tables=readable_tables(rows),
        links={model.label: f"./{quote(model.folder)}/{REPORT_FILE}" for model in models},
        models=models,
        failed=[contender for contender in contenders if contender.failure is not None],
        classes=classes,
        figures=figures,
        warnings=dict.fromkeys([*warnings, *(w for m in models for w in m.metrics["warnings"])]),
    )
    write_text(out / REPORT_FILE, page)


def _common_slides(models: Sequence[Contender], classes: list[str]) -> list[Prediction]:
    ids = set.intersection(
        *({row.slide_id for row in scored(m.predictions, classes)} for m in models)
    )
    rows = (row for row in models[0].predictions if row.slide_id in ids)
    return sorted(rows, key=lambda row: row.slide_id)


def _score_figures(models: Sequence[Contender], classes: list[str]) -> Iterator[Drawn]:
    if ranked := [model for model in models if model.metrics["auc"]["value"] is not None]:
        yield "roc", "ROC curves of the held-out slides.", roc_figure(ranked, classes)
        yield "cost", "Cost against score.", cost_figure(ranked)


def _map_figures(
    out: Path,
    models: Sequence[Contender],
    slides: list[Prediction],
    classes: list[str],
    lesion_of: LesionOf | None,
) -> Iterator[Drawn]:
    """Each class's first slide, so that none is picked for how it looks."""

    def folders(row: Prediction) -> dict[str, Path]:
        return {m.label: slide_folder(out / m.folder, row.slide_id) for m in models}

    def is_drawn(row: Prediction) -> bool:
        return all((folder / OVERVIEW_FILE).exists() for folder in folders(row).values())

    firsts = (next((r for r in slides if r.label == c and is_drawn(r)), None) for c in classes)
    for number, row in enumerate([row for row in firsts if row][:_MAX_MAPS], 1):
        outline = lesion_of(read_slide(folders(row)[models[0].label])) if lesion_of else None
        caption = (
            f"The first {row.label} slide by name, with each model's prediction. Heatmaps show "
            "ranks, so every slide has bright tiles, a normal one too."
        )
        yield f"maps-{number}", caption, map_figure(folders(row), row.label, outline)


def _vector_figures(
    out: Path,
    models: Sequence[Contender],
    slides: list[Prediction],
    classes: list[str],
    rows: list[Row],
    warnings: Warnings,
) -> Iterator[Drawn]:
    fold = min((row.fold for row in slides), default="")
    slides = [row for row in slides if row.fold == fold]
    if len(slides) < embedding.MIN_SLIDES:
        warnings.add(
            f"The slide vectors are not drawn: that needs {embedding.MIN_SLIDES} held-out slides "
            f"of one fold, and there are {len(slides)}."
        )
        return
    if embedding.method() == "PCA":
        warnings.add(
            "The slide vectors are drawn by PCA. For UMAP, run pip install 'pgcidl[umap]' and the "
            "same command again."
        )
    truth, _ = as_arrays(slides, classes)
    planes, lines = {}, {}
    with progress("Embedding slide vectors", len(models)) as advance:
        for model in models:
            folders = (slide_folder(out / model.folder, row.slide_id) for row in slides)
            vectors = np.array([read_slide(folder).vector for folder in folders])
            planes[model.label] = embedding.embedded(vectors, 2)
            lines[model.label] = embedding.embedded(vectors, 1)[:, 0]
            advance(1)
    anovas = {label: embedding.one_way_anova(line, truth) for label, line in lines.items()}
    for row in rows:
        if found := anovas.get(row["label"]):
            row["eta_squared"] = found.eta_squared
    which = f"{len(slides)} held-out slides"
    which += f" of fold {fold}, since each fold's model has a space of its own" if fold else ""
    caption = f"The vectors from which each model decided, for the {which}."
    yield embedding.method().lower(), caption, plane_figure(planes, truth, classes)
    caption = (
        "The same vectors on one axis. η² is the share of their variance that lies between the "
        "classes. It describes this embedding, and is no test of one model against another."
    )
    yield "anova", caption, anova_figure(lines, anovas, truth, classes)
