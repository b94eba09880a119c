"""The names of the files in an output folder."""

from pathlib import Path

from pgcidl._errors import PgcidlError
from pgcidl._names import safe_name

RUN_FILE = "run.json"
METRICS_FILE = "metrics.json"
PREDICTIONS_FILE = "predictions.csv"
PATIENTS_FILE = "patients.csv"
FIRST_PREDICTIONS_FILE = "predictions_before_evaluate.csv"
LATER_LABELS_FILE = "evaluated.json"  # where earlier releases kept the labels of `evaluate`
WARNINGS_FILE = "warnings.csv"
METHODS_FILE = "methods.txt"
BEFORE_RETRY = "before-retry-"  # and a number: the results that a mended slide has outdated
INPUTS_FILE = "inputs.csv"
FOLD_PREDICTIONS_FILE = "fold_predictions.csv"
MEASUREMENTS_FILE = "measurements.csv"
PATIENT_MEASUREMENTS_FILE = "patient_measurements.csv"
COVARIATES_FILE = "covariates.csv"
GROUPS_FILE = "groups.csv"
OPERATING_POINTS_FILE = "operating_points.csv"
MEAN_FEATURES_FILE = "mean_features.csv"
REPEATS_FILE = "repeats.csv"
LEARNING_CURVE_FILE = "learning_curve.csv"
REFITS_FOLDER = "refits"
TARGETS_FILE = "targets.json"
TARGETS_FOLDER = "targets"
COMPARISON_FILE = "comparison.json"
MODEL_FOLDER = "model"
REPORT_FILE = "report.html"
CHECKLIST_FILE = "checklist.md"
FIGURES_FOLDER = "figures"
SLIDES_FOLDER = "slides"
SLIDE_FILE = "slide.json"
TILES_FILE = "tiles.csv"
OUTLINE_FILE = "outline.json"
THUMBNAIL_FILE = "thumbnail.jpg"
WINDOW_FILE = "region.jpg"
OVERVIEW_FILE = "overview.png"
EXAMPLES_FILE = "examples.jpg"
REGIONS_FILE = "factors.geojson"
EXPLORE_FILE = "explore.json"
TYPES_FOLDER = "tissue-types"
TYPE_NAMES_FILE = "tissue_type_names.csv"
TYPE_SHARES_FILE = "tissue_types.csv"
TYPE_CONTRIBUTIONS_FILE = "tissue_type_contributions.csv"
TYPE_MAP_FILE = "tissue-types.png"
VECTORS_FILE = "tile-vectors.npy"


def slide_folder(out: Path, slide_id: str) -> Path:
    return out / SLIDES_FOLDER / safe_name(slide_id)


def target_folder(out: Path, column: str) -> Path:
    return out / TARGETS_FOLDER / safe_name(column)


def refuse_other_files(out: Path, *, is_ours: bool) -> None:
    """Refuse a file, or a folder with visible files that this command did not write."""
    if out.is_file() or (not is_ours and any(out.glob("[!.]*"))):
        raise PgcidlError(f"{out} already holds other files. Give --out a new or empty folder.")


def refuse_several_targets(folder: Path) -> None:
    if (folder / TARGETS_FILE).is_file():
        raise PgcidlError(f"{folder} has several targets. Name one, in {folder / TARGETS_FOLDER}.")
