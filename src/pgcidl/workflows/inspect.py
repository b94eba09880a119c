"""`pgcidl inspect`."""

from dataclasses import asdict
from typing import Any

from pgcidl._console import log
from pgcidl._errors import PgcidlError
from pgcidl._launch import worker_count
from pgcidl._notices import Notices, gravest_first
from pgcidl._options import as_path, command
from pgcidl.dataset.assignments import check_assignments
from pgcidl.dataset.check import check_space, examine, tiling_for, warn_of_damage
from pgcidl.dataset.cohort import SlideInput
from pgcidl.dataset.discover import discover
from pgcidl.dataset.select import at_level, training_cohort
from pgcidl.dataset.splits import split
from pgcidl.dataset.tables.columns import ColumnSpec
from pgcidl.features.space import FeatureSpace, choose_encoder
from pgcidl.reporting.contact_sheet import contact_sheet_paths, write_contact_sheets
from pgcidl.settings import InspectSettings, StudySettings


@command(InspectSettings)
def inspect(settings: InspectSettings) -> dict[str, Any]:
    """Say which slides would be used, and list the problems, before any long work.

    It needs no weights, and writes nothing but the contact sheet that `preview` asks for. With
    `labels`, it opens and lists only the slides that have a row.

    Returns
    -------
    dict
        As `pgcidl inspect --json` prints it: `slides`, `problems`, and `usable`, which is false if
        a fault would stop any command.

    Examples
    --------
    >>> found = pgcidl.inspect("slides", "labels.csv")
    >>> found["usable"], found["slides"][0]["status"], found["slides"][0]["label"]
    (True, 'ok', 'normal')
    """
    notices = Notices(shown=False)
    encoder = choose_encoder(settings.encoder)
    cohort = discover(settings, ColumnSpec.of(settings.table, settings.outcome), notices)
    if settings.labels:  # the other files have been named in a warning
        cohort = cohort.only([slide.slide_id for slide in cohort.slides if slide.row.line])
    tiling = tiling_for(cohort, encoder.tiling, settings.tiles)
    rows = [slide.row for slide in cohort.slides]
    pages = contact_sheet_paths(as_path(settings.preview), len(rows)) if settings.preview else []
    with notices.noting_fault():
        check_assignments([row for row in rows if row.label or row.split == "test"])
    if not cohort.are_features:
        log.info(f"Tiles of {tiling}.")
    cohort = examine(cohort, tiling, worker_count(settings.workers), notices)
    if space := FeatureSpace.commonest(file.header for file in cohort.features.values()):
        log.info(f"{space.announced}.")
        cohort = check_space(cohort, space, notices)
    warn_of_damage(cohort, notices)
    if any(row.label for row in rows) and not notices.faults:
        try:
            usual = at_level(StudySettings("", "", "", outcome=settings.outcome), cohort)
            split(training_cohort(cohort, usual, notices), usual, notices)
        except PgcidlError as error:
            notices.note(
                "training_would_stop", f"Training with the default settings would stop: {error}"
            )
    if pages:
        write_contact_sheets(pages, cohort.slides)
    return {
        "slides": [_describe(slide) for slide in cohort.slides],
        "problems": [*notices.faults, *cohort.failures.values(), *map(str, gravest_first(notices))],
        "usable": not notices.faults,
    }


def _describe(slide: SlideInput) -> dict[str, Any]:
    known = {"slide_id": slide.slide_id, "path": str(slide.path), "status": slide.status}
    cells = {name: getattr(slide.row, name) or None for name in ("label", "patient_id", "split")}
    shares = {name: lost.share for name, lost in slide.left_out.items()}
    return known | asdict(slide.facts) | cells | {"left_out": shares}
