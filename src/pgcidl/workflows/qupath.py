"""`pgcidl qupath`."""

from contextlib import suppress
from importlib.resources import files
from pathlib import Path

from pgcidl._atomic import write_bytes
from pgcidl._console import log, progress
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._names import safe_name, some_of
from pgcidl._options import as_path, command
from pgcidl.formats import QUPATH_INDEX
from pgcidl.reporting.regions import factor_features, tile_features, write_features
from pgcidl.runs.folder import Run
from pgcidl.runs.layout import TILES_FILE, slide_folder
from pgcidl.runs.origins import read_origins
from pgcidl.runs.result import Result
from pgcidl.settings import QupathSettings
from pgcidl.slides.reader import SlideReader

_INDEX_FILE, _SCRIPT = "pgcidl-slides.json", "import_pgcidl.groovy"


@command(QupathSettings)
def qupath(settings: QupathSettings) -> Result:
    """Write a run's maps as GeoJSON, with a script that adds them to a QuPath project."""
    run, out = Run.read_finished(as_path(settings.folder)), as_path(settings.out)
    rows = run.predictions()
    if any(out.glob("[!.]*")) and not (out / _SCRIPT).is_file():
        raise PgcidlError(f"{out} already holds other files. Give --out a new or empty folder.")
    results = {
        slide_folder(run.folder, r.slide_id): run.slide(r.slide_id) for r in rows if r.answer
    }
    slides = {
        place: slide
        for place, slide in results.items()
        if (place / TILES_FILE).is_file() and slide.geometry and not slide.in_microns
    }
    if not slides:
        raise PgcidlError(
            f"{run.folder} has no maps in slide pixels. Predict again with --maps all, and with "
            "the slides beside any feature files."
        )
    if not settings.tiles and not any(slide.factors for slide in slides.values()):
        raise PgcidlError("This model has a heatmap, but no factors. Export it with --tiles.")
    write_bytes(out / _SCRIPT, files("pgcidl.reporting").joinpath(_SCRIPT).read_bytes())
    origins, index = read_origins(run.folder).slides, []
    with progress("Exporting", len(slides)) as advance:
        for place, slide in slides.items():
            stem, slide_map = safe_name(slide.slide_id), slide.with_table(place)
            kinds = {f"regions/{stem}.geojson": factor_features} if slide.factors else {}
            kinds |= {f"tiles/{stem}.geojson": tile_features} if settings.tiles else {}
            for name, features in kinds.items():
                origin = slide.bounds_origin if settings.crop else (0, 0)
                write_features(out / name, features(slide_map, run.target, origin))
            path = as_path(origins[slide.slide_id].path or slide.source)
            index.append(
                {
                    "name": path.name,
                    "path": str(path),
                    "files": list(kinds),
                    "scenes": _scenes(path),
                }
            )
            advance(1)
    QUPATH_INDEX.write(out / _INDEX_FILE, {"slides": index})
    exported = {slide.slide_id for slide in slides.values()}
    if without := [row.slide_id for row in rows if row.slide_id not in exported]:
        log.warning(f"Slides without a map are left out ({len(without)}): {some_of(without)}.")
    log.info(f"In QuPath, open your project and run {out / _SCRIPT}.")
    return Result(out=out)


def _scenes(path: Path) -> list[list[int]]:
    """Each scene's x, width and height on the map. QuPath has an image for each."""
    with suppress(SlideError), SlideReader(path) as reader:
        return [list(scene) for scene in reader.scenes]
    return []
