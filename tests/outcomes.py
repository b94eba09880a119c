"""A small cohort of feature files in which the share of marked tiles drives every outcome."""

from types import SimpleNamespace

import numpy as np
from other_tools import SIDE_PX, write_h5
from support import write_table

PATIENTS, TILES, WIDTH = 60, 24, 6


def outcome_cohort(folder):
    """Every tenth patient has two slides. `marked` has each slide's tiles that carry the signal."""
    rng, rows, marked = np.random.default_rng(0), [], {}
    corners = np.stack(np.divmod(np.arange(TILES), 4), 1) * SIDE_PX
    for patient, share in enumerate(rng.permutation(np.linspace(0.05, 0.95, PATIENTS))):
        age = rng.integers(40, 80)
        time = rng.exponential(30 * np.exp(-5 * (share - 0.5) - (age - 60) / 20))
        end = rng.uniform(10, 150)
        for slide in "ab"[: 1 + (patient % 10 == 0)]:
            name = f"s{patient:02d}{slide}"
            marked[name] = np.arange(TILES) < round(share * TILES)
            features = rng.normal(size=(TILES, WIDTH)).astype(np.float32)
            features[:, 0] += 6 * marked[name]
            tiling = {"coords": {"patch_size": SIDE_PX, "patch_level": 0}}
            write_h5(folder / f"bags/{name}.h5", {"features": features, "coords": corners}, tiling)
            rows.append(
                {
                    "slide_id": name,
                    "patient_id": f"p{patient:02d}",
                    "fold": patient % 3,
                    "months": int(np.ceil(min(time, end))),  # whole months, so some are tied
                    "died": int(time <= end),
                    "size": round(500 + 100 * share + rng.normal(0, 3), 1),
                    "age": age,
                    "stage": ("I", "II", "")[rng.integers(3)],
                    "BRAF": int(share > 0.5),
                    "KRAS": "" if patient < 6 else rng.integers(2) if slide == "a" else "",
                }
            )
    labels = write_table(folder / "labels.csv", rows)
    return SimpleNamespace(bags=folder / "bags", labels=labels, rows=rows, marked=marked)


def thirty_classes(rows):
    """A table of the first 60 slides, with two in each class."""
    return [
        {"slide_id": row["slide_id"], "label": f"kind {number % 30}"}
        for number, row in enumerate(rows[:60])
    ]
