"""Run `pgcidl ARGUMENTS`, and note in LOG what it spends its time on: `phases.py LOG ARGUMENTS`.

A timer looks at the main thread's stack a hundred times a second, also in forked workers.
"""

import os
import re
import signal
import sys
import time
from collections import Counter
from pathlib import Path

WAITING = "waiting for workers"
# A moment belongs to the first phase that any frame on the stack fits.
PATTERNS = {
    "start-up": r"importlib\._bootstrap|:load_pretrained$",
    "table": r":(read_sheet|make_table)$",
    "report": r"/(finish)\.py|:write_report$",
    "pictures": r"/reporting/overview\.py|:(_write_pictures|_tiles_to_show"
    r"|write_example_strip|_thumbnail|write_thumbnail)$",
    "encoding": r"/extractor\.py:files$|/pipeline\.py",
    "reading": r"/features/bags\.py|/(discover|examine)\.py|:content_hash$",
    WAITING: r"/forks\.py:in_forks$",
    "fitting": r"/pgcidl/training/",
    "predicting": r"/pgcidl/inference/",
}
PHASES = [*(name for name in PATTERNS if name != WAITING), "other"]


def seconds_by_phase(log: Path, whole: float) -> dict[str, float]:
    """Divide the `whole` time. Time spent waiting for workers goes to what they were doing."""
    own, workers = Counter(), Counter()
    for is_worker, phase, seconds in (line.split("\t") for line in log.read_text().splitlines()):
        (workers if is_worker == "True" else own)[phase] += float(seconds)
    waited = own.pop(WAITING, 0)
    workers.pop(WAITING, 0)
    for phase, seconds in workers.items():
        own[phase] += waited * seconds / workers.total()
    own["start-up"] += whole - own.total()  # Python's own start and exit
    return {phase: own[phase] for phase in PHASES if own[phase]}


def main() -> None:
    log, parent = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT | os.O_APPEND), os.getpid()
    ranks, last = {}, 0.0

    def rank_of(code) -> int:
        if code not in ranks:
            place = f"{code.co_filename}:{code.co_name}"
            fits = (n for n, pattern in enumerate(PATTERNS.values()) if re.search(pattern, place))
            ranks[code] = next(fits, len(PATTERNS))
        return ranks[code]

    def sample(_, frame) -> None:
        nonlocal last
        rank, elapsed = len(PATTERNS), -last + (last := time.perf_counter())
        while frame:
            if frame.f_code.co_name == "in_forks" and os.getpid() != parent:
                break  # the frames above it are the parent's
            rank, frame = min(rank, rank_of(frame.f_code)), frame.f_back
        phase = [*PATTERNS, WAITING if os.getpid() != parent else "other"][rank]
        os.write(log, f"{os.getpid() != parent}\t{phase}\t{elapsed}\n".encode())

    def start() -> None:
        nonlocal last
        last = time.perf_counter()
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)

    signal.signal(signal.SIGALRM, sample)
    os.register_at_fork(after_in_child=start)
    start()
    try:
        from pgcidl.cli.app import main as pgcidl

        pgcidl(sys.argv[2:])
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


if __name__ == "__main__":
    main()
