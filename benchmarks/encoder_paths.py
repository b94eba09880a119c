"""Tiles a second of an encoder on one core, with each part of its fast path left out in turn.

The ways take turns, and each keeps its best round. `torch.compile` needs a C++ compiler.
"""

import argparse
import time
from contextlib import ExitStack
from unittest.mock import patch

import torch
from torch._inductor import config

from pgcidl.compute.hardware import reuse_freed_memory
from pgcidl.compute.precision import drawn_tiles
from pgcidl.encoders.encoder import load_pretrained
from pgcidl.encoders.inference import for_inference
from pgcidl.encoders.registry import DEFAULT_ENCODER, find_encoder

KERNELS, PACKED = "pgcidl.encoders.cpu_kernels.", "pgcidl.encoders.inference."
PLAIN = {KERNELS + "with_cpu_kernels": lambda network: network}
# Whether each way packs the layers, and the private names that it replaces.
WAYS = {
    "timm's network": (False, PLAIN),
    "our kernels alone, as in training": (False, {}),
    "the whole fast path": (True, {}),
    "no packed weights": (True, {PACKED + "is_plain_linear": lambda layer: False}),
    "no fused GELU": (True, {PACKED + "_fuse_gelu": lambda layer: None}),
    "no fixed windows": (True, {PACKED + "_has_whole_windows": lambda block: False}),
    "no transposed softmax": (True, {KERNELS + "_Softmax": torch.nn.Softmax}),
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoder", default=DEFAULT_ENCODER)
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=8)
    args, networks = parser.parse_args(), {}
    spec, dtype = find_encoder(args.encoder), getattr(torch, args.precision)
    torch.set_num_threads(1)
    reuse_freed_memory()
    for name, (is_packed, replaced) in WAYS.items():
        with ExitStack() as stack:
            for private, value in replaced.items():
                stack.enter_context(patch(private, value))
            encoder = load_pretrained(spec, spec.tiling.tile_px)
            networks[name] = for_inference(encoder.network, dtype) if is_packed else encoder.network
    tiles = drawn_tiles(encoder.tile_px).repeat(3, 0)[: encoder.batch_size]
    pixels = (encoder.pixels(tiles) - encoder.mean) / encoder.std
    wanted, config.freezing = networks["timm's network"](pixels), True
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        networks["torch.compile"], started = torch.compile(networks["timm's network"]), time.time()
        networks["torch.compile"](pixels)
        print(f"Compiling took {time.time() - started:.0f} s.")
        rates, cosines = dict.fromkeys(networks, 0.0), {}
        for name, network in list(networks.items()) * args.rounds:
            started = time.perf_counter()
            found = network(pixels)
            rates[name] = max(rates[name], len(tiles) / (time.perf_counter() - started))
            cosines[name] = torch.cosine_similarity(found.float(), wanted).mean()
    for name, rate in rates.items():
        print(f"{name:<36} {rate:5.1f} tiles a second, cosine {cosines[name]:.4f}")


if __name__ == "__main__":
    main()
