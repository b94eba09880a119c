"""One end-to-end step on one slide, against a plain float32 forward and backward pass in chunks.

The steps are whole: reading, augmentation, the head and the optimiser. The plain pass
only reads and runs the encoder. The three take turns, so that a slow spell hits all alike.
"""

import argparse
import copy
import dataclasses
import tempfile
import time
from pathlib import Path

import torch

from pgcidl.compute.runtime import running_on
from pgcidl.encoders.encoder import load_pretrained
from pgcidl.encoders.registry import DEFAULT_ENCODER, find_encoder
from pgcidl.models.classifier import Classifier
from pgcidl.models.contract import Progress
from pgcidl.models.registry import build_model, full_name
from pgcidl.settings import ComputeSettings, TrainSettings
from pgcidl.slides.reader import SlideReader
from pgcidl.slides.stream import tile_batches
from pgcidl.slides.tiling import tile_slide
from pgcidl.targets.classes import Classes
from pgcidl.training.checkpoint import Checkpoint
from pgcidl.training.end_to_end import EndToEndTrainer
from pgcidl.training.recipes import end_to_end_recipe


def jobs_for(encoder, tiles, runtime, folder, precision):
    target = Classes(("normal", "tumour"), "normal")
    classifier = Classifier(build_model("pgcidl", target.task(encoder.width), {})).to(
        runtime.device
    )
    settings = TrainSettings("", "", "", model=full_name("pgcidl"), precision=precision)
    recipe = end_to_end_recipe(settings, runtime.fastest)

    def plain():
        for batch in tile_batches(tiles, encoder.batch_size, runtime.workers):
            encoder(batch).sum().backward()

    def step(second_pass):
        labels = {"slide": 1, "normal": 0}
        trainer = EndToEndTrainer(
            copy.deepcopy(classifier),
            copy.deepcopy(encoder),
            target,
            dataclasses.replace(recipe, second_pass=second_pass),
            {name: [tiles] for name in labels},
            *(labels, {}, runtime.worker, Checkpoint(folder), 0),
        )
        return lambda: trainer._step(["slide"], Progress(0, 1, 0), lambda tiles: None)

    return {"plain": plain, "sampled": step("sampled"), "exact": step("exact")}, recipe.precision


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slide", type=Path)
    parser.add_argument("--tiles", type=int, default=2000)
    parser.add_argument("--encoder", default=DEFAULT_ENCODER)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    spec = find_encoder(args.encoder)
    with SlideReader(args.slide) as reader:
        tiles = tile_slide(reader, reader.stated_mpp[0], spec.tiling).tiles[: args.tiles]
    with (
        running_on(ComputeSettings(device=args.device)) as runtime,
        tempfile.TemporaryDirectory() as folder,
    ):
        encoder = load_pretrained(spec, spec.tiling.tile_px).to(runtime.device)
        for warm_up in jobs_for(encoder, tiles[:32], runtime, Path(folder), args.precision)[
            0
        ].values():
            warm_up()
        jobs, precision = jobs_for(encoder, tiles, runtime, Path(folder), args.precision)
        seconds = dict.fromkeys(jobs, 0.0)
        for name, job in list(jobs.items()) * args.rounds:
            started = time.perf_counter()
            job()
            if runtime.device.type == "cuda":
                torch.cuda.synchronize()
            seconds[name] += (time.perf_counter() - started) / args.rounds
    print(f"{len(tiles)} tiles, {spec.name} on {runtime.device}, steps in {precision}")
    for name, taken in seconds.items():
        print(f"{name:<8} {taken:6.1f} s, {seconds['plain'] / taken:.2f} times as fast as plain")


if __name__ == "__main__":
    main()
