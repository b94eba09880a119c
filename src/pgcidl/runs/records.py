"""The records of a run's slides, for the steps that each go through all of them."""

from dataclasses import replace

from pgcidl.runs.folder import Run
from pgcidl.runs.slide import SlideResult


class SlideRecords(dict[str, SlideResult]):
    """Each slide's `slide.json`, read when it is first wanted. The large `vector` is left out."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def __missing__(self, slide_id: str) -> SlideResult:
        self[slide_id] = replace(self._run.slide(slide_id), vector=[])
        return self[slide_id]
