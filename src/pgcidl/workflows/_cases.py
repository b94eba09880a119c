"""The input slides, checked before any long work. A slide's failure is kept, not raised."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from pgcidl._console import Warnings, log, progress
from pgcidl._errors import SlideError
from pgcidl._names import is_feature_file, some_of
from pgcidl._units import Tiling
from pgcidl.cohort.files import find_files
from pgcidl.cohort.matching import match_files
from pgcidl.cohort.table import Row, read_table
from pgcidl.features.file import FeatureHeader, read_bag, read_header
from pgcidl.slides.grid import TiledSlide, tile_slide
from pgcidl.slides.reader import SlideReader
from pgcidl.slides.scale import resolve_mpp
from pgcidl.workflows._arguments import Inputs, PathLike, as_path, as_paths

_BLURRY_ENLARGEMENT = 1.5


@dataclass
class Facts:
    format: str | None = None
    width: int | None = None
    height: int | None = None
    mpp: float | None = None
    tiles: int = 0


@dataclass
class Case:
    """One input. After `survey` it has `tiled` (a slide), `header` (features) or `error`.

    `facts` has what could be learnt of it, even if it then failed.
    """

    path: Path
    row: Row
    tiled: TiledSlide | None = None
    header: FeatureHeader | None = None
    error: SlideError | None = None
    facts: Facts = field(default_factory=Facts)

    @property
    def slide_id(self) -> str:
        return self.row.slide_id

    @property
    def is_feature_file(self) -> bool:
        return is_feature_file(self.path.name)

    @contextmanager
    def keeping_failure(self, *, shown: bool = True) -> Iterator[None]:
        try:
            yield
        except SlideError as error:
            # Without its traceback, whose frames hold the slide's pixels.
            self.error = SlideError(error.status, error.message)
            if shown:
                log.warning(error.message)


def usable(cases: Sequence[Case]) -> list[Case]:
    return [case for case in cases if case.error is None]


def failures(cases: Sequence[Case]) -> dict[str, str]:
    return {case.slide_id: case.error.message for case in cases if case.error}


def gather(
    inputs: Inputs,
    labels: PathLike | None,
    warnings: Warnings,
    *,
    need_labels: bool = False,
    out: Path | None = None,
) -> list[Case]:
    """All slides, or all feature files, each with its row of the table."""
    table = read_table(as_path(labels), warnings, need_labels=need_labels) if labels else None
    files = find_files(as_paths(inputs), warnings, skip=out)
    return [Case(path, row) for path, row in match_files(files, table, warnings)]


def survey(
    cases: Sequence[Case], tiling: Tiling, slide_mpp: float | None, workers: int, warnings: Warnings
) -> None:
    """Choose each slide's tiles, or check each feature file."""

    def examine(case: Case) -> None:
        with case.keeping_failure(shown=warnings.shown):
            if case.is_feature_file:
                _examine_features(case)
            else:
                _examine_slide(case, tiling, slide_mpp)

    with progress("Checking slides", len(cases)) as advance, ThreadPoolExecutor(workers) as pool:
        for _ in pool.map(examine, cases):
            advance(1)
    limit = _BLURRY_ENLARGEMENT * tiling.mpp
    if coarse := [c.slide_id for c in cases if c.tiled and c.tiled.geometry.mpp > limit]:
        warnings.add(
            f"Slides scanned much coarser than {tiling.mpp:.3g} µm/px give enlarged, blurred "
            f"tiles ({len(coarse)}): {some_of(coarse)}."
        )


def _examine_features(case: Case) -> None:
    header = read_header(case.path)
    geometry = header.geometry
    case.facts = Facts(
        "features", geometry.width_px, geometry.height_px, geometry.mpp, header.tiles
    )
    read_bag(case.path)
    case.header = header


def _examine_slide(case: Case, tiling: Tiling, slide_mpp: float | None) -> None:
    with SlideReader(case.path) as reader:
        case.facts = Facts(reader.vendor, reader.width_px, reader.height_px)
        case.facts.mpp = resolve_mpp(case.path.name, reader.stated_mpp, case.row.mpp, slide_mpp)
        case.tiled = tile_slide(reader, case.facts.mpp, tiling)
        case.facts.tiles = len(case.tiled)
