"""What the pages say of tissue types, and the report of `explore`."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from pgcidl._atomic import write_text
from pgcidl._names import counted, some_of
from pgcidl.models.training_set import sampled_rows
from pgcidl.reporting import charts
from pgcidl.reporting.style import (
    TYPE_COLOURS,
    data_url,
    figure_style,
    jpeg_url,
    percent,
    rendered,
)
from pgcidl.runs import layout
from pgcidl.runs.explored import Explored
from pgcidl.runs.tissue_types import gallery_picture, read_gallery, read_names

_MAPS_SHOWN = 12
_MAP_PX = 360
_SITES_COLOURED = 9
_NOTABLE_SHARE = 0.01  # of a slide's tiles, for it to count as having a type


class TypeEntry(NamedTuple):
    """One type on a page. `picture` is a data URL of a row of tiles, from these `slides`."""

    title: str
    colour: str
    picture: str
    slides: list[str]


def type_entries(folder: Path) -> list[TypeEntry]:
    gallery = read_gallery(folder)
    entries = []
    for index, name in enumerate(read_names(folder)):
        path = gallery_picture(folder, index + 1)
        picture = data_url("jpeg", path.read_bytes()) if path.is_file() else ""
        title = f"Type {index + 1}: {name}" if name else f"Type {index + 1}"
        slides = gallery.slides[index] if gallery else []
        entries.append(TypeEntry(title, TYPE_COLOURS[index], picture, slides))
    return entries


def findings(explored: Explored) -> list[str]:
    """The sentences that the console and the report both start with."""
    slides = explored.slides.values()
    found = explored.survey
    tiles = np.sum([slide.tiles for slide in slides], axis=0)
    lines = [
        f"{counted(len(tiles), 'tissue type')} were found among the {tiles.sum():,} tiles of "
        f"{counted(len(slides), 'slide')}."
    ]
    nouns = {"patient": "patients" if all(s.patient_id for s in slides) else "slides"}
    shares = [
        f"{percent(share)} lies between {nouns.get(name, 'sites')}"
        for name, share in found.between.items()
    ]
    if shares:
        lines.append(f"Of the variance of the tiles' features, {', and '.join(shares)}.")
    if same := found.same_site:
        lines.append(
            f"For {percent(same.share)} of the slides, the most similar slide of another patient "
            f"is from the same site. By chance it would be {percent(same.by_chance)}."
        )
    if found.outliers:
        lines.append(f"Unlike the others: {some_of(list(found.outliers))}.")
    for title, groups in (("Copies", found.copies), ("Perhaps the same tissue", found.rescans)):
        if groups:
            lines.append(f"{title}: {some_of([' = '.join(group) for group in groups])}.")
    return lines


def write_explore_report(folder: Path, explored: Explored) -> None:
    ids = list(explored.slides)
    tiles = np.array([slide.tiles for slide in explored.slides.values()])
    shares = tiles / tiles.sum(1, keepdims=True)
    page = rendered(
        "explore.html.j2",
        name=folder.resolve().name,
        explored=explored,
        survey=explored.survey,
        findings=findings(explored),
        types=type_entries(folder),
        shares=shares.mean(0).tolist(),
        having=(shares >= _NOTABLE_SHARE).sum(0).tolist(),
        maps=_maps(folder, [ids[index] for index in sampled_rows(len(ids), _MAPS_SHOWN)]),
        odd_maps=_maps(folder, list(explored.survey.outliers)[:_MAPS_SHOWN]),
        plane=charts.svg_url(_plane_figure(explored).axes[0]),
    )
    write_text(folder / layout.REPORT_FILE, page)


def _maps(folder: Path, slide_ids: list[str]) -> dict[str, tuple[str, str]]:
    """The thumbnail and the map of each slide that has them, as data URLs."""
    found = {}
    for slide_id in slide_ids:
        place = layout.slide_folder(folder, slide_id)
        if (place / layout.TYPE_MAP_FILE).is_file():
            with Image.open(place / layout.THUMBNAIL_FILE, formats=["JPEG"]) as thumbnail:
                thumbnail.thumbnail((_MAP_PX, _MAP_PX))
                types = data_url("png", (place / layout.TYPE_MAP_FILE).read_bytes())
                found[slide_id] = jpeg_url(thumbnail), types
    return found


@figure_style()
def _plane_figure(explored: Explored) -> Figure:
    """Each slide's mean features. The largest sites have a colour each."""
    figure = Figure(figsize=(6.4, 4.4), layout="constrained")
    axes = figure.add_subplot(xlabel="First principal axis", ylabel="Second principal axis")
    sites = np.array([slide.site for slide in explored.slides.values()])
    points = np.array([explored.survey.plane[name] for name in explored.slides])
    largest = [site for site, _ in Counter(filter(None, sites)).most_common(_SITES_COLOURED)]
    style: dict[str, Any] = {"marker": "o", "linestyle": "", "markersize": 4, "mew": 0}
    others = points[~np.isin(sites, largest)]
    lines = axes.plot(*others.T, color="0.75" if largest else "C0", **style)[: len(others)]
    labels = ["Others"][: len(others)]
    colours = [f"C{number}" for number in range(10) if number != 7]  # C7 is grey
    for site, colour in zip(largest, colours, strict=False):
        lines += axes.plot(*points[sites == site].T, color=colour, **style)
        labels.append(site)
    if largest:
        figure.legend(lines, labels, title="Site", loc="outside right upper")
    return figure
