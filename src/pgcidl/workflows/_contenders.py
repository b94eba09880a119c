"""A comparison's finished runs, read back from their folders."""

import statistics
from pathlib import Path

import torch

from pgcidl.evaluation.comparison import Contender
from pgcidl.evaluation.prediction_tables import read_predictions
from pgcidl.training.model_folder import ModelFolder
from pgcidl.workflows._arms import Arm
from pgcidl.workflows._run_folder import read_finished_run
from pgcidl.workflows._scoring import result_of


def read_contender(arm: Arm, out: Path, failure: str | None) -> Contender:
    tuned, folder = arm.entry.choice.tuning is not None, out / arm.folder
    names = arm.label, arm.entry.name, arm.encoding.name, tuned, arm.folder
    if failure is not None:
        return Contender(*names, failure=failure)
    run = read_finished_run(folder)
    epochs = [epoch for fold in run.history.values() for epoch in fold if epoch.end_to_end == tuned]
    with torch.device("meta"):
        head = ModelFolder.open(folder).card.untrained_classifier()
    return Contender(
        *names,
        predictions=run.scoring.units(read_predictions(folder, run.classes)),
        metrics=result_of(folder).metrics or {},
        parameters=sum(parameter.numel() for parameter in head.parameters()),
        seconds_per_epoch=statistics.median(epoch.seconds or 0 for epoch in epochs),
        epochs=len(epochs) / len(run.history),
    )
