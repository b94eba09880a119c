"""Where a command's features come from, and the check that they are all of one kind."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pgcidl._console import Warnings, log
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._units import Tiling
from pgcidl.encoders.encoder import Encoder, load_pretrained
from pgcidl.encoders.spec import TUNED, EncoderIdentity
from pgcidl.features.extractor import Extractor
from pgcidl.features.file import read_header
from pgcidl.workflows._arguments import PathLike, tiling_from
from pgcidl.workflows._cases import Case, survey
from pgcidl.workflows._encoder_choice import choose_encoder
from pgcidl.workflows._runtime import Runtime


@dataclass(frozen=True)
class Source:
    """`encoder` and `extractor` are None where the pretrained weights are not needed."""

    identity: EncoderIdentity
    tiling: Tiling
    encoder: Encoder | None = None
    extractor: Extractor | None = None

    @classmethod
    def encoding_with(cls, encoder: Encoder, tiling: Tiling, runtime: Runtime) -> "Source":
        extractor = runtime.extractor(encoder)
        return cls(extractor.identity, tiling, encoder, extractor)

    def survey(
        self, cases: Sequence[Case], slide_mpp: float | None, runtime: Runtime, warnings: Warnings
    ) -> None:
        """Check the inputs. Feature files from other weights or tiles fail."""
        count = runtime.worker.processes
        where = f"{runtime.device.type}, in {count} processes" if count > 1 else runtime.device
        log.info(f"Encoder {self.identity.name} on {where}; tiles of {self.tiling}.")
        survey(cases, self.tiling, slide_mpp, runtime.workers, warnings)
        for case in cases:
            header = case.header
            with case.keeping_failure():
                if header and (header.encoder, header.tiling) != (self.identity, self.tiling):
                    raise SlideError(
                        "other_features",
                        f"{case.path.name} has features of {header.encoder} on tiles of "
                        f"{header.tiling}, but this model takes {self.identity} on {self.tiling}. "
                        "Extract it again with those settings.",
                    )


def open_source(
    cases: Sequence[Case],
    encoder: PathLike | None,
    tile_um: float | None,
    tile_px: int | None,
    runtime: Runtime,
) -> Source:
    """The wanted encoder for slides; for feature files, whatever most of them were made with."""
    if not cases[0].is_feature_file:
        spec = choose_encoder(encoder)
        tiling = tiling_from(spec.tiling, tile_um, tile_px)
        return Source.encoding_with(load_pretrained(spec, tiling.tile_px), tiling, runtime)
    kinds: Counter[Source] = Counter()
    for case in cases:
        with contextlib.suppress(SlideError):  # the survey reports it
            header = read_header(case.path)
            kinds[Source(header.encoder, header.tiling)] += 1
    if not kinds:
        read_header(cases[0].path)
    source = kinds.most_common(1)[0][0]
    given = choose_encoder(encoder) if encoder else None
    matches = given is None or given.name == source.identity.name
    if given and matches and given.name.endswith(TUNED):  # its name does not fix its weights
        loaded = load_pretrained(given, source.tiling.tile_px)
        matches = loaded.identity() == source.identity
        source = Source(source.identity, source.tiling, loaded)
    if not matches or tiling_from(source.tiling, tile_um, tile_px) != source.tiling:
        raise PgcidlError(
            f"The feature files were made by {source.identity} on tiles of {source.tiling}. "
            "Leave out --encoder, --tile-um and --tile-px, or give the slides."
        )
    return source
