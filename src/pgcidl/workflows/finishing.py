"""The last steps of `train` and `predict`: from a stored model to a finished folder."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from pgcidl._errors import PgcidlError
from pgcidl._notices import DIVIDED_PATIENTS, NO_PATIENTS, Notice, Notices
from pgcidl.compute.runtime import Runtime
from pgcidl.dataset.check import warn_of_damage
from pgcidl.dataset.cohort import Cohort
from pgcidl.dataset.tile_sample import TileSample
from pgcidl.evaluation.subgroups import Groups
from pgcidl.features.bags import precision_of
from pgcidl.inference.cohort import (
    EncodedCohort,
    ExtractorOf,
    ResultWriter,
    encode_for,
    from_covariates,
)
from pgcidl.inference.predictor import Predictor
from pgcidl.reporting.slide_files import pixels_of
from pgcidl.reporting.type_gallery import write_gallery
from pgcidl.results.answers import SEEN_SLIDE, Prediction, with_relatives_seen
from pgcidl.runs import tables
from pgcidl.runs.resume import save_finished
from pgcidl.runs.run import FeaturesUsed, FinishedRun, ModelUsed, TrainingDone
from pgcidl.runs.slides import SlideOrigin, SlideRecords, write_origins
from pgcidl.runs.tissue_types import start_names
from pgcidl.workflows.scoring import own_table, score_and_report, write_tables


def predict_and_finish(
    writer: ResultWriter,
    extractor_of: ExtractorOf,
    cohort: Cohort,
    slides_by_fold: Sequence[Collection[str]],
    runtime: Runtime,
    notices: Notices,
    *,
    is_fine: bool,
    groups: Groups,
    training: TrainingDone | None = None,
    include_seen: bool = False,
    options: dict[str, Any] | None = None,
) -> FinishedRun:
    """Predict each slide by the folds that it is given to, and write all the run's outputs."""
    predictor = writer.predictor
    model = predictor.model
    encoded = encode_for(model, extractor_of, cohort, slides_by_fold, is_fine, runtime, notices)
    encoded = writer.write(encoded, runtime)
    cohort = encoded.cohort
    records = SlideRecords(writer.run)
    _gather_caveats(encoded.predicted, records, notices)
    damage = Notices(shown=False)  # each slide's was shown as it was met
    warn_of_damage(cohort, damage)
    # Each table that is scored decides these anew. In `predict` they are the model's, and stay.
    rescored = (DIVIDED_PATIENTS.code, NO_PATIENTS.code) if training else ()
    run = writer.run.finished(
        features=_features_used(predictor, encoded),
        model=_model_used(predictor, encoded, is_applied=not training),
        training=training,
        include_seen=include_seen,
        notices=tuple(notice for notice in (*notices, *damage) if notice.code not in rescored),
    )
    origins = {
        slide.slide_id: SlideOrigin.of(
            pixels_of(slide, runtime.cache, writer.maps), encoded.files[slide.slide_id]
        )
        for slide in encoded.predicted.slides
    }
    write_origins(run.folder, model.path, origins, options or {})
    tables.write_inputs(run.folder, cohort, run.splits)
    covariates = set(model.card.columns.get("covariates", ()))
    filled = {name for slide in encoded.predicted.slides for name, _ in slide.row.extra}
    if covariates and (training or filled >= covariates):
        tables.write_covariates(run, from_covariates(predictor, encoded, records))
    if predictor.tissue_types and writer.maps != "none" and encoded.predicted.slides:
        sample = TileSample.of(encoded.predicted.slides, runtime.memory)
        write_gallery(run.folder, predictor.tissue_types, sample, runtime)
        start_names(run.folder, like=model.path.parent)
    rows = _rows(run, encoded, records, runtime)
    write_tables(run, rows, records)
    score_and_report(run, rows, records, own_table(run), run.scoring, shown=notices, groups=groups)
    if not cohort.usable:
        raise PgcidlError(f"No slide could be predicted. {cohort.slides[0].error}")
    return save_finished(run, cohort, runtime.cache)


def _gather_caveats(predicted: Cohort, records: SlideRecords, notices: Notices) -> None:
    """Give the run one notice for each kind that its slides' results have."""
    by_code: dict[str, dict[str, Notice]] = defaultdict(dict)
    for slide_id in predicted.by_id:
        for caveat in records[slide_id].caveats:
            by_code[caveat.code][slide_id] = caveat
    for by_slide in by_code.values():
        first = next(iter(by_slide.values()))
        notices.add(first if first.about_model else first.among([*by_slide], len(predicted.slides)))


def _features_used(predictor: Predictor, encoded: EncodedCohort) -> FeaturesUsed:
    card = predictor.model.card
    slides = encoded.cohort.usable
    files = [file for by_fold in encoded.files.values() for file in by_fold.values()]
    return FeaturesUsed(
        encoder=card.encoder.name,
        tile_um=card.tiling.tile_um,
        tile_px=card.tiling.tile_px,
        stain=card.tiling.stain,
        precision=precision_of(files),
        slides=len(slides),
        filters=Counter(name for slide in slides for name in slide.left_out),
        masked=sum(bool(slide.mask) for slide in slides),
        regions=sum(bool(slide.region) for slide in slides),
        has_edge_tiles=any(
            f.header.geometry and f.header.geometry.has_partial_tiles for f in files
        ),
    )


def _model_used(predictor: Predictor, encoded: EncodedCohort, is_applied: bool) -> ModelUsed:
    model = predictor.model
    card = model.card
    point = model.operating_point
    # A stored pgcidl-v2 holds its map, and not its answer, to the option of that name.
    false_alarms = point.false_alarms if point.moves_answer else card.options.get("false_alarms")
    has_normal = card.target.normal_class is not None
    used = ModelUsed(
        name=str(card.model),
        level=card.level,
        end_to_end=card.end_to_end,
        error_rate=card.error_rate,
        sensitivity=card.sensitivity,
        false_alarms=false_alarms if has_normal else None,
        calibration=model.calibration_source({tuple(files) for files in encoded.files.values()}),
        map_caveat="" if predictor.why_no_map else predictor.classifiers[0].head.traits.map_caveat,
        why_no_map=predictor.why_no_map,
        map_follows_answer=point.moves_answer and has_normal,
        has_fine_maps=encoded.has_fine_maps,
        columns=card.columns,
    )
    return replace(used, trained_on=card.trained_on, tested=model.tested()) if is_applied else used


def _rows(
    run: FinishedRun, encoded: EncodedCohort, records: SlideRecords, runtime: Runtime
) -> list[Prediction]:
    """A row for each slide that failed or was predicted. In `train`, those are the test slides."""
    folds_of = defaultdict(list)
    for fold in run.splits if len(run.splits) > 1 else ():
        for slide_id in fold.test:
            folds_of[slide_id].append(fold.name)
    divided = set(own_table(run).divided)
    tested = {slide_id for fold in run.splits for slide_id in fold.test}
    rows = []
    for slide in encoded.cohort.slides:
        folds = folds_of[slide.slide_id]
        row = Prediction(
            slide_id=slide.slide_id,
            patient_id=slide.row.patient_id,
            site=slide.row.site,
            fold=folds[0] if len(folds) == 1 else "",
            status=slide.status,
            message=slide.message,
        )
        row = tables.marked_if_divided(tables.labelled(row, slide.row.label, run.target), divided)
        if slide.error:
            rows.append(row)
        elif slide.slide_id in encoded.files:
            result = records[slide.slide_id]
            seen = run.model.trained_on.overlap(slide.fingerprint(runtime.cache), row.patient_id)
            if run.training and slide.slide_id not in tested:  # a reader corrected its map
                seen = SEEN_SLIDE
            rows.append(replace(row, answer=result.answer, seen=seen, unlike=result.is_unlike))
    return with_relatives_seen(rows)
