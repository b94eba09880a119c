"""The viewer on one large slide, and the report of 1,000 slides, in headless Chromium.

RUN is a finished `train` with maps. SLIDE's tiles get features drawn from RUN's slides, which
spares encoding them. The 1,000 slides are copies of RUN's.
"""

import argparse
import dataclasses
import itertools
import logging
import shutil
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np

import pgcidl
from pgcidl.compute.pipeline import Encoded
from pgcidl.features.file import read_bag
from pgcidl.reporting.report import write_report
from pgcidl.reporting.story import Story
from pgcidl.runs.slides import SlideRecords, read_origins
from pgcidl.runs.tables import read_predictions

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from browsing import LAPTOP, chromium, opened, settle, viewing


def time_viewer(browser, run: Path, slide: Path, work: Path) -> None:
    files = [next(iter(s.features.values())) for s in read_origins(run).slides.values()]
    pool = np.concatenate([read_bag(Path(file))[0] for file in files[:20]])

    def drawn(self, slides, advance, layout):
        yield from (Encoded(pool[np.arange(len(tiles)) % len(pool)]) for tiles in slides)

    with patch("pgcidl.compute.pipeline.Pipeline.encode", drawn):
        out = pgcidl.predict(run, slide, work / "large", cache=work / "cache").out
    with viewing(out) as link:
        page, started = browser.new_page(viewport=LAPTOP), time.perf_counter()
        page.goto(link)
        settle(page, 0)
        print(f"First view: {time.perf_counter() - started:.2f} s")
        for name in ("Tumour", "Microenvironment"):
            started = time.perf_counter()
            page.get_by_role("checkbox", name=name).uncheck()
            while "predicts" not in (text := page.locator(".what-if").inner_text()):
                page.wait_for_timeout(10)
            print(f"What if: {time.perf_counter() - started:.2f} s. {text}")


def time_report(browser, run: Path, out: Path) -> None:
    story = Story.open(run)
    rows = []
    for number, row in zip(range(1000), itertools.cycle(read_predictions(story.run))):
        shutil.copytree(run / "slides" / row.slide_id, out / "slides" / f"copy-{number}")
        rows.append(dataclasses.replace(row, slide_id=f"copy-{number}"))
    copy = dataclasses.replace(story.run, folder=out)
    write_report(Story(copy, story.metrics), rows, SlideRecords(copy))
    started = time.perf_counter()
    with opened(browser, (out / "report.html").as_uri()) as page:
        page.screenshot()
        size = (out / "report.html").stat().st_size
        print(f"Report: {size / 1e6:.1f} MB, open in {time.perf_counter() - started:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("slide", type=Path)
    args = parser.parse_args()
    logging.getLogger("pgcidl").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as name, chromium() as browser:
        time_viewer(browser, args.run, args.slide, Path(name))
        time_report(browser, args.run, Path(name) / "many")


if __name__ == "__main__":
    main()
