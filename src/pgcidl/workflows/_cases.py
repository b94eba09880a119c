"""One input, and what is known of it. A slide's failure is kept, not raised."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from pgcidl._console import log
from pgcidl._errors import SlideError
from pgcidl._names import is_feature_file
from pgcidl.dataset.tables.rows import Row
from pgcidl.features.bags import BagFile
from pgcidl.features.cache import Cache
from pgcidl.slides.tileset import TileSet


@dataclass
class Facts:
    format: str | None = None
    width: int | None = None
    height: int | None = None
    mpp: float | None = None
    tiles: int = 0


@dataclass
class Case:
    """After `survey` it has `tiled` (pixels), `bag` (features) or `error`.

    `slide` is the slide to draw a feature file's map over. `fallback_mpp` is `--slide-mpp`.
    `facts` has what could be learnt of the input, even if it then failed.
    """

    path: Path
    row: Row
    is_tile_folder: bool = False
    fallback_mpp: float | None = None
    mask: Path | None = None
    slide: Path | None = None
    tiled: TileSet | None = None
    bag: BagFile | None = None
    error: SlideError | None = None
    damaged_tiles: int = 0
    facts: Facts = field(default_factory=Facts)

    @property
    def slide_id(self) -> str:
        return self.row.slide_id

    @property
    def is_feature_file(self) -> bool:
        return is_feature_file(self.path.name) and not self.is_tile_folder

    @property
    def message(self) -> str:
        if self.error:
            return self.error.message
        return f"Damaged tiles skipped: {self.damaged_tiles}." if self.damaged_tiles else ""

    def fingerprint(self, cache: Cache) -> str:
        """The same for a slide, its copies and its feature files."""
        return self.bag.fingerprint if self.bag else cache.content_hash(self.path)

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


def are_features(cases: Sequence[Case]) -> bool:
    return any(case.is_feature_file for case in cases)
