"""The pages of a run: `report.html`, which is one file that opens offline, and the model card.

The template that is named after the target's family extends `report.html.j2`.
"""

from collections.abc import Sequence
from dataclasses import replace

from pgcidl._atomic import write_text
from pgcidl._names import counted
from pgcidl.dataset.folds import learnt_slides
from pgcidl.encoders.registry import PRESETS
from pgcidl.encoders.spec import TUNED
from pgcidl.evaluation.intervals import RESAMPLES
from pgcidl.evaluation.maps import PIXEL_TITLES
from pgcidl.reporting import charts, operating, subgroups
from pgcidl.reporting.links import link_summary
from pgcidl.reporting.methods import flow_lines, methods_paragraph
from pgcidl.reporting.slide_entries import errors_by, gallery, slide_entries
from pgcidl.reporting.stability import StabilityStory
from pgcidl.reporting.story import Story, slide_trust
from pgcidl.reporting.style import (
    area_text,
    factor_colours,
    factor_legends,
    markdown_text,
    rendered,
)
from pgcidl.reporting.submission import SavedCharts, write_flow_and_checklist
from pgcidl.reporting.tissue_types import type_entries
from pgcidl.results.answers import OK, Prediction
from pgcidl.runs.card import ModelCard
from pgcidl.runs.layout import MODEL_FOLDER, REPORT_FILE
from pgcidl.runs.slides import SlideRecords

CARD_PAGE = "README.md"


def write_report(story: Story, predictions: Sequence[Prediction], records: SlideRecords) -> None:
    run = story.run
    target = run.target
    entries = slide_entries(target, records, predictions)
    truth, values = target.scores.arrays(story.scoring.scored(predictions))
    legends = zip(factor_legends(target), factor_colours(target), strict=True)
    saved = SavedCharts(run.folder)
    page = rendered(
        f"{target.labels.family}.html.j2",
        story=story,
        run=run,
        target=target,
        metrics=story.metrics,
        truth=truth,
        values=values,
        charts=charts,
        saved=saved,
        types=type_entries(run.folder),
        operating=operating,
        subgroups=subgroups,
        stability=StabilityStory(story),
        pixel_titles=PIXEL_TITLES,
        resamples=RESAMPLES,
        methods=methods_paragraph(story),
        flow=flow_lines(story.metrics["flow"]),
        name=run.folder.resolve().name,
        slide_trust=slide_trust,
        area_text=area_text,
        errors={column: errors_by(column, predictions) for column in ("patient_id", "site")},
        slides=[row for row in predictions if row.status == OK],
        failed=[row for row in predictions if row.status != OK],
        entries=entries,
        gallery=gallery(target, records, entries),
        factors=dict(zip(target.factors, legends, strict=True)),
        summary=link_summary(run.folder),
    )
    saved.remove_stale()
    write_flow_and_checklist(story, predictions)
    write_text(run.folder / REPORT_FILE, page)


def write_model_card(story: Story) -> None:
    """Write a page into the model's folder, for whoever is given it. It names no one."""
    run = story.run
    card = ModelCard.read(run.folder / MODEL_FOLDER)
    if story.metrics["table"]:
        story = replace(story, metrics={**story.metrics, "table": "a later table"})
    preset = PRESETS.get(card.encoder.name.removesuffix(TUNED))
    learnt = learnt_slides(run.splits)
    page = rendered(
        "model_card.md.j2",
        story=story,
        run=run,
        card=card,
        metrics=story.metrics,
        methods=methods_paragraph(story),
        learnt=counted(len(learnt), "slide"),
        licence=preset and preset.licence,
        text=markdown_text,
    )
    write_text(run.folder / MODEL_FOLDER / CARD_PAGE, page)
