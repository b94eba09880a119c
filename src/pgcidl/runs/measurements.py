"""`measurements.csv` and `patient_measurements.csv`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from pgcidl._csv import write_csv
from pgcidl.evaluation.predictions import Prediction
from pgcidl.fine.measurements import Counts, Measurements
from pgcidl.runs.layout import MEASUREMENTS_FILE, PATIENT_MEASUREMENTS_FILE
from pgcidl.targets.base import Target


def write_measurements(
    folder: Path,
    predictions: Sequence[Prediction],
    slides: Mapping[str, Measurements],
    target: Target,
    has_factors: bool,
) -> None:
    """Write a row for each slide and for each known patient. A failed slide's cells are empty."""

    def cells(found: Measurements | None) -> dict[str, object]:
        return _cells(found or Measurements((0, 0, 0), False), target, has_factors)

    names, patients = list(cells(None)), defaultdict(list)
    rows = (
        [r.slide_id, r.patient_id, *cells(slides.get(r.slide_id)).values()] for r in predictions
    )
    write_csv(folder / MEASUREMENTS_FILE, ["slide_id", "patient_id", *names], rows)
    for row in (row for row in predictions if row.patient_id and row.slide_id in slides):
        patients[row.patient_id].append(slides[row.slide_id])
    if patients:
        totals = ((name, patients[name]) for name in sorted(patients))
        rows = ([name, len(own), *cells(Measurements.total(own)).values()] for name, own in totals)
        write_csv(folder / PATIENT_MEASUREMENTS_FILE, ["patient_id", "slides", *names], rows)


def _cells(found: Measurements, target: Target, has_factors: bool) -> dict[str, object]:
    first, second = target.factors[:2]
    cells: dict[str, object] = {
        f"{first}_mm2": found.amounts[0] if found.is_scaled else None,
        f"{second}_mm2": found.amounts[1] if found.is_scaled else None,
        f"{first}_share": _share(found.amounts, 0),
        f"{second}_share": _share(found.amounts, 1),
    }
    if not target.is_number:
        cells |= {
            "regions": found.regions,
            "largest_region_mm": found.largest_region_mm,
            f"{second}_within": _share(found.within, 1),
            f"{second}_around": _share(found.around, 1),
        }
    cells = {"tissue_mm2": sum(found.amounts) if found.is_scaled else None} | (
        cells if has_factors else dict.fromkeys(cells)
    )
    return {name: round(v, 9) if isinstance(v, float) else v for name, v in cells.items()}


def _share(amounts: Counts | None, factor: int) -> float | None:
    return amounts[factor] / sum(amounts) if amounts and any(amounts) else None
