"""The command as a process of its own, with the tests' small encoder and short training."""

import gc
import itertools
import multiprocessing
import os
import signal
import sys
import tempfile
from contextlib import redirect_stderr
from pathlib import Path

from support import short_default_training, tiny_spec

from pgcidl.cli.app import main
from pgcidl.compute import runtime
from pgcidl.encoders.registry import PRESETS
from pgcidl.training.encoder_trainer import Checkpoint, EncoderTrainer


class Command:
    """A running command. It is forked from a server, so that PyTorch is imported only once.

    With `in_step=(signal, n)` it sends itself that signal in its nth end-to-end step, and saves
    after every third. With `writing=(signal, ending, n)` it does so just before the nth file with
    that ending would get its name.
    """

    def __init__(self, *arguments, in_step=None, writing=None):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["pgcidl.workflows.train", "pytest"])
        self._log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        given = list(map(str, arguments)), dict(os.environ), self._log.name, in_step, writing
        self._process = context.Process(target=_forked, args=given)
        self._process.start()

    def wait(self):
        """The exit status, and what was written to standard error."""
        self._process.join(240)
        self._process.kill()
        with self._log:
            return self._process.exitcode, self._log.read()


def _forked(arguments, environment, log, in_step, writing):
    os.environ.update(environment)
    if in_step:
        steps, checks = itertools.count(1), itertools.count(1)
        update = EncoderTrainer._update

        def stopping(*arguments):
            if next(steps) == in_step[1]:
                signal.raise_signal(in_step[0])
            update(*arguments)

        EncoderTrainer._update = stopping
        Checkpoint.is_due = lambda self: next(checks) % 3 == 0
    if writing:
        files, replace = itertools.count(1), Path.replace

        def replacing(partial, path):
            if path.name.endswith(writing[1]) and next(files) == writing[2]:
                signal.raise_signal(writing[0])
            return replace(partial, path)

        Path.replace = replacing
    with Path(log).open("w", buffering=1) as file, redirect_stderr(file):
        _run(arguments)


def _run(arguments):
    PRESETS["tiny"] = tiny_spec()
    runtime.fastest_precision = lambda device: "float32"  # as in conftest.py
    gc.freeze()  # spares seconds of collecting, most of them at exit
    with short_default_training():
        main(arguments)


if __name__ == "__main__":
    _run(sys.argv[1:])
