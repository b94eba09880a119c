"""The command as a process of its own, with the tests' small encoder.

With STOP=SIGNAL:N it sends itself that signal in its Nth step, and saves after every third.
"""

import itertools
import os
import signal

from support import tiny_spec

from pgcidl.cli.app import main
from pgcidl.encoders.registry import PRESETS
from pgcidl.training.checkpoint import Checkpoint
from pgcidl.training.tuner import Tuner

PRESETS["tiny"] = tiny_spec()
if "STOP" in os.environ:
    name, last = os.environ["STOP"].split(":")
    steps, checks, second_pass = itertools.count(1), itertools.count(1), Tuner._second_pass

    def stopping(*arguments):
        if next(steps) == int(last):
            signal.raise_signal(signal.Signals[name])
        second_pass(*arguments)

    Tuner._second_pass = stopping
    Checkpoint.is_due = lambda self: next(checks) % 3 == 0
main()
