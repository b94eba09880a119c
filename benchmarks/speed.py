"""The time, reading and memory of every feature, beside the last release, the limits and the peers.

It needs Linux and this git checkout. DATA has a folder for each cohort, with a `labels.csv`:

  lung, breast  real feature files in `features/`, as for `other_targets.py`
  ocelot        real regions in `images/` and `masks/`, as for `ocelot.py`
  nodes-small   mosaics at 1 µm/px in `slides/`, and their `annotations/`

The work folder keeps the synthetic inputs, each run's outputs, and the results as JSON.
"""

import argparse
import sys
import time
import traceback
from pathlib import Path

import speed_features
import speed_targets
from speed_bench import Bench

GROUPS = {"features": speed_features.ROWS, "targets": speed_targets.ROWS}
ROWS = (*speed_features.ROWS, *speed_targets.ROWS, speed_targets.twenty_released)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="rows:\n" + "\n".join(f"  {row.__name__:<16}{row.__doc__}" for row in ROWS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument(
        "--rows",
        nargs="+",
        choices=[*GROUPS, *(row.__name__ for row in ROWS)],
        default=list(GROUPS),
        metavar="ROW",
        help="rows, or the groups features and targets (default: both groups)",
    )
    for flag, choices in (("--sizes", ["small", "large"]), ("--ways", ["command", "function"])):
        parser.add_argument(flag, nargs="+", choices=choices, default=choices, help="of features")
    parser.add_argument("--slide", type=Path, help="the large slide (default: 8 × 8 of one mosaic)")
    parser.add_argument("--torchmil", metavar="PYTHON", help="an interpreter that has torchmil")
    parser.add_argument("--lazyslide", metavar="PYTHON", help="an interpreter that has LazySlide")
    parser.add_argument("--alone", action="store_true", help="leave out the release and the peers")
    parser.add_argument("--quick", action="store_true", help="tiny inputs, only to try the rows")
    return parser.parse_args()


def main() -> None:
    bench = Bench(arguments())
    sys.stdout.reconfigure(line_buffering=True)
    named = GROUPS | {row.__name__: [row] for row in ROWS}
    failed = []
    for row in (row for name in bench.args.rows for row in named[name]):
        print(f"{row.__name__}: {row.__doc__}")
        started = time.perf_counter()
        try:
            row(bench)
        except Exception:  # the other rows are still worth their time
            traceback.print_exc()
            failed.append(row.__name__)
        print(f"  The row took {time.perf_counter() - started:.0f} s.")
        bench.save()
    print(f"The results are in {bench.results}.")
    if failed:
        sys.exit(f"These rows failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
