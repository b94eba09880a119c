"""Which feature files may be used together, and by which model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pgcidl._console import Warnings
from pgcidl._errors import SlideError
from pgcidl._names import some_of
from pgcidl._units import Tiling
from pgcidl.encoders.spec import EncoderIdentity
from pgcidl.features.foreign import UNNAMED
from pgcidl.workflows._cases import Case, usable


@dataclass(frozen=True)
class Kind:
    identity: EncoderIdentity
    tiling: Tiling

    def __str__(self) -> str:
        tiles = "" if self.identity.is_other_tools else f" on tiles of {self.tiling}"
        return f"{self.identity}{tiles}"


def commonest_kind(cases: Sequence[Case]) -> Kind | None:
    headers = (case.bag.header for case in usable(cases) if case.bag)
    kinds = Counter(Kind(header.encoder, header.tiling) for header in headers)
    return kinds.most_common(1)[0][0] if kinds else None


def refuse_other_kinds(cases: Sequence[Case], wanted: Kind, warnings: Warnings) -> None:
    """Where a file or the model does not name its encoder, only the width can be checked."""
    unchecked = []
    for case in usable(cases):
        if case.bag is None:
            continue
        found = Kind(case.bag.header.encoder, case.bag.header.tiling)
        both = found.identity, wanted.identity
        alike = found.tiling == wanted.tiling and both[0].width == both[1].width
        with case.keeping_failure(shown=warnings.shown):
            if alike and UNNAMED in (identity.name for identity in both):
                unchecked.append(case.slide_id)
            elif not alike or both[0] != both[1]:
                raise SlideError(
                    "other_features",
                    f"{case.path.name} has features of {found}, but this model takes {wanted}. "
                    "Extract it again with those settings.",
                )
    if len(precisions := {c.bag.header.precision for c in usable(cases) if c.bag}) > 1:
        warnings.add(
            f"The feature files were made in {' and '.join(sorted(precisions))}. They differ "
            "little; to have them all alike, extract them with one --precision."
        )
    if unchecked:
        warnings.add(
            f"For {len(unchecked)} feature files the encoder and tile size cannot be checked, "
            f"because they or the model's own do not state them: {some_of(unchecked, 3)}. "
            "Make sure that all were extracted alike."
        )
