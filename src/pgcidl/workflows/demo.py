"""`pgcidl demo`."""

from pathlib import Path

import numpy as np

from pgcidl._console import log
from pgcidl._csv import write_csv
from pgcidl._errors import PgcidlError
from pgcidl._notices import Notice, Notices
from pgcidl._options import as_path, command
from pgcidl.compute.threads import with_progress
from pgcidl.settings import DemoSettings, PredictSettings, TrainSettings
from pgcidl.slides import synthetic
from pgcidl.workflows.predict import predict_with
from pgcidl.workflows.results import Result
from pgcidl.workflows.train import train_with

_TRAINING_SLIDES = 20
_NEW_SLIDES = 2
_NAMES = "synthetic-slides", "synthetic-labels.csv", "synthetic-new-slides", "run", "predicted"
_SYNTHETIC = Notice(
    "synthetic",
    "These slides are synthetic drawings. The scores say nothing about real tissue.",
    severity="caution",
)


@command(DemoSettings)
def demo(settings: DemoSettings) -> Result:
    """Draw a synthetic cohort, train on it, and predict two more slides."""
    out = as_path(settings.out)
    if any(path.name not in _NAMES for path in out.glob("[!.]*")):
        raise PgcidlError(f"{out} already holds other files. Give --out a new or empty folder.")
    slides, labels, new_slides, run, predicted = (out / name for name in _NAMES)
    _draw_cohort(slides, labels, new_slides)
    shared = settings.options() | {"inputs": slides, "labels": labels, "out": run}
    result = train_with(TrainSettings.of(**shared), Notices([_SYNTHETIC]))
    shared |= {"run": run, "inputs": new_slides, "labels": None, "out": predicted}
    predict_with(PredictSettings.of(**shared), Notices([_SYNTHETIC]))
    log.info(f"{_SYNTHETIC} Predictions for {_NEW_SLIDES} more are in {predicted}.")
    return result


def _draw_cohort(slides: Path, labels: Path, new_slides: Path) -> None:
    def draw(index: int) -> tuple[str, str, str]:
        name = f"synthetic-{index:02d}"
        lesion = index % 2 == 1
        path = (slides if index < _TRAINING_SLIDES else new_slides) / f"{name}.tiff"
        if not path.exists():
            image = synthetic.draw_slide(np.random.default_rng(index), lesion=lesion)
            synthetic.write_pyramid(path, image, synthetic.MPP)
        return name, "tumour" if lesion else "normal", f"patient-{index:02d}"

    rows = with_progress("Drawing synthetic slides", draw, range(_TRAINING_SLIDES + _NEW_SLIDES))
    if not labels.exists():
        write_csv(labels, ("slide_id", "label", "patient_id"), rows[:_TRAINING_SLIDES])
