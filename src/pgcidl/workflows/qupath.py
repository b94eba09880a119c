"""`pgcidl qupath`."""

from importlib.resources import files

from pgcidl._atomic import write_bytes
from pgcidl._console import log, progress
from pgcidl._errors import PgcidlError
from pgcidl._names import safe_name, some_of
from pgcidl._records import write_json
from pgcidl.evaluation.prediction_tables import read_predictions
from pgcidl.evaluation.predictions import OK
from pgcidl.reporting.layout import TILES_FILE, slide_folder
from pgcidl.reporting.regions import factor_features, tile_features, write_features
from pgcidl.reporting.slide_map import read_slide, read_slide_map
from pgcidl.workflows._arguments import PathLike, as_path, checked
from pgcidl.workflows._origins import read_origins
from pgcidl.workflows._result import Result
from pgcidl.workflows._run_folder import read_finished_run

FORMAT = 1
_INDEX_FILE, _SCRIPT = "pgcidl-slides.json", "import_pgcidl.groovy"


@checked
def qupath(folder: PathLike, out: PathLike, *, tiles: bool = False, crop: bool = True) -> Result:
    """Write a run's maps as GeoJSON, with a script that adds them to a QuPath project."""
    run, out = as_path(folder), as_path(out)
    rows = read_predictions(run, read_finished_run(run).classes)
    if any(out.glob("[!.]*")) and not (out / _SCRIPT).is_file():
        raise PgcidlError(f"{out} already holds other files. Give --out a new or empty folder.")
    folders = [slide_folder(run, row.slide_id) for row in rows if row.status == OK]
    slides = {place: read_slide(place) for place in folders if (place / TILES_FILE).is_file()}
    slides = {place: s for place, s in slides.items() if s.geometry and not s.in_microns}
    if not slides:
        raise PgcidlError(
            f"{run} has no maps in slide pixels. Predict again with --maps all, and with the "
            "slides beside any feature files."
        )
    if not tiles and not any(slide.factors for slide in slides.values()):
        raise PgcidlError("This model has a heatmap, but no factors. Export it with --tiles.")
    write_bytes(out / _SCRIPT, files("pgcidl.reporting").joinpath(_SCRIPT).read_bytes())
    origins, index = read_origins(run).slides, []
    with progress("Exporting", len(slides)) as advance:
        for place, slide in slides.items():
            stem, slide_map = safe_name(slide.slide_id), read_slide_map(place, slide)
            kinds = {f"regions/{stem}.geojson": factor_features} if slide.factors else {}
            kinds |= {f"tiles/{stem}.geojson": tile_features} if tiles else {}
            for name, features in kinds.items():
                origin = slide.bounds_origin if crop else (0, 0)
                write_features(out / name, features(slide_map, origin))
            path = as_path(origins[slide.slide_id].path or slide.source)
            index.append({"name": path.name, "path": str(path), "files": list(kinds)})
            advance(1)
    write_json(out / _INDEX_FILE, {"slides": index}, FORMAT)
    exported = {slide.slide_id for slide in slides.values()}
    if without := [row.slide_id for row in rows if row.slide_id not in exported]:
        log.warning(f"Slides without a map are left out ({len(without)}): {some_of(without)}.")
    log.info(f"In QuPath, open your project and run {out / _SCRIPT}.")
    return Result(out=out)
