"""The command as a process of its own, with the tests' small encoder.

With STOP=SIGNAL:N it sends itself that signal in its Nth step, and saves after every third.
With STOP_WRITING=SIGNAL:ENDING:N it does so just before the Nth such file would get its name.
"""

import gc
import itertools
import os
import signal
from pathlib import Path

from support import tiny_spec

from pgcidl.cli.app import main
from pgcidl.compute import runtime
from pgcidl.encoders.registry import PRESETS
from pgcidl.training.checkpoint import Checkpoint
from pgcidl.training.end_to_end import EndToEndTrainer

PRESETS["tiny"] = tiny_spec()
runtime.fastest_precision = lambda device: "float32"  # as in conftest.py
if "STOP" in os.environ:
    name, last = os.environ["STOP"].split(":")
    steps, checks, second_pass = (
        itertools.count(1),
        itertools.count(1),
        EndToEndTrainer._second_pass,
    )

    def stopping(*arguments):
        if next(steps) == int(last):
            signal.raise_signal(signal.Signals[name])
        second_pass(*arguments)

    EndToEndTrainer._second_pass = stopping
    Checkpoint.is_due = lambda self: next(checks) % 3 == 0
if "STOP_WRITING" in os.environ:
    name, ending, last = os.environ["STOP_WRITING"].split(":")
    files, replace = itertools.count(1), Path.replace

    def replacing(partial, path):
        if path.name.endswith(ending) and next(files) == int(last):
            signal.raise_signal(signal.Signals[name])
        return replace(partial, path)

    Path.replace = replacing
gc.freeze()  # spares seconds of collecting, most of them at exit
main()
