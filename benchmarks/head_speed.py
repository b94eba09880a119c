"""Time of each model's head on one large bag, against one 64-wide projection of the same bag."""

import argparse
import statistics
import timeit
from functools import partial

import torch

import pgcidl
from pgcidl.models.registry import MODELS


def median_seconds(job) -> float:
    job()
    return statistics.median(timeit.repeat(job, number=1, repeat=9))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiles", type=int, default=20_000)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(2)

    # Noise has no clusters, so k-means runs to its limit of iterations: the worst case.
    bag = torch.randn(args.tiles, args.width, device=args.device)
    cells = torch.stack(torch.unravel_index(torch.arange(args.tiles), (args.tiles, 400)), 1)
    cells = cells.to(args.device)
    projection = torch.randn(args.width, 64, device=args.device)
    reference = median_seconds(lambda: (bag @ projection).sum().item())
    print(f"{args.tiles} × {args.width} on {args.device}; one projection takes {reference:.4f} s")
    for name in MODELS:
        model = pgcidl.create_model(name, args.width, 2).to(args.device).eval()
        seconds = median_seconds(partial(lambda model: model(bag, cells).logits.tolist(), model))
        print(f"{name:<14} {seconds:.4f} s, {seconds / reference:.1f} projections")


if __name__ == "__main__":
    main()
