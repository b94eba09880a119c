"""The rows of `speed.py` that have a target: a ratio that the project aims to reach."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from speed_bench import RELEASE, SHARED_ENCODER, TODAY, Bench, Cost
from speed_features import beside_one_read, copied, slide_model
from speed_inputs import TILE_PX, Bags, bytes_in, first_rows

_MUTATIONS = ["TP53", "CDH1", "PIK3CA", "GATA3"]


def cohort(bench: Bench, form: str) -> Bags:
    return Bags(bench.inputs, *bench.size((60, 8000, 1024), (20, 400, 64)), form)


def five_folds(bench: Bench, form: str, version: str = TODAY, share: float = 0.2) -> Cost:
    """Default `train`, with memory for a `share` of the bags."""
    bags = cohort(bench, form)
    budget = share * bags.slides * bags.tiles * bags.width * 4 / 1e9
    name = f"{form} files, {share:.0%} in memory"
    return bench.run(version, name, "train", folds=5, memory_gb=budget, **bags.written())


def scores(run: Path, bags: Bags) -> dict[str, float]:
    """The held-out AUC, and the Dice of the tumour tiles pooled over all slides."""
    found = []
    truth = []
    for slide in range(bags.slides):
        tiles = pd.read_csv(run / "slides" / str(slide) / "tiles.csv", usecols=["x", "y", "factor"])
        found.append(tiles.factor == "tumour")
        truth.append(bags.in_lesion(slide, tiles[["x", "y"]].to_numpy() // TILE_PX))
    found = np.concatenate(found)
    truth = np.concatenate(truth)
    return {
        "AUC": json.loads((run / "metrics.json").read_text())["auc"]["value"],
        "Dice": 2 * (found & truth).sum() / (found.sum() + truth.sum()),
    }


def one_form(bench: Bench, form: str, versions, target: str = "") -> None:
    costs = {version: five_folds(bench, form, version) for version in versions}
    bench.speed_up(costs, target)
    bags = cohort(bench, form)
    beside_one_read(bench, bags.written()["inputs"], costs, "at most 8")
    found = {version: scores(cost.out, bags) for version, cost in costs.items()}
    for name in found[TODAY]:
        for version in found:
            bench.figure(f"{costs[version].name}: {name}", found[version][name])
        if RELEASE in found:
            gain = found[TODAY][name] - found[RELEASE][name]
            bench.figure(f"{form} files: {name} less the release's", gain, "at least -0.01")
    if form != "plain":
        ratio = costs[TODAY].seconds / five_folds(bench, "plain").seconds
        bench.figure(f"{form} files: times the time of plain ones", ratio, "about 1")


def plain(bench: Bench) -> None:
    """Five folds on 60 synthetic bags of 8,000 × 1,024 in plain HDF5, with memory for a fifth"""
    one_form(bench, "plain", bench.sources, "at least 8")


def chunked(bench: Bench) -> None:
    """The same from files in chunks of one row, as CLAM writes them"""
    one_form(bench, "chunked", bench.sources, "at least 15")


def gzip(bench: Bench) -> None:
    """The same from compressed files, without the release"""
    one_form(bench, "gzip", [TODAY])


def pt(bench: Bench) -> None:
    """The same from `.pt` files, without the release"""
    one_form(bench, "pt", [TODAY])


def torchmil(bench: Bench) -> None:
    """The same from plain files, against torchmil's ABMIL for 10 epochs. Both are in float32"""
    if not bench.args.torchmil or bench.args.alone:
        print("  Left out: it needs --torchmil, and no --alone.")
        return
    paths = cohort(bench, "plain").written() | {"out": bench.out("torchmil") / "out"}
    options = {name: str(path) for name, path in paths.items()}
    code = f"from speed_references import torchmil_folds; torchmil_folds(**{options})"
    theirs = bench.measure("torchmil", "", code, python=bench.args.torchmil)
    table = pd.read_csv(theirs.out)
    bench.figure("torchmil: AUC", roc_auc_score(table.label == "tumour", table.logit))
    ratio = theirs.seconds / five_folds(bench, "plain").seconds
    bench.figure("times as fast as torchmil", ratio, "at least 5")


def budgets(bench: Bench) -> None:
    """The same from plain files, with memory for a fifth of the bags and for all"""
    runs = [five_folds(bench, "plain", share=share).out for share in (0.2, 2)]
    first, second = (pd.read_csv(run / "predictions.csv").prob_tumour for run in runs)
    bench.figure(
        "largest difference in a probability", np.abs(first - second).to_numpy().max(), "0"
    )


def lung(bench: Bench) -> None:
    """`train` on the real bags of `lung`, to the report"""
    folder = bench.args.data / "lung"
    labels = first_rows(folder, bench.inputs, "subtype", bench.size(None, 15))
    options = {"inputs": folder / "features", "labels": labels, "label_column": "subtype"}
    beside_one_read(
        bench, folder / "features", bench.both("lung", "train", target="at least 2", **options)
    )


def twenty(bench: Bench, version: str = TODAY) -> None:
    """Twenty targets of `breast` against one, without maps: four mutations, and shuffled copies"""
    folder = bench.args.data / "breast"
    table = pd.read_csv(first_rows(folder, bench.inputs, "CDH1", bench.size(None, 15)), dtype=str)
    columns = _MUTATIONS + [f"shuffled{seed}" for seed in range(16)]
    for seed, column in enumerate(columns[len(_MUTATIONS) :]):
        table[column] = np.random.default_rng(seed).permutation(table.TP53)
    labels = bench.inputs / "twenty.csv"
    table.to_csv(labels, index=False)
    options = {"inputs": folder / "features", "labels": labels, "maps": "none"}
    one = bench.run(version, "one target", "train", label_column=columns[0], **options)
    many = bench.run(version, "twenty targets", "train", label_column=columns, **options)
    target = "at most 4" if version == TODAY else ""
    bench.figure(f"{many.name}: times one target", many.seconds / one.seconds, target)


def twenty_released(bench: Bench) -> None:
    """The same with the release"""
    if RELEASE in bench.sources:
        twenty(bench, RELEASE)


def ocelot(bench: Bench) -> dict[str, Path]:
    folder = bench.args.data / "ocelot"
    table = first_rows(folder, bench.inputs, "label", bench.size(None, 8))
    return {"inputs": folder / "images", "labels": table}


def ocelot_model(bench: Bench, version: str) -> Path:
    return slide_model(bench, "ocelot", version, **ocelot(bench))


def fine(bench: Bench) -> None:
    """`train --fine` on `ocelot` against the run without it, each from an empty cache"""
    coarse = bench.run(TODAY, "ocelot", "train", **ocelot(bench))
    finer = bench.run(TODAY, "ocelot fine", "train", fine=True, **ocelot(bench))
    bench.figure("--fine: times the time", finer.seconds / coarse.seconds, "at most 1.2")
    small, large = (bytes_in(cost.out.with_name("cache")) for cost in (coarse, finer))
    bench.figure("--fine: the cache in GB", large / 1e9)
    bench.figure("--fine: times the cache", large / small, "at most 2.5")


def masks(bench: Bench) -> None:
    """`evaluate` of a run on `ocelot` against its masks"""
    bench.both(
        "masks",
        "evaluate",
        target="at least 4",
        folder=partial(copied, bench, partial(ocelot_model, bench)),
        labels=ocelot(bench)["labels"],
        annotations=bench.args.data / "ocelot" / "masks",
        mask_values="1=tumour,2=background",
    )


def light_models(bench: Bench) -> None:
    """`compare` of `pgcidl`, `mean` and `max` on the cached features of `ocelot`"""
    for version in bench.sources:
        ocelot_model(bench, version)  # which fills the cache
    options = {"models": "pgcidl,mean,max", "encoder": SHARED_ENCODER, "cache": bench.cache}
    bench.both("light models", "compare", target="at least 3", **ocelot(bench), **options)


def tenfold(bench: Bench) -> None:
    """The function `train` on 30 synthetic bags of 2,000 × 512, ten times as many, and as large"""
    base = Bags(bench.inputs, *bench.size((30, 2000, 512), (10, 50, 32)))
    budget = 0.25

    def trained(name: str, bags: Bags) -> Cost:
        return bench.run(TODAY, name, "train", "function", memory_gb=budget, **bags.written())

    small = trained("a tenth", base)
    for what in ("slides", "tiles"):
        name = f"ten times the {what}"
        large = trained(name, replace(base, **{what: 10 * getattr(base, what)}))
        bench.figure(f"{name}: times the time", large.seconds / small.seconds, "at most 11")
        growth = (large.anonymous_bytes - small.anonymous_bytes) / 1e9
        bench.figure(f"{name}: more anonymous memory in GB", growth, f"at most {budget}")


ROWS = plain, chunked, gzip, pt, torchmil, budgets, lung, twenty, fine, masks, light_models, tenfold
