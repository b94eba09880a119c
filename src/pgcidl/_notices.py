"""Notices: what a user should know about a result, each with a code and a severity."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal, get_args

from pgcidl._console import log
from pgcidl._errors import PgcidlError
from pgcidl._names import some_of

Severity = Literal["grave", "caution", "note"]

_MAX_FAULTS = 50


@dataclass(frozen=True)
class Notice:
    """One warning. A `grave` one means that the result cannot be relied on, and leads its headline.

    `slides` has the slides, patients or files that it applies to. If it is `about_model` and more
    than a note, it is stored with the model and repeated with each later answer, so its `text`
    must name none of them.
    """

    code: str
    text: str
    remedy: str = ""
    severity: Severity = "note"
    slides: tuple[str, ...] = ()
    about_model: bool = False

    @property
    def is_grave(self) -> bool:
        return self.severity == "grave"

    @property
    def sentence(self) -> str:
        """What is wrong, without the names and the remedy."""
        return f"{self.text.removesuffix('.')}."

    def among(self, slides: Sequence[str], total: int) -> "Notice":
        """A run's notice, from that of some of its slides. It is grave only if most have it."""
        is_minor = self.is_grave and 2 * len(slides) <= total
        return replace(
            self, slides=tuple(slides), severity="caution" if is_minor else self.severity
        )

    def __str__(self) -> str:
        names = f" ({len(self.slides)}): {some_of(self.slides)}" if self.slides else ""
        return f"{self.text.removesuffix('.')}{names}. {self.remedy}".strip()


# These are given as soon as the splits are made, and again for each table that is scored.
DIVIDED_PATIENTS = Notice(
    "divided_patients",
    "The splits divide some patients, so the scores are too good.",
    "For honest scores, train with each patient's slides on one side.",
    "grave",
    about_model=True,
)
NO_PATIENTS = Notice(
    "no_patients",
    "Not every slide has a patient_id. If some share a patient, the scores may be too good.",
    severity="caution",
    about_model=True,
)
LEAKS = ("divided_patients", "no_patients", "near_copies")  # which put a split in doubt


def gravest_first(notices: Iterable[Notice]) -> list[Notice]:
    """Each notice once, by severity and then in the given order."""
    return sorted(dict.fromkeys(notices), key=lambda n: get_args(Severity).index(n.severity))


class Notices(list[Notice]):
    """A command's log of notices, which are shown at once and kept for the outputs.

    It also collects faults: errors that are raised together once all inputs have been checked.
    """

    def __init__(self, earlier: Iterable[Notice] = (), *, shown: bool = True) -> None:
        super().__init__(earlier)
        self.shown = shown
        self.faults: dict[str, None] = {}

    def add(self, notice: Notice) -> None:
        if notice not in self:
            self.append(notice)
            if self.shown:
                log.warning(str(notice))

    def note(self, code: str, text: str) -> None:
        self.add(Notice(code, text))

    def about(self, code: str, slides: Iterable[str], text: str, remedy: str = "") -> None:
        """Add a note that names the slides it applies to, if there are any."""
        if names := tuple(slides):
            self.add(Notice(code, text, remedy, slides=names))

    def fault(self, message: str) -> None:
        self.faults[message] = None

    @contextmanager
    def noting_fault(self) -> Iterator[None]:
        try:
            yield
        except PgcidlError as error:
            self.fault(str(error))

    def stop_on_faults(self) -> None:
        if self.faults:
            raise PgcidlError(some_of(self.faults, _MAX_FAULTS, separator="\n"))
