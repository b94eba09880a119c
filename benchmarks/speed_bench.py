"""Running one version's commands and functions for `speed.py`, and recording what each cost."""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from memory import PeakMemory

RELEASE = "fed5886"
TODAY = "today"
SHARED_ENCODER = "swin-tiny-mid"  # the two versions' defaults differ

_HERE = Path(__file__).resolve().parent
_ARGUMENTS = "run", "folder", "inputs"  # the options that are not flags, in their order
_COMPUTING = "demo", "extract", "train", "predict", "compare"
_SOME_SLIDES_FAILED = 1


@dataclass(frozen=True)
class Cost:
    """What one process and its children used. `out` is the folder that it wrote to, if any."""

    name: str
    out: Path
    seconds: float
    cpu_seconds: float
    read_bytes: int
    peak_bytes: int
    anonymous_bytes: int
    mapped_bytes: int

    def __str__(self) -> str:
        return (
            f"{self.name:<42}{self.seconds:7.2f} s, CPU {self.cpu_seconds:7.2f} s, read "
            f"{self.read_bytes / 1e9:7.3f} GB, peak {self.peak_bytes / 1e9:.2f} GB "
            f"({self.anonymous_bytes / 1e9:.2f} anonymous, {self.mapped_bytes / 1e9:.2f} mapped)"
        )


def unpack_release(folder: Path) -> Path:
    """The release's `src`, taken from this checkout's history."""
    if not (folder / "src").exists():
        folder.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=_HERE.parent)
        subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
    return folder / "src"


def command_line(command: str, options: dict) -> list[str]:
    """The words of the command that does what the function does with these options."""
    words = ["pgcidl", command, *(str(options[name]) for name in _ARGUMENTS if name in options)]
    for name, given in options.items():
        if name in _ARGUMENTS:
            continue
        flag = "--" + name.replace("_", "-")
        values = given if isinstance(given, list) else [given]
        words += (flag if value is True else f"{flag}={value}" for value in values)
    return words


class Bench:
    """The versions, the work folder and the results. A name is measured once, so rows share it."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.work = args.work.absolute() / ("quick" if args.quick else "full")
        self.inputs = self.work / "inputs"
        self.inputs.mkdir(parents=True, exist_ok=True)
        self.sources = {TODAY: _HERE.parent / "src"}
        if not args.alone:
            self.sources[RELEASE] = unpack_release(self.work / RELEASE)
        for source in self.sources.values():  # or the first command would compile it
            subprocess.run([sys.executable, "-m", "compileall", "-q", source], check=True)
        self.results = self.work / time.strftime("results-%Y%m%d-%H%M%S.json")
        self._costs: dict[str, Cost] = {}
        self._figures: list[dict] = []

    def size(self, full, quick):
        return quick if self.args.quick else full

    def cache(self, version: str) -> Path:
        """A version's feature cache, which is kept between rows and between runs."""
        return self.work / f"cache-{version}"

    def out(self, name: str) -> Path:
        return self.work / "runs" / name.replace(", ", "-").replace(" ", "-")

    def run(self, version, name, command, way="command", client=None, **options) -> Cost:
        """Measure a command, or its function. It gets a new `out`, and by default an empty cache.

        For a server, `client` is given the file of its output, and the time ends when it returns.
        """
        name = f"{name}, {way}, {version}"
        out = self.out(name)
        if command in (*_COMPUTING, "qupath"):
            options = {"out": out / "out"} | options
        if command in _COMPUTING:
            options = {"device": "cpu", "cache": out / "cache"} | options
        if way == "function":
            plain = json.loads(json.dumps(options, default=str))
            setup = f"from pgcidl import {command}"
            return self.measure(name, setup, f"{command}(**{plain})", version=version)
        words = command_line(command, options)
        code = (
            f"import runpy, sys; sys.argv = {words}; runpy.run_module('pgcidl', {{}}, '__main__')"
        )
        return self.measure(name, "", code, version=version, client=client)

    def measure(
        self,
        name: str,
        setup: str,
        code: str,
        version: str = TODAY,
        python: str = sys.executable,
        client: Callable[[Path], None] | None = None,
    ) -> Cost:
        """Measure `code` in a new process. Without `setup`, Python's start and exit count too."""
        if name in self._costs:
            return self._costs[name]
        folder = self.out(name)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        said = folder / "output.txt"
        command = python, _HERE / "speed_probe.py", folder / "cost.json", setup, code
        environment = os.environ | {"PYTHONPATH": str(self.sources[version])}
        cpu_before = _cpu_seconds_of_children()
        started = time.perf_counter()
        with (
            said.open("w") as file,
            subprocess.Popen(command, env=environment, stdout=file, stderr=file) as process,
            PeakMemory(process.pid) as peak,
        ):
            try:
                client(said) if client else process.wait()
                seconds = time.perf_counter() - started
            finally:
                process.terminate()
        if process.returncode not in (0, _SOME_SLIDES_FAILED) or "Traceback" in said.read_text():
            raise RuntimeError(f"{name} failed:\n{said.read_text()[-2000:]}")
        used = json.loads((folder / "cost.json").read_text())
        if not setup:
            used |= {"seconds": seconds, "cpu_seconds": _cpu_seconds_of_children() - cpu_before}
        memory = {"anonymous_bytes": peak.anonymous, "mapped_bytes": peak.mapped}
        cost = Cost(name, folder / "out", peak_bytes=peak.total, **used, **memory)
        print(f"  {cost}", *["Some slides failed."] if process.returncode else [])
        self._costs[name] = cost
        return cost

    def both(self, name, command, way="command", target="", **options) -> dict[str, Cost]:
        """Measure each version in turn. An option that is a function is given the version."""
        costs = {}
        for version in self.sources:
            own = {key: get(version) if callable(get) else get for key, get in options.items()}
            costs[version] = self.run(version, name, command, way, **own)
        self.speed_up(costs, target)
        return costs

    def speed_up(self, costs: dict[str, Cost], target: str = "") -> None:
        if RELEASE in costs:
            ratio = costs[RELEASE].seconds / costs[TODAY].seconds
            self.figure(f"{costs[TODAY].name}: times as fast as {RELEASE}", ratio, target)

    def figure(self, name: str, value: float, target: str = "") -> None:
        print(f"    {name}: {value:.4g}", *[f"(target: {target})"] if target else [])
        self._figures.append({"name": name, "value": float(value), "target": target})

    def save(self) -> None:
        content = {
            "runs": [asdict(cost) for cost in self._costs.values()],
            "figures": self._figures,
        }
        self.results.write_text(json.dumps(content, indent=1, default=str))


def _cpu_seconds_of_children() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
