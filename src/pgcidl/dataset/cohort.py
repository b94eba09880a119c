"""The inputs of a command, as immutable values. A slide's failure is recorded, not raised."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from pgcidl._console import log
from pgcidl._errors import SlideError
from pgcidl._names import is_feature_file, patient_key
from pgcidl.compute.cache import Cache
from pgcidl.dataset.tables.rows import Row
from pgcidl.features.bags import BagFile
from pgcidl.features.file import FeatureHeader
from pgcidl.outlines.regions import Region
from pgcidl.results.answers import OK
from pgcidl.settings import Level
from pgcidl.slides.tileset import LeftOut, TileSet


@dataclass(frozen=True)
class Facts:
    """What could be learnt of an input, even if it then failed."""

    format: str | None = None
    width: int | None = None
    height: int | None = None
    mpp: float | None = None
    tiles: int = 0


@dataclass(frozen=True)
class SlideInput:
    """One slide, folder of tiles or feature file, with its row of the table.

    Checking adds a `tileset` to pixels and `features` to a feature file, or else an `error`.
    Encoding adds `features` to pixels. `backdrop` is the slide to draw a feature file's map over,
    and `fallback_mpp` is `--slide-mpp`. `outline` is its file in `--outlines`. A region has its
    slide's `path`, and its `region_name` in the slide's `regions_file`.
    """

    path: Path
    row: Row
    is_tile_folder: bool = False
    fallback_mpp: float | None = None
    mask: Path | None = None
    backdrop: Path | None = None
    outline: Path | None = None
    regions_file: Path | None = None
    region_name: str = ""
    facts: Facts = Facts()
    tileset: TileSet | None = None
    features: BagFile | None = None
    error: SlideError | None = None

    @property
    def slide_id(self) -> str:
        return self.row.slide_id

    @property
    def key(self) -> tuple[Path, str]:
        """What tells it from the other inputs, even before their ids are known to differ."""
        return self.path, self.region_name

    @property
    def region(self) -> Region | None:
        if self.tileset:
            return self.tileset.region
        return self.features.header.region if self.features else None

    @property
    def is_feature_file(self) -> bool:
        return is_feature_file(self.path.name) and not self.is_tile_folder

    @property
    def damaged_tiles(self) -> int:
        if self.features:
            return self.features.header.damaged_tiles
        return self.tileset.damaged if self.tileset else 0

    @property
    def status(self) -> str:
        return self.error.status if self.error else OK

    @property
    def message(self) -> str:
        if self.error:
            return self.error.message
        return f"Damaged tiles skipped: {self.damaged_tiles}." if self.damaged_tiles else ""

    @property
    def left_out(self) -> dict[str, LeftOut]:
        if self.tileset:
            return self.tileset.left_out
        return self.features.header.left_out if self.features else {}

    def own_header(self, file: BagFile) -> FeatureHeader:
        """A cached file may be from a copy elsewhere, or from other filters with the same tiles."""
        if not self.tileset:
            return file.header
        return replace(
            file.header,
            source=str(self.path.absolute()),
            bounds_origin=self.tileset.bounds_origin,
            tiling=self.tileset.tiling,
            left_out=self.left_out,
        )

    def fingerprint(self, cache: Cache) -> str:
        """A hash that is the same for a slide, its copies and its feature files."""
        if self.features:
            return self.features.fingerprint
        content = cache.content_hash(self.path)
        return self.region.fingerprint(content) if self.region else content

    def failed(self, error: SlideError, *, shown: bool = True) -> "SlideInput":
        if shown:
            log.warning(error.message)
        return replace(self, error=error.without_traceback())


@dataclass(frozen=True)
class Cohort:
    """The `slides` that take part, and all that were `discovered`, as they were then."""

    slides: tuple[SlideInput, ...]
    discovered: tuple[SlideInput, ...] = ()

    @cached_property
    def by_id(self) -> dict[str, SlideInput]:
        return {slide.slide_id: slide for slide in self.slides}

    @property
    def usable(self) -> tuple[SlideInput, ...]:
        return tuple(slide for slide in self.slides if not slide.error)

    @property
    def failures(self) -> dict[str, str]:
        return {slide.slide_id: slide.message for slide in self.slides if slide.error}

    @property
    def are_features(self) -> bool:
        return any(slide.is_feature_file for slide in self.slides)

    @property
    def features(self) -> dict[str, BagFile]:
        return {slide.slide_id: slide.features for slide in self.usable if slide.features}

    def only(self, slide_ids: Collection[str]) -> "Cohort":
        wanted = set(slide_ids)
        return replace(self, slides=tuple(s for s in self.slides if s.slide_id in wanted))

    def updated(self, slides: Iterable[SlideInput]) -> "Cohort":
        """The cohort with these slides in place of those that have the same keys."""
        new = {slide.key: slide for slide in slides}
        return replace(self, slides=tuple(new.get(slide.key, slide) for slide in self.slides))

    def with_rows(self, rows: Iterable[Row]) -> "Cohort":
        """The cohort with these rows in place of the same slides' own, also as they were found."""
        new = {row.slide_id: row for row in rows}

        def renewed(slides: Iterable[SlideInput]) -> tuple[SlideInput, ...]:
            return tuple(replace(s, row=new.get(s.slide_id, s.row)) for s in slides)

        return Cohort(renewed(self.slides), renewed(self.discovered))

    def failing(
        self, fault_of: Callable[[SlideInput], SlideError | None], *, shown: bool = True
    ) -> "Cohort":
        """The cohort in which each usable slide that has a fault has failed."""
        faults = ((slide, fault_of(slide)) for slide in self.usable)
        return self.updated(slide.failed(fault, shown=shown) for slide, fault in faults if fault)

    def bags(self, level: Level) -> list[list[SlideInput]]:
        """The usable slides that a model sees together: each one alone, or a patient's."""
        bags = defaultdict(list)
        for slide in self.usable:
            patient_id = slide.row.patient_id if level == "patient" else ""
            bags[patient_key(patient_id, slide.slide_id)].append(slide)
        return [sorted(bag, key=lambda slide: slide.slide_id) for bag in bags.values()]

    def bag_sizes(self, level: Level) -> list[int]:
        return [sum(slide.facts.tiles for slide in bag) for bag in self.bags(level)]

    def largest_bag(self, level: Level) -> int:
        """The most tiles that a model sees together."""
        return max(self.bag_sizes(level), default=1)
