"""The end of `train` and `predict`: tables, metrics and report from the slides' answers."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from pgcidl._console import Warnings
from pgcidl._errors import PgcidlError
from pgcidl.dataset.classes import as_class
from pgcidl.evaluation.prediction_tables import write_predictions
from pgcidl.evaluation.predictions import OK, Prediction
from pgcidl.evaluation.units import with_relatives_seen
from pgcidl.workflows._cases import Case, failures, usable
from pgcidl.workflows._input_table import write_input_table
from pgcidl.workflows._result import Result
from pgcidl.workflows._run_folder import Run
from pgcidl.workflows._scoring import result_of, score_and_report
from pgcidl.workflows._survey import warn_of_damage


def finish_run(
    out: Path,
    run: Run,
    cases: Sequence[Case],
    answers: Mapping[str, Prediction],
    everything: Sequence[Case] = (),
) -> Result:
    """Write the tables, the metrics and the report. `everything` includes slides left out."""
    warn_of_damage(cases, damage := Warnings(shown=False))
    run.warnings += damage
    run.knows_patients = all(case.row.patient_id for case in cases)
    write_input_table(out, everything or cases, cases, run.splits)
    tested_by = [(slide_id, fold.name) for fold in run.splits for slide_id in fold.test]
    cross_validated = len(run.splits) > 1 and len(dict(tested_by)) == len(tested_by)
    folds = dict(tested_by) if cross_validated else {}
    predictions = []
    for case in cases:
        row = dataclasses.replace(
            answers.get(case.slide_id, Prediction(case.slide_id)),
            patient_id=case.row.patient_id,
            site=case.row.site,
            fold=folds.get(case.slide_id, ""),
            label=as_class(case.row.label, run.classes),
            status=case.error.status if case.error else OK,
            message=case.message,
        )
        if case.error or row.probabilities:
            predictions.append(row)
    predictions = with_relatives_seen(predictions)
    write_predictions(out, predictions, run.scoring)
    score_and_report(out, run, predictions)
    if not usable(cases):
        raise PgcidlError(f"No slide could be predicted. {cases[0].error}")
    run.finished = True
    run.save(out)
    return result_of(out, failures(cases))
