"""`pgcidl evaluate`."""

import dataclasses
from collections.abc import Sequence

from pgcidl._console import Warnings
from pgcidl._errors import PgcidlError
from pgcidl._names import some_of, spelling_key
from pgcidl.dataset.classes import as_class
from pgcidl.dataset.tables.rows import Level, Row
from pgcidl.evaluation.prediction_tables import read_predictions
from pgcidl.evaluation.predictions import OK, Prediction
from pgcidl.evaluation.summary import scored
from pgcidl.evaluation.units import with_relatives_seen
from pgcidl.reporting.given import write_labels
from pgcidl.workflows._arguments import Inputs, PathLike, as_path, checked
from pgcidl.workflows._gathering import Given, table_of
from pgcidl.workflows._outlines import Annotations, score_maps
from pgcidl.workflows._result import Result
from pgcidl.workflows._run_folder import Run, read_finished_run
from pgcidl.workflows._scoring import result_of, score_and_report


@checked
def evaluate(
    folder: PathLike,
    labels: Inputs,
    *,
    slide_column: str | None = None,
    label_column: str | None = None,
    patient_column: str | None = None,
    site_column: str | None = None,
    tile_folders: bool = False,
    level: Level | None = None,
    include_seen: bool = False,
    annotations: PathLike | None = None,
    tumour_classes: str | Sequence[str] | None = None,
) -> Result:
    """Score the output of `train` or `predict` against a table, and its maps against outlines.

    The arguments are the options of `pgcidl evaluate`. Metrics and report are written anew.
    """
    given = Given.among(locals())
    outlines = Annotations.given(annotations, tumour_classes)
    out, warnings = as_path(folder), Warnings()
    run = read_finished_run(out)
    table = table_of(given, warnings, need_labels=True)
    warnings.stop_on_faults()
    rows = {spelling_key(row.slide_id): row for row in table.rows}
    predictions = [
        _relabelled(prediction, rows.get(spelling_key(prediction.slide_id)), run)
        for prediction in read_predictions(out, run.classes)
    ]
    predictions = with_relatives_seen(predictions)
    if not scored(predictions, run.classes):
        raise PgcidlError(
            f"{table.path.name} gives no predicted slide a label among {', '.join(run.classes)}. "
            f"The predicted slides are: "
            f"{some_of((p.slide_id for p in predictions if p.status == OK), 3) or 'none'}. "
            "Check the ids and the labels."
        )
    scoring = dataclasses.replace(
        run.scoring,
        level=level or run.scoring.level,
        include_seen=include_seen or run.scoring.include_seen,
    )
    map_scores = None
    if outlines:
        slides = dataclasses.replace(scoring, level="slide").units(predictions)
        map_scores = score_maps(out, slides, run.normal_class, outlines, warnings)
    write_labels(out, predictions)
    score_and_report(out, run, predictions, warnings, map_scores, scoring)
    return result_of(out)


def _relabelled(prediction: Prediction, row: Row | None, run: Run) -> Prediction:
    if row is None:
        return dataclasses.replace(prediction, label="")
    return dataclasses.replace(
        prediction,
        label=as_class(row.label, run.classes),
        patient_id=row.patient_id or prediction.patient_id,
        site=row.site or prediction.site,
        seen=prediction.seen or run.trained_on.overlap("", row.patient_id),
    )
