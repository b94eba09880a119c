"""The commands that train a viewed run again with a reader's corrections, and show the result."""

import itertools
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pgcidl._names import some_of
from pgcidl._options import Frame, as_list, as_paths
from pgcidl.encoders.registry import PRESETS
from pgcidl.models import registry
from pgcidl.models.abilities import MapsTissue
from pgcidl.runs.layout import COMPARISON_FILE, TARGETS_FILE
from pgcidl.settings import EndToEndSettings, FitSettings, TrainSettings
from pgcidl.viewer.catalogue import ViewedRun
from pgcidl.viewer.feedback import Corrections

_OF_THE_MODEL = (
    *("model", "model_options"),
    *FitSettings.declarations(),
    *EndToEndSettings.declarations(),
)
_OF_THE_ENCODER = "encoder", "tile_um", "tile_px"


def learns_from_outlines(run: ViewedRun) -> bool:
    kind = registry.MODELS.get(run.record.model.name)
    is_able = kind is not None and issubclass(kind, MapsTissue)
    return is_able and run.record.settings.get("recipe") != "paper"


def training_again(
    viewed: Path, run: ViewedRun, corrections: Corrections, slides: Sequence[Path]
) -> dict[str, list[str]] | None:
    """The `commands`, and `notes` on what to do first. None until the reader has painted.

    `slides` is where the user says that the inputs are now.
    """
    if not any(corrections.folder.glob("*.geojson")):
        return None
    options = dict(run.origins.options)
    notes = []
    if not options:
        options = _recorded_options(run)
        notes.append(
            "This folder does not record what the model was trained on. Put your slides and their "
            "table, with the painted ones, in the place of SLIDES and LABELS."
        )
    elif gone := _missing(options["inputs"]):
        options["inputs"] = slides or options["inputs"]
        if not slides:
            notes.append(f"The slides have moved from {some_of(gone)}: give their new place.")
    tables = as_list(run.origins.options.get("labels"))
    if Frame.NAME in tables:
        notes.append(f"Save the labels as CSV, and put that file in the place of {Frame.NAME}.")
    if gone := _missing([table for table in tables if table != Frame.NAME]):
        notes.append(f"The labels have moved from {some_of(gone)}: give their new place.")
    if options.get("outlines") and not corrections.learnt:
        notes.append(
            f"This run learnt from the outlines in {options['outlines']}. To keep them, first "
            f"copy those of the slides that you have not painted into {corrections.folder}."
        )
    features = run.record.features
    if features.encoder in PRESETS:  # a comparison's runs do not have it among their options
        options.setdefault("encoder", features.encoder)
    elif features.tile_px and "encoder" not in options:
        notes.append(f"Add the --encoder that this run had, {features.encoder}.")
    if not learns_from_outlines(run):
        options = {name: value for name, value in options.items() if name not in _OF_THE_MODEL}
    model_options = options.get("model_options") or {}
    options["model_options"] = {k: v for k, v in model_options.items() if v is not None}
    out = _new_folder(viewed)
    options |= {"outlines": corrections.folder.resolve(), "out": out, "maps": "all"}
    settings = TrainSettings.of(**options)
    commands = ["pgcidl", "train", *settings.as_flags()], ["pgcidl", "view", str(out)]
    quoted = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return {"commands": [quoted(words) for words in commands], "notes": notes}


def _recorded_options(run: ViewedRun) -> dict[str, Any]:
    """What `run.json` tells of the options: for `predict`, and for runs of earlier releases."""
    recorded = run.record.settings | run.record.model.columns
    names = recorded.keys() & TrainSettings.declarations().keys()
    if recorded.get("encoder") not in PRESETS:
        names -= set(_OF_THE_ENCODER)
    options = {name: recorded[name] for name in names if recorded[name] is not None}
    fine = run.record.model.has_fine_maps
    return options | {"inputs": "SLIDES", "labels": "LABELS", "fine": fine}


def _missing(paths: str | Sequence[str]) -> list[str]:
    return [str(path) for path in as_paths(paths) if not path.exists()]


def _new_folder(viewed: Path) -> Path:
    """A free name beside the viewed folder, or beside the comparison or targets that it is in."""
    folder = viewed.resolve()
    for parent in folder.parents[:2]:
        if (parent / COMPARISON_FILE).is_file() or (parent / TARGETS_FILE).is_file():
            folder = parent
    stem = re.sub(r"-corrected-\d+$", "", folder.name)
    places = (folder.with_name(f"{stem}-corrected-{number}") for number in itertools.count(1))
    return next(place for place in places if not place.exists())
