"""A comparison's runs: each entry on each encoder, all on the same slides."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pgcidl._console import Warnings
from pgcidl._errors import PgcidlError
from pgcidl._names import safe_name
from pgcidl.workflows._cases import Case
from pgcidl.workflows._encoding import feature_files
from pgcidl.workflows._entries import Entry
from pgcidl.workflows._runtime import Runtime
from pgcidl.workflows._source import Source
from pgcidl.workflows._training import Protocol, Training
from pgcidl.workflows._tuning import encoded_first


@dataclass(frozen=True)
class Encoding:
    """An encoder under a name of its own, with its own tiles of every slide."""

    name: str
    source: Source
    cases: list[Case]


@dataclass(frozen=True)
class Arm:
    """`label` names it in tables and figures."""

    label: str
    entry: Entry
    encoding: Encoding

    @property
    def folder(self) -> str:
        return safe_name(self.label.replace(":", "+").replace("/", "_"))

    def training(self, protocol: Protocol, everything: list[Case], out: Path) -> Training:
        """With cases of its own, so that a slide failing here cannot change another's splits."""
        cases = copies(self.encoding.cases)
        own = {case.path: case for case in cases}
        everything = [own.get(case.path, case) for case in everything]
        source = self.encoding.source
        return Training(self.entry.choice, protocol, source, cases, everything, out / self.folder)


def copies(cases: Sequence[Case]) -> list[Case]:
    return [dataclasses.replace(case) for case in cases]


def named(sources: Sequence[tuple[Source, list[Case]]]) -> list[Encoding]:
    """Two trained encoders can share a name, and are then told apart by their weights."""
    identities = [source.identity for source, _ in sources]
    if len(set(identities)) < len(identities):
        raise PgcidlError("--encoder names the same encoder twice. Leave one out.")
    names = [identity.name for identity in identities]
    return [
        Encoding(f"{name}-{own.weights_sha256[:8]}" if names.count(name) > 1 else name, *source)
        for name, own, source in zip(names, identities, sources, strict=True)
    ]


def plan_arms(entries: Sequence[Entry], encodings: Sequence[Encoding]) -> list[Arm]:
    """In the order of the entries. One that repeats an earlier one is left out."""
    arms: list[Arm] = []
    for entry in entries:
        matching = [encoding for encoding in encodings if entry.encoder in ("", encoding.name)]
        if not matching:
            raise PgcidlError(
                f"{entry.name}@{entry.encoder} needs that encoder in --encoder, which has: "
                f"{', '.join(encoding.name for encoding in encodings)}."
            )
        for encoding in matching:
            if not any(a.entry.choice == entry.choice and a.encoding is encoding for a in arms):
                label = f"{entry.name}@{encoding.name}" if len(encodings) > 1 else entry.name
                arms.append(Arm(label, entry, encoding))
    return arms


def survey_all(encodings: Sequence[Encoding], runtime: Runtime, warnings: Warnings) -> None:
    for encoding in encodings:
        encoding.source.survey(encoding.cases, runtime, warnings)
    _share_failures(encodings)


def extract_all(arms: Sequence[Arm], encodings: Sequence[Encoding], runtime: Runtime) -> None:
    """Before any training, because a slide that fails here changes the splits."""
    for encoding in encodings:
        choices = [arm.entry.choice for arm in arms if arm.encoding is encoding]
        if choices:
            cases, frozen = encoding.cases, not all(choice.tuning for choice in choices)
            cases = cases if frozen else encoded_first(cases)
            feature_files(cases, encoding.source.extractor, runtime)
    _share_failures(encodings)


def _share_failures(encodings: Sequence[Encoding]) -> None:
    for same_slide in zip(*(encoding.cases for encoding in encodings), strict=True):
        error = next((case.error for case in same_slide if case.error), None)
        for case in same_slide:
            case.error = case.error or error
