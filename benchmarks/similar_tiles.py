"""The viewer's search for similar tiles among a million, from the key to the list in Chromium.

The cohort is synthetic: a folder as `pgcidl explore` writes it, with random vectors and no pixels.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from pgcidl._units import Geometry
from pgcidl.dataset.survey import Survey
from pgcidl.runs import layout
from pgcidl.runs.explored import Explored, ExploredSlide
from pgcidl.runs.slides import SlideOrigin, write_origins, write_tiles
from pgcidl.runs.tissue_types import Gallery, write_gallery_index, write_vectors

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from browsing import chromium, opened, settle, viewing

TILE_PX = 256
SEARCHES = 5
TIMED_SEARCH = """() => new Promise((resolve) => {
    const started = performance.now();
    const list = document.getElementById("similar-tiles");
    new MutationObserver(() => list.children.length && resolve(performance.now() - started))
        .observe(list, { childList: true });
    document.body.dispatchEvent(new KeyboardEvent("keydown", { key: "s" }));
})"""


def write_cohort(folder: Path, slides: int, across: int) -> None:
    """Square slides of `across` by `across` tiles, two of each patient."""
    random = np.random.default_rng(0)
    x, y = TILE_PX * np.indices((across, across)).reshape(2, -1)
    table = pd.DataFrame({"x": x, "y": y, "size": TILE_PX, "tissue_type": 1})
    geometry = Geometry(across * TILE_PX, across * TILE_PX, 0.5, TILE_PX)
    entries = {}
    for index in range(slides):
        place = layout.slide_folder(folder, f"s{index}")
        write_tiles(place / layout.TILES_FILE, table)
        write_vectors(place, random.standard_normal((len(table), 64), np.float32))
        Image.new("RGB", (64, 64), "pink").save(place / layout.THUMBNAIL_FILE)
        entries[f"s{index}"] = ExploredSlide(f"p{index // 2}", "", "", geometry, [len(table)])
    write_origins(folder, None, dict.fromkeys(entries, SlideOrigin(None, None, {}, None)), {})
    write_gallery_index(folder, Gallery([[]]))
    survey = Survey(between={}, same_site=None, outliers={}, copies=[], rescans=[], plane={})
    Explored(
        digest="", features="", version="", slides=entries, failed={}, survey=survey, notices=()
    ).write(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slides", type=int, default=100)
    parser.add_argument("--across", type=int, default=100, help="tiles along a slide's side")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, chromium() as browser:
        write_cohort(Path(name), args.slides, args.across)
        started = time.perf_counter()
        with viewing(Path(name)) as link, opened(browser, link) as page:
            settle(page, 0)
            print(f"First view, with the server's start: {time.perf_counter() - started:.2f} s")
            seconds = [page.evaluate(TIMED_SEARCH) / 1000 for _ in range(SEARCHES)]
    tiles = args.slides * args.across**2
    print(f"Searches among {tiles:,} tiles: {', '.join(f'{each:.2f}' for each in seconds)} s")


if __name__ == "__main__":
    main()
