"""Seconds for an epoch of three baselines, beside torchmil's at like sizes.

PYTHON is the interpreter of an environment that has torchmil. The two take turns on the same bags
in memory. Ours is the whole training loop, with its standardisation and checks; theirs is a bare
loop with Adam.
"""

import argparse
import json
import subprocess
import sys
import time
from functools import partial

import torch

NAMES, WIDTH = ("abmil", "dsmil", "transmil"), 768


def ours(name, bags):
    import numpy as np

    import pgcidl
    from pgcidl.models.bag import Bag
    from pgcidl.models.classifier import BagSummary, Classifier
    from pgcidl.targets.classes import Classes
    from pgcidl.training.head import HeadTrainer

    model = Classifier(pgcidl.create_model(name, WIDTH, 2))
    recipe, labels = model.head.recipe(), {n: n % 2 for n in range(len(bags))}
    target, rng = Classes(("a", "b")), np.random.default_rng(0)
    trainer = HeadTrainer(model, lambda n: Bag(bags[n]), target, recipe, labels, {}, rng)
    trainer.summaries = {n: BagSummary.of(Bag(bag)) for n, bag in enumerate(bags)}
    optimiser = recipe.optimiser([{"params": list(model.parameters()), "peak_lr": 1e-4}])
    return model, partial(trainer._train_epoch, optimiser, 0)


def theirs(name, bags):
    from torchmil import models

    embed = torch.nn.Sequential(torch.nn.Linear(WIDTH, 500), torch.nn.ReLU())
    model = {
        "abmil": partial(models.ABMIL, feat_ext=embed),
        "dsmil": partial(models.DSMIL, nonlinear_q=True),
        "transmil": partial(models.TransMIL, n_heads=8, n_landmarks=256, dropout=0.1),
    }[name]((WIDTH,))
    optimiser = torch.optim.Adam(model.parameters(), 1e-4)

    def epoch():
        for number, bag in enumerate(bags):
            optimiser.zero_grad()
            _, losses = model.compute_loss(torch.tensor([number % 2]), bag[None])
            sum(losses.values()).backward()
            optimiser.step()

    return model, epoch


def measure(side, name, slides: int, tiles: int) -> tuple[int, float]:
    torch.manual_seed(0)
    model, epoch = side(name, [torch.randn(tiles, WIDTH) for _ in range(slides)])
    seconds = []
    for _ in range(2 if name == "transmil" else 6):
        started = time.perf_counter()
        epoch()
        seconds.append(time.perf_counter() - started)
    return sum(p.numel() for p in model.parameters()), min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("--slides", type=int, default=8)
    parser.add_argument("--tiles", type=int, default=2000)
    parser.add_argument("--theirs", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.theirs:
        print(json.dumps(measure(theirs, args.theirs, args.slides, args.tiles)))
        return
    for name in NAMES:
        size, seconds = measure(ours, name, args.slides, args.tiles)
        command = [args.python, *sys.argv, "--theirs", name]
        their_size, their_seconds = json.loads(subprocess.check_output(command))
        print(
            f"{name}: {seconds:.3f} s with {size:,} parameters; torchmil {their_seconds:.3f} s "
            f"with {their_size:,}; ratio {seconds / their_seconds:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
