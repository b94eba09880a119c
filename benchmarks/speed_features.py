"""The rows of `speed.py` that time each command and its function, on a small and a large input."""

import json
import re
import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from http.client import HTTPConnection
from itertools import product
from pathlib import Path

import h5py
from speed_bench import SHARED_ENCODER, TODAY, Bench, Cost
from speed_inputs import Bags, bytes_in, first_rows, repeated_slide

_DEFAULT_ENCODER = "convnext-tiny-mid"
_BARE_BATCHES = 16
_BARE_TILES = 32 * _BARE_BATCHES
_VIEWER_START_S = 120


def cases(bench: Bench) -> Iterator[tuple[str, str]]:
    return product(bench.args.sizes, bench.args.ways)


def bags(bench: Bench, size: str) -> dict[str, Path]:
    shape = bench.size((40, 2000, 384), (20, 200, 32)) if size == "large" else (20, 100, 384)
    return Bags(bench.inputs, *shape).written()


def one_bag(bench: Bench, size: str) -> Path:
    tiles = bench.size(100_000, 1000) if size == "large" else 100
    return Bags(bench.inputs, 1, tiles, 384).written()["inputs"]


def mosaics(bench: Bench, size: str) -> dict[str, Path]:
    cohort = bench.args.data / "nodes-small"
    count = bench.size(80, 6) if size == "large" else 5
    return {"inputs": cohort / "slides", "labels": first_rows(cohort, bench.inputs, "label", count)}


def one_slide(bench: Bench, size: str) -> Path:
    small = min((bench.args.data / "nodes-small" / "slides").iterdir())
    if size == "small":
        return small
    return bench.args.slide or repeated_slide(small, bench.inputs, bench.size(8, 2))


def bag_model(bench: Bench, version: str) -> Path:
    return bench.run(version, "train small", "train", **bags(bench, "small")).out


def slide_model(bench: Bench, name: str, version: str, **options) -> Path:
    """A run that other rows need. Its features are cached for them, and for the next time."""
    options |= {"encoder": SHARED_ENCODER, "cache": bench.cache(version)}
    return bench.run(version, f"preparing {name}", "train", **options).out


def mosaic_model(bench: Bench, size: str, version: str) -> Path:
    return slide_model(bench, f"{size} mosaics", version, **mosaics(bench, size))


def predicted_slide(bench: Bench, size: str, version: str, way: str = "command") -> Cost:
    given = {"run": mosaic_model(bench, "small", version), "inputs": one_slide(bench, size)}
    return bench.run(version, f"predict {size} slide", "predict", way, **given)


def copied(bench: Bench, run: Callable[[str], Path], version: str) -> Path:
    """A new copy of a version's run, because `evaluate` changes the one that it is given."""
    copy = bench.out("copy")
    shutil.rmtree(copy, ignore_errors=True)
    return shutil.copytree(run(version), copy)


def beside_one_read(bench: Bench, folder: Path, costs: dict[str, Cost], target: str = "") -> None:
    setup = "from speed_references import read_once"
    limit = bench.measure(f"one read of {folder.parent.name}", setup, f"read_once({str(folder)!r})")
    for version, cost in costs.items():
        reads = cost.read_bytes / bytes_in(folder)
        bench.figure(f"{cost.name}: reads of the cohort", reads, target if version == TODAY else "")
    bench.figure(f"{costs[TODAY].name}: times one read", costs[TODAY].seconds / limit.seconds)


def extracted(cost: Cost) -> tuple[int, str]:
    """The number of tiles that `extract` encoded for one slide, and their precision."""
    (path,) = cost.out.glob("*.h5")
    with h5py.File(path) as file:
        return len(file["features"]), json.loads(file.attrs["pgcidl"])["precision"]


def beside_bare_encoder(bench: Bench, cost: Cost, encoder: str, tiles: int, precision: str) -> None:
    warm = f"bare = BareEncoder({encoder!r}); bare.encode(2, {precision!r})"
    bare = bench.measure(
        f"bare {encoder}, {precision}, {_BARE_TILES} tiles",
        f"from speed_references import BareEncoder; {warm}",
        f"bare.encode({_BARE_BATCHES}, {precision!r})",
    )
    bench.figure(f"{cost.name}: tiles a second, of {tiles:,}", tiles / cost.seconds)
    ratio = (cost.seconds / tiles) / (bare.seconds / _BARE_TILES)
    bench.figure(f"{cost.name}: times the bare encoder's time", ratio)


def inspect(bench: Bench) -> None:
    """`inspect` of a few mosaics, and of all"""
    for size, way in cases(bench):
        bench.both(f"inspect {size}", "inspect", way, **mosaics(bench, size))


def extract(bench: Bench) -> None:
    """`extract` of one mosaic, and of one large slide, with the encoder that both versions have"""
    for size, way in cases(bench):
        options = {"inputs": one_slide(bench, size), "encoder": SHARED_ENCODER}
        today = bench.both(f"extract {size}", "extract", way, **options)[TODAY]
        beside_bare_encoder(bench, today, SHARED_ENCODER, *extracted(today))


def lazyslide(bench: Bench) -> None:
    """The function `extract` on the large slide with the default encoder, against LazySlide"""
    slide = one_slide(bench, "large")
    options = {"inputs": slide, "encoder": _DEFAULT_ENCODER}
    for precision in ("auto", "float32"):
        name = f"extract in {precision}"
        ours = bench.run(TODAY, name, "extract", "function", precision=precision, **options)
        beside_bare_encoder(bench, ours, _DEFAULT_ENCODER, *extracted(ours))
    if bench.args.lazyslide and not bench.args.alone:
        count = bench.out("LazySlide") / "out"
        setup = "import lazyslide; from speed_references import lazyslide_extract"
        code = f"lazyslide_extract({str(slide)!r}, {_DEFAULT_ENCODER!r}, {str(count)!r})"
        theirs = bench.measure("LazySlide", setup, code, python=bench.args.lazyslide)
        tiles = int(count.read_text())
        bench.figure(f"LazySlide: tiles a second, of {tiles:,}", tiles / theirs.seconds)
        ratio = (theirs.seconds / tiles) / (ours.seconds / extracted(ours)[0])
        bench.figure("times as fast as LazySlide for each tile, both in float32", ratio)


def train(bench: Bench) -> None:
    """`train` on small and on larger synthetic bags"""
    for size, way in cases(bench):
        cohort = bags(bench, size)
        beside_one_read(
            bench, cohort["inputs"], bench.both(f"train {size}", "train", way, **cohort)
        )


def predict(bench: Bench) -> None:
    """`predict` on one synthetic bag, small or very large, by each version's own five folds"""
    for size, way in cases(bench):
        folder = one_bag(bench, size)
        options = {"run": partial(bag_model, bench), "inputs": folder}
        beside_one_read(bench, folder, bench.both(f"predict {size}", "predict", way, **options))


def load(bench: Bench) -> None:
    """The function `load`, and its model's answer for the same bags"""
    for size in bench.args.sizes:
        (path,) = one_bag(bench, size).iterdir()
        costs = {}
        for version in bench.sources:
            code = f"load({str(bag_model(bench, version))!r}, device='cpu')({str(path)!r})"
            name = f"load {size}, function, {version}"
            costs[version] = bench.measure(name, "from pgcidl import load", code, version)
        bench.speed_up(costs)
        beside_one_read(bench, path.parent, costs)


def predict_slide(bench: Bench) -> None:
    """`predict` from the pixels of one mosaic, and of one large slide"""
    for size, way in cases(bench):
        bench.speed_up({own: predicted_slide(bench, size, own, way) for own in bench.sources})


def evaluate(bench: Bench) -> None:
    """`evaluate` against the outlines of a few mosaics, and of all"""
    outlines = bench.args.data / "nodes-small" / "annotations"
    for size, way in cases(bench):
        options = {"labels": mosaics(bench, size)["labels"], "annotations": outlines}
        folder = partial(copied, bench, partial(mosaic_model, bench, size))
        bench.both(f"evaluate {size}", "evaluate", way, folder=folder, **options)


def compare(bench: Bench) -> None:
    """`compare` of two baselines for three epochs, on the bags of the row `train`"""
    for size, way in cases(bench):
        cohort = bags(bench, size)
        costs = bench.both(f"compare {size}", "compare", way, models="mean,max", epochs=3, **cohort)
        beside_one_read(bench, cohort["inputs"], costs)


def qupath(bench: Bench) -> None:
    """`qupath --tiles` for one mosaic, and for one large slide"""
    for size in bench.args.sizes:
        runs = {version: predicted_slide(bench, size, version).out for version in bench.sources}
        bench.both(f"qupath {size}", "qupath", folder=runs.get, tiles=True)


def view(bench: Bench) -> None:
    """`view` of the same, until it has sent the slide's map"""
    for size in bench.args.sizes:
        runs = {version: predicted_slide(bench, size, version).out for version in bench.sources}
        costs = {
            version: bench.run(version, f"view {size}", "view", client=_ask_viewer, folder=run)
            for version, run in runs.items()
        }
        bench.speed_up(costs)


def _ask_viewer(output: Path) -> None:
    deadline = time.monotonic() + _VIEWER_START_S
    while not (link := re.search(r"http://127\.0\.0\.1:(\d+)(/\S+/)\n", output.read_text())):
        if time.monotonic() > deadline:
            raise RuntimeError(f"The viewer printed no link:\n{output.read_text()}")
        time.sleep(0.02)
    connection = HTTPConnection("127.0.0.1", int(link[1]), timeout=_VIEWER_START_S)
    for question in ("overview", "slides/0", "slides/0/models/0"):
        connection.request("GET", f"{link[2]}api/{question}")
        answer = connection.getresponse()
        if answer.status != 200:
            raise RuntimeError(f"The viewer answered {question} with {answer.status}.")
        json.load(answer)
    connection.close()


def others(bench: Bench) -> None:
    """The commands without an input. `demo` and `doctor` use each version's default encoder"""
    for command in ("--help", "list", "demo"):
        bench.both(command.lstrip("-"), command)
    for command in ("cache", "doctor"):
        bench.both(command, command, cache=bench.cache)


ROWS = (
    inspect,
    extract,
    lazyslide,
    train,
    predict,
    load,
    predict_slide,
    evaluate,
    compare,
    qupath,
    view,
    others,
)
