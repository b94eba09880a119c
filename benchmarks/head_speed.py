"""Time and memory of a model's head as the bag grows, beside one 64-wide projection of it."""

import argparse
import statistics
import timeit
from functools import partial

import torch

import pgcidl


def median_seconds(job) -> float:
    job()
    return statistics.median(timeit.repeat(job, number=1, repeat=5))


def peak_megabytes(job) -> float:
    """Of the tensors that `job` makes."""
    with torch.profiler.profile(profile_memory=True) as profile:
        job()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return float(torch.tensor([e.self_cpu_memory_usage for e in events]).cumsum(0).max()) / 1e6


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiles", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--width", type=int, default=768)
    models = ["pgcidl", "pgcidl-paper", "abmil"]
    parser.add_argument("--models", nargs="+", default=models)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(2)
    for tiles in args.tiles:
        # Noise has no clusters, so k-means runs to its limit of iterations: the worst case.
        bag = torch.randn(tiles, args.width)
        cells = torch.stack(torch.unravel_index(torch.arange(tiles), (tiles, 400)), 1)
        reference = median_seconds(partial(torch.matmul, bag, torch.randn(args.width, 64)))
        print(f"{tiles} × {args.width}; one projection takes {reference:.4f} s")
        for name in args.models:
            job = partial(pgcidl.create_model(name, args.width, 2).eval(), bag, cells)
            seconds, memory = median_seconds(job), peak_megabytes(job)
            print(f"  {name:<14} {seconds:.4f} s, {seconds / reference:.1f}×, {memory:.0f} MB")


if __name__ == "__main__":
    main()
