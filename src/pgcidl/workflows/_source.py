"""Where a command's features come from, and the check that they are all of one kind."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from pgcidl._console import Warnings, log, progress
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._units import OTHER_TOOLS_TILING, Tiling
from pgcidl.encoders.encoder import Encoder, load_pretrained
from pgcidl.encoders.spec import MODULE, EncoderSpec, is_users_own
from pgcidl.features.extractor import Extractor
from pgcidl.workflows._arguments import EncoderChoice, TileOptions
from pgcidl.workflows._cases import Case, are_features, usable
from pgcidl.workflows._encoder_choice import choose_encoder
from pgcidl.workflows._kinds import Kind, commonest_kind, refuse_other_kinds
from pgcidl.workflows._runtime import Runtime
from pgcidl.workflows._survey import survey, tiling_of_folders


@dataclass(frozen=True)
class Source(Kind):
    """`encoder` and `extractor` are None where the pretrained weights are not needed."""

    encoder: Encoder | None = None
    extractor: Extractor | None = None

    @property
    def own_module(self) -> EncoderSpec | None:
        spec = self.encoder.spec if self.encoder else None
        return spec if spec and spec.name.startswith(MODULE) else None

    @classmethod
    def encoding_with(cls, encoder: Encoder, tiling: Tiling, runtime: Runtime) -> "Source":
        extractor = runtime.extractor(encoder)
        return cls(extractor.identity, tiling, encoder, extractor)

    def survey(self, cases: Sequence[Case], runtime: Runtime, warnings: Warnings) -> None:
        """Check the inputs. Feature files from other weights, tiles or slides fail."""
        log.info(f"Features of {self}; computing on {runtime}.")
        survey(cases, self.tiling, runtime.workers, warnings)
        refuse_other_kinds(cases, self, warnings)
        if runtime.cluster:  # this reads every byte, and the cache remembers the result
            paths = [case.path for case in usable(cases)]
            with progress("Fingerprinting slides", len(paths)) as advance:
                list(runtime.each(lambda on, path, _: on.cache.content_hash(path), paths, advance))
        for case in usable(cases):
            made_from = case.bag.header.slide_sha256 if case.bag else ""
            with case.keeping_failure():
                if case.slide and made_from and made_from != runtime.cache.content_hash(case.slide):
                    raise SlideError(
                        "other_features",
                        f"{case.slide.name} has changed since {case.path.name} was made from it. "
                        "Extract it again.",
                    )


def open_source(
    cases: Sequence[Case],
    encoder: EncoderChoice | None,
    tiles: TileOptions,
    runtime: Runtime,
    warnings: Warnings,
) -> Source:
    """The wanted encoder for slides; for feature files, whatever most of them were made with."""
    if not are_features(cases):
        spec = choose_encoder(encoder)
        if spec.licence:
            log.info(f"The weights of {spec.name} have their own licence: {spec.licence}.")
        tiling = tiling_of_folders(cases, tiles.over(spec.tiling), tiles.tile_um)
        return Source.encoding_with(load_pretrained(spec, tiling.tile_px), tiling, runtime)
    survey(cases, OTHER_TOOLS_TILING, runtime.workers, warnings)
    if (kind := commonest_kind(cases)) is None:
        raise PgcidlError(f"No feature file can be used. {cases[0].error}")
    source = Source(kind.identity, kind.tiling)
    given = None if encoder in (None, "") else choose_encoder(encoder)
    matches = given is None or given.name == source.identity.name
    if given and matches and is_users_own(given.name):
        loaded = load_pretrained(given, source.tiling.tile_px)
        matches = loaded.identity() == source.identity
        source = dataclasses.replace(source, encoder=loaded)
    if not matches or tiles.over(source.tiling) != source.tiling:
        raise PgcidlError(
            f"The files hold features of {source}. Leave out --encoder, --tile-um, --tile-px, "
            "--keep-ink and --stain, or give the slides alone."
        )
    return source
