"""What a workflow returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Result:
    """The outcome of a command.

    `out` is the output folder, `report` its HTML report, and `metrics` the content of its
    `metrics.json` or `comparison.json`. `failed` maps each slide or model that failed in this call
    to the cause and the remedy. A dry run has only a `plan`.
    """

    out: Path
    report: Path | None = None
    metrics: dict[str, Any] | None = None
    plan: dict[str, Any] | None = None
    failed: dict[str, str] = field(default_factory=dict)
