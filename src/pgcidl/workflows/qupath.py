"""`pgcidl qupath`."""

from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from pgcidl._atomic import write_bytes
from pgcidl._console import log, progress
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._names import safe_name, some_of
from pgcidl._options import as_path, command
from pgcidl.formats import QUPATH_INDEX, digest
from pgcidl.reporting.regions import factor_features, tile_features, write_features
from pgcidl.runs.run import FinishedRun
from pgcidl.runs.slides import SlideRecords, read_origins
from pgcidl.runs.tables import read_predictions
from pgcidl.settings import QupathSettings
from pgcidl.slides.reader import SlideReader
from pgcidl.workflows.results import Result

_INDEX_FILE = "pgcidl-slides.json"
_SCRIPT = "import_pgcidl.groovy"


@command(QupathSettings)
def qupath(settings: QupathSettings) -> Result:
    """Write a run's maps as GeoJSON, with a script that adds them to a QuPath project."""
    run = FinishedRun.open(as_path(settings.folder))
    if run.model.why_no_map:
        raise PgcidlError(run.model.why_no_map)
    out = as_path(settings.out)
    rows = read_predictions(run)
    identity = digest(run.digests.inputs, run.settings)
    _check_folder(out, identity)
    records = SlideRecords(run)
    mapped = [row.slide_id for row in rows if row.answer and records.has_map(row.slide_id)]
    slides = {name: records[name] for name in mapped if not records[name].in_microns}
    if not slides:
        raise PgcidlError(
            f"{run.folder} has no maps in slide pixels. Predict again with --maps all, and with "
            "the slides beside any feature files."
        )
    if not settings.tiles and not any(slide.factors for slide in slides.values()):
        raise PgcidlError("This model has a heatmap, but no factors. Export it with --tiles.")
    QUPATH_INDEX.write(out / _INDEX_FILE, {"run": identity, "slides": []})
    write_bytes(out / _SCRIPT, files("pgcidl.reporting").joinpath(_SCRIPT).read_bytes())
    origins = read_origins(run.folder).slides
    index: dict[Path, dict[str, Any]] = {}  # a slide has one entry for all its regions
    with progress("Exporting", len(slides)) as advance:
        for slide_id in slides:
            stem = safe_name(slide_id)
            slide = records.with_map(slide_id)
            kinds = {f"regions/{stem}.geojson": factor_features} if slide.factors else {}
            kinds |= {f"tiles/{stem}.geojson": tile_features} if settings.tiles else {}
            for name, features in kinds.items():
                origin = slide.bounds_origin if settings.crop else (0, 0)
                write_features(out / name, features(slide, run.target, origin))
            path = as_path(origins[slide.slide_id].path or slide.source)
            if path not in index:
                entry = {"name": path.name, "path": str(path), "files": []}
                index[path] = entry | {"scenes": _scenes(path)}
            index[path]["files"] += kinds
            advance(1)
    QUPATH_INDEX.write(out / _INDEX_FILE, {"run": identity, "slides": list(index.values())})
    if without := [row.slide_id for row in rows if row.slide_id not in slides]:
        log.warning(f"Slides without a map are left out ({len(without)}): {some_of(without)}.")
    log.info(f"In QuPath, open your project and run {out / _SCRIPT}.")
    return Result(out=out)


def _check_folder(out: Path, identity: str) -> None:
    """Only the same run's export may be written over, or another's maps would stay among ours."""
    index = out / _INDEX_FILE
    if index.is_file() and QUPATH_INDEX.read(index, dict[str, Any]).get("run") == identity:
        return
    if any(out.glob("[!.]*")):
        what = "the export of another run" if index.is_file() else "other files"
        raise PgcidlError(f"{out} already holds {what}. Give --out a new or empty folder.")


def _scenes(path: Path) -> list[list[int]]:
    """Each scene's x, width and height on the map. QuPath has an image for each."""
    with suppress(SlideError), SlideReader(path) as reader:
        return [list(scene) for scene in reader.scenes]
    return []
