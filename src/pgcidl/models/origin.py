"""Where a training bag came from. It needs no PyTorch, so that checking a cohort does not."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Origin:
    """Whose a training bag is, and the hospital that it came from, or "" if that is unknown."""

    patient: str
    site: str = ""
