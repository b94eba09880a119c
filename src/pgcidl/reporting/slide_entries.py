"""The report's entry for each slide, what a reader should look at first, and the gallery."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image

from pgcidl.compute.threads import in_threads
from pgcidl.reporting.style import data_url, jpeg_url
from pgcidl.results.answers import OK, Prediction
from pgcidl.results.slide import HIGHEST, LOWEST, SlideResult
from pgcidl.runs.layout import EXAMPLES_FILE, OVERVIEW_FILE
from pgcidl.runs.slides import SlideRecords
from pgcidl.targets.base import Target

_PICTURE_BYTES = 14_000_000  # mail adds a third, and most servers take 25 MB
_JPEG_BYTES = 140_000  # what an overview of dense tissue takes as a JPEG
_MAX_DETAILED = 2000
_PICTURE_PX, _GALLERY_TILES = 1200, 18


@dataclass
class SlideEntry:
    """One slide in the report. Images are data URLs, and `stored` is None without details."""

    row: Prediction
    flags: list[str]
    stored: SlideResult | None = None
    picture: str = ""
    tiles: dict[str, list[str]] = field(default_factory=dict)
    is_cut: bool = False  # it has pictures, for which there was no room


def slide_entries(
    target: Target, records: SlideRecords, predictions: Sequence[Prediction]
) -> list[SlideEntry]:
    entries = [SlideEntry(row, flags_of(row)) for row in in_reading_order(predictions)]
    predicted = [entry for entry in entries if entry.row.status == OK]
    for entry in predicted[:_MAX_DETAILED]:
        entry.stored = records[entry.row.slide_id]
    pictured = []
    for entry in predicted:
        folder = records.folder(entry.row.slide_id)
        entry.is_cut = any((folder / name).is_file() for name in (OVERVIEW_FILE, EXAMPLES_FILE))
        if entry.is_cut and entry.stored:
            pictured.append((entry, entry.stored, folder))
    # A PNG that is small enough goes in as it is, which is sharper and takes no time.
    png_limit = min(_JPEG_BYTES, _PICTURE_BYTES * 2 // 3 // max(1, len(pictured)))

    def images(item: tuple[SlideEntry, SlideResult, Path]) -> tuple[str, dict[str, list[str]]]:
        _, slide, folder = item
        return _overview_url(folder, png_limit), _tile_urls(slide, folder, target)

    room = _PICTURE_BYTES
    with closing(in_threads(images, pictured)) as found:
        for (entry, _, _), (picture, tiles) in zip(pictured, found, strict=True):
            entry.picture = picture
            entry.tiles = tiles
            entry.is_cut = False
            room -= len(picture) + sum(len(url) for row in tiles.values() for url in row)
            if room <= 0:
                break
    return entries


def _overview_url(folder: Path, png_limit: int) -> str:
    path = folder / OVERVIEW_FILE
    if not path.is_file():
        return ""
    if path.stat().st_size <= png_limit:
        return data_url("png", path.read_bytes())
    picture = Image.fromarray(imagecodecs.png_decode(path.read_bytes()))  # twice Pillow's speed
    picture.thumbnail((_PICTURE_PX, _PICTURE_PX), Image.Resampling.HAMMING)
    return jpeg_url(picture.convert("RGB"))


def _tile_urls(slide: SlideResult, folder: Path, target: Target) -> dict[str, list[str]]:
    titles = example_titles(slide, target)
    tiles: dict[str, list[str]] = {}
    for example, image in zip(slide.examples, _example_tiles(folder), strict=False):
        if example.role in titles:
            tiles.setdefault(titles[example.role], []).append(jpeg_url(image))
    return tiles


def gallery(
    target: Target, records: SlideRecords, entries: Sequence[SlideEntry]
) -> dict[str, list[tuple[Prediction, str]]]:
    """Typical tiles of each factor, from slides in proportion to how many they have."""
    pictured = [
        (entry.row, entry.stored)
        for entry in sorted(entries, key=lambda entry: (entry.row.label, entry.row.slide_id))
        if entry.stored and (records.folder(entry.row.slide_id) / EXAMPLES_FILE).is_file()
    ]
    tiles: dict[str, list[tuple[Prediction, str]]] = {}
    for factor in target.factors:
        counts = [slide.factors[factor].tiles if slide.factors else 0 for _, slide in pictured]
        if not any(counts):
            continue
        draws = (np.arange(_GALLERY_TILES) + 0.5) / _GALLERY_TILES * sum(counts)
        drawn = np.searchsorted(np.cumsum(counts), draws)
        for index, count in zip(*np.unique(drawn, return_counts=True), strict=True):
            row, slide = pictured[index]
            strip = zip(slide.examples, _example_tiles(records.folder(row.slide_id)), strict=True)
            images = [image for example, image in strip if example.role == factor]
            tiles.setdefault(factor, []).extend((row, jpeg_url(image)) for image in images[:count])
    return tiles


def _example_tiles(folder: Path) -> list[Image.Image]:
    """Cut `examples.jpg` into tiles. There are none if the slide's pixels were not at hand."""
    if not (folder / EXAMPLES_FILE).is_file():
        return []
    with Image.open(folder / EXAMPLES_FILE, formats=["JPEG"]) as strip:
        side = strip.height
        return [strip.crop((left, 0, left + side, side)) for left in range(0, strip.width, side)]


def flags_of(row: Prediction) -> list[str]:
    flags = {
        row.answer.error_name if row.answer else "": row.is_wrong,
        "failed": row.status != OK,
        "uncertain": row.is_uncertain,
        "unlike training": row.unlike,
        "seen in training": row.seen,
    }
    return [name for name, applies in flags.items() if applies]


def in_reading_order(rows: Sequence[Prediction]) -> list[Prediction]:
    """Sort confident errors first, then failed slides, then the others from the least sure."""

    def place(row: Prediction) -> tuple[int, float]:
        confidence = row.answer.confidence if row.answer else 0
        if row.is_wrong:
            return 0, -confidence
        if row.status != OK:
            return 1, confidence
        return 2 if row.is_uncertain else 3, confidence

    return sorted(rows, key=place)


def errors_by(column: str, rows: Sequence[Prediction]) -> list[tuple[str, int, int]]:
    """Each patient or site with an error: its name, errors and labelled slides, the worst first."""
    rows = [row for row in rows if row.answer and row.label and getattr(row, column)]
    slides = Counter(getattr(row, column) for row in rows)
    errors = Counter(getattr(row, column) for row in rows if row.is_wrong)
    return [(name, count, slides[name]) for name, count in errors.most_common()]


def example_titles(slide: SlideResult, target: Target) -> dict[str, str]:
    """Titles for the extreme tiles. Attention argues neither way."""
    if slide.scores_are_evidence and target.is_number:
        name = target.number_name
        return {HIGHEST: f"Raise the {name} most", LOWEST: f"Lower the {name} most"}
    if slide.scores_are_evidence:
        words = {HIGHEST: "for", LOWEST: "against"}
        return {role: f"Argue most {word} {slide.score_class}" for role, word in words.items()}
    return {HIGHEST: "Highest in the heatmap", LOWEST: "Lowest in the heatmap"}
