"""Results on standard output; everything else on standard error."""

import logging
import sys
from typing import Any

from rich.cells import cell_len, set_cell_size

from pgcidl._console import interval_text
from pgcidl.workflows._result import Result

_METRICS = {
    "auc": "AUC",
    "accuracy": "Accuracy",
    "weighted_f1": "Weighted F1",
    "dice": "Dice",
    "dice_all_tissue": "Dice of all tissue",
    "tile_auc": "Tile AUC",
    "tumour_on_normal": "Tumour on normal",
}
_COLUMNS = ("slide_id", "status", "format", "mpp", "width", "height", "tiles", "label")


class StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time, because a progress bar replaces the stream while it is drawn.
        print(prefix + record.getMessage(), file=sys.stderr)


def print_result(result: Result) -> None:
    if result.metrics and result.metrics["n"]:
        print(f"{result.metrics['n']} slides scored, with 95% intervals:")
        for key, name in _METRICS.items():
            if key not in result.metrics:
                continue
            value, ci = result.metrics[key]["value"], result.metrics[key]["ci"]
            interval = f"  ({interval_text(ci)})" if ci else ""
            print(f"  {name:<18} {'undefined' if value is None else f'{value:.3f}'}{interval}")
    print((result.report or result.out).absolute())
    if result.failed:
        print(f"Slides that failed ({len(result.failed)}):", file=sys.stderr)
        for slide_id, message in result.failed.items():
            print(f"  {slide_id}: {message}", file=sys.stderr)


def print_inspection(inspection: dict[str, Any]) -> None:
    slides = inspection["slides"]
    rows = [list(_COLUMNS), *([_cell(slide[name]) for name in _COLUMNS] for slide in slides)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(set_cell_size, row, widths)).rstrip())
    good = [slide for slide in slides if slide["status"] == "ok"]
    tiles = sum(slide["tiles"] for slide in good)
    print(f"\n{len(good)} of {len(slides)} slides can be used, with {tiles:,} tiles.")
    for problem in inspection["problems"]:
        print(f"- {problem}")


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
