"""`pgcidl demo`."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from pgcidl._console import log, progress
from pgcidl._csv import write_csv
from pgcidl._errors import PgcidlError
from pgcidl._launch import worker_count
from pgcidl._options import as_path, command
from pgcidl.reporting.finish import NOTE
from pgcidl.runs.result import Result
from pgcidl.settings import DemoSettings
from pgcidl.slides import synthetic
from pgcidl.workflows.predict import predict
from pgcidl.workflows.train import train

_TRAINING_SLIDES, _NEW_SLIDES = 20, 2
_NAMES = "synthetic-slides", "synthetic-labels.csv", "synthetic-new-slides", "run", "predicted"
_NOTE = "These slides are synthetic drawings. The scores say nothing about real tissue."


@command(DemoSettings)
def demo(settings: DemoSettings) -> Result:
    """Draw a synthetic cohort, train on it, and predict two more slides."""
    out = as_path(settings.out)
    shared: dict[str, Any] = {n: getattr(settings, n) for n in ("device", "workers", "cache")}
    if any(path.name not in _NAMES for path in out.glob("[!.]*")):
        raise PgcidlError(f"{out} already holds other files. Give --out a new or empty folder.")
    slides, labels, new_slides, run, predicted = (out / name for name in _NAMES)
    _draw_cohort(slides, labels, new_slides, worker_count(settings.workers))
    before = NOTE.set(_NOTE)
    try:
        result = train(slides, labels, run, **shared)
        predict(run, new_slides, predicted, **shared)
    finally:
        NOTE.reset(before)
    log.info(f"{_NOTE} Predictions for {_NEW_SLIDES} more are in {predicted}.")
    return result


def _draw_cohort(slides: Path, labels: Path, new_slides: Path, threads: int) -> None:
    def draw(index: int) -> tuple[str, str, str]:
        name, lesion = f"synthetic-{index:02d}", index % 2 == 1
        path = (slides if index < _TRAINING_SLIDES else new_slides) / f"{name}.tiff"
        if not path.exists():
            image = synthetic.draw_slide(np.random.default_rng(index), lesion=lesion)
            synthetic.write_pyramid(path, image, synthetic.MPP)
        return name, "tumour" if lesion else "normal", f"patient-{index:02d}"

    total, rows = _TRAINING_SLIDES + _NEW_SLIDES, []
    with (
        progress("Drawing synthetic slides", total) as advance,
        ThreadPoolExecutor(threads) as pool,
    ):
        for row in pool.map(draw, range(total)):
            rows.append(row)
            advance(1)
    if not labels.exists():
        write_csv(labels, ("slide_id", "label", "patient_id"), rows[:_TRAINING_SLIDES])
