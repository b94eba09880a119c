"""Where an output folder keeps its report and each slide's files."""

from pathlib import Path

from pgcidl._names import safe_name

REPORT_FILE = "report.html"
SLIDES_FOLDER = "slides"
SLIDE_FILE = "slide.json"
TILES_FILE = "tiles.csv"
THUMBNAIL_FILE = "thumbnail.jpg"
OVERVIEW_FILE = "overview.png"
EXAMPLES_FILE = "examples.jpg"
REGIONS_FILE = "factors.geojson"


def slide_folder(out: Path, slide_id: str) -> Path:
    return out / SLIDES_FOLDER / safe_name(slide_id)


def overview_path(out: Path, slide_id: str) -> Path:
    return slide_folder(out, slide_id) / OVERVIEW_FILE
