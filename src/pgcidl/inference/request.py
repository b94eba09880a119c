"""What the settings of `predict` mean for a stored model and its slides."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pgcidl._console import Warnings
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._options import as_path
from pgcidl.dataset.check import too_large
from pgcidl.dataset.cohort import Cohort
from pgcidl.dataset.discover import discover
from pgcidl.dataset.select import shard_of, share_labels
from pgcidl.dataset.tables.wanted import Wanted
from pgcidl.models import registry
from pgcidl.runs.model import ModelCard, ModelFolder
from pgcidl.settings import PredictSettings
from pgcidl.targets.registry import options_of
from pgcidl.targets.survival import NO_ERRORS_IN_SURVIVAL


def open_model(settings: PredictSettings) -> ModelFolder:
    """The stored model, with the level, error rate and sensitivity that are asked for."""
    model = ModelFolder.open(as_path(settings.run))
    card = replace(
        model.card,
        level=settings.level or model.card.level,
        error_rate=settings.error_rate or model.card.error_rate,
        sensitivity=settings.sensitivity or model.card.sensitivity,
    )
    card.target.check_sensitivity(card.sensitivity)
    return replace(model, card=card)


def recorded_settings(settings: PredictSettings, card: ModelCard) -> dict[str, Any]:
    """The settings as `run.json` has them, with those that the model decides."""
    stored = ("end_to_end", "level", "error_rate", "sensitivity")
    return settings.recorded(
        model=card.model,
        encoder=card.encoder.name,
        **{name: getattr(card, name) for name in stored},
        **{name: getattr(card.tiling, name) for name in ("tile_um", "tile_px", "stain")},
        **options_of(card.target),
    )


def slides_to_predict(settings: PredictSettings, card: ModelCard, warnings: Warnings) -> Cohort:
    pixels = not card.encoder.is_other_tools
    wanted = Wanted.for_model(settings, card.target.family, card.columns)
    if settings.maps == "errors" and wanted.event:
        raise PgcidlError(NO_ERRORS_IN_SURVIVAL)
    cohort = discover(
        settings.inputs, settings.labels, settings, warnings, prefer_pixels=pixels, wanted=wanted
    )
    # A survival model is by patient without having been asked, so it must not demand patients.
    is_unasked = wanted.event and not any(slide.row.patient_id for slide in cohort.slides)
    if card.level == "patient" and not is_unasked:
        cohort = share_labels(cohort, card.target, warnings)
    cohort = shard_of(cohort, settings.shard)
    rows = [slide.row for slide in cohort.slides]
    warnings.about(
        [row.slide_id for row in rows if card.level == "patient" and not row.patient_id],
        "Slides without a patient_id are predicted alone",
        "To join a patient's slides, give --labels a table with that column.",
    )
    if rows and settings.maps == "errors" and not any(row.label for row in rows):
        raise PgcidlError("--maps errors needs labels. Give --labels, or use --maps all or none.")
    return cohort


def within_limit(cohort: Cohort, card: ModelCard) -> Cohort:
    """Fail the slides of each bag that has more tiles than the model takes."""
    limit = registry.model_class(card.model, card.target.is_number).traits.max_tiles
    faults: dict[Path, SlideError | None] = {}
    for bag in cohort.bags(card.level):
        faults |= dict.fromkeys((slide.path for slide in bag), too_large(bag, card.model, limit))
    return cohort.failing(lambda slide: faults[slide.path])
