"""Three real processes on the loopback interface. Run as a script, this file forks them."""

import gc
import os
import signal
import subprocess
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import support
import torch
from glands import picture_of, token_spec
from support import LESION, SIDE, scene, tiny_spec, write_slide

from pgcidl._errors import PgcidlError, SlideError
from pgcidl.compute.distributed import DistributedWorker, release, serve
from pgcidl.compute.runtime import running_on
from pgcidl.compute.two_pass import View
from pgcidl.compute.worker import Worker
from pgcidl.encoders.cells import cell_layout
from pgcidl.encoders.encoder import load_pretrained
from pgcidl.encoders.registry import PRESETS, module_spec
from pgcidl.features.extractor import Extractor
from pgcidl.settings import ComputeSettings
from pgcidl.slides.stream import Tiles

VIEW = View(seed=1, augment=True)


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
def test_three_ranks_compute_what_one_does_and_all_hear_of_errors(tmp_path):
    write_slide(tmp_path / "whole.tiff", scene(0, LESION))
    write_slide(tmp_path / "round.tiff", picture_of(17))
    support.damage_tiles(write_slide(tmp_path / "damaged.tiff", scene(0)), 0, slice(10, None))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, __file__, tmp_path]
    subprocess.run(command, env=environment, check=True, timeout=240)
    printed = [(tmp_path / f"{rank}.txt").read_text().splitlines() for rank in range(3)]
    stopped = "Another process of this job has stopped. Run the same command again to go on."
    heard = ["PgcidlError('no labels')", "{'slides': 2}", stopped]
    assert printed == [["done"], heard, heard]


def both_passes(worker, encoder, tiles):
    encoder.zero_grad()
    done = []
    features = worker.encode(encoder, tiles, VIEW, done.append)
    assert sum(done) == pytest.approx(len(tiles))
    for _ in range(2):  # gradients accumulate, as over the slides of one step
        worker.backpropagate(encoder, tiles, VIEW, features)
    return features, [parameter.grad for parameter in encoder.trainable()]


def assert_same_cells(worker, tiles, folder):
    encoder = load_pretrained(token_spec(), SIDE)
    settings = ComputeSettings(device="cpu", workers=1, cache=folder, precision="float32")
    # With blocks of 13, the last exchange has two tiles for three ranks.
    with running_on(settings) as alone, mock.patch("pgcidl.compute.cell_coder._BLOCK_TILES", 13):
        (found,), (wanted,) = (
            Extractor(encoder, runtime).encode([tiles], runtime, layout=cell_layout(encoder))
            for runtime in (replace(alone, worker=worker), alone)
        )
    np.testing.assert_allclose(found.features, wanted.features, atol=1e-6)
    np.testing.assert_array_equal(found.cells.paleness, wanted.cells.paleness)
    rows = np.eye(encoder.width, dtype=np.float32)
    planes = [each.cells.evidence(each.features, rows) for each in (found, wanted)]
    np.testing.assert_allclose(*planes, atol=0.05 * planes[1].std((2, 3)).max())


def rank_zero(folder):
    release(PgcidlError("no labels"))  # before any worker exists

    worker, encoder = DistributedWorker(1), load_pretrained(tiny_spec(), SIDE)
    coords = SIDE * np.array([(x, y) for y in range(8) for x in range(10)])
    tiles = Tiles(folder / "whole.tiff", SIDE, SIDE, True, coords)
    damaged = replace(tiles, path=folder / "damaged.tiff")
    with pytest.raises(PgcidlError, match="A module cannot be sent"):
        worker.encode(load_pretrained(module_spec(encoder.network), SIDE), tiles)
    Worker(1).encode(encoder, damaged[:27])  # rank 0's own share is sound
    with pytest.raises(SlideError):
        worker.encode(encoder, damaged)
    with pytest.raises(SlideError):
        worker.backpropagate(encoder, damaged, VIEW, torch.ones(80, encoder.width))
    for part in (tiles, tiles[22:24]):  # two tiles leave one rank with none
        found, wanted = (both_passes(each, encoder, part) for each in (worker, Worker(1)))
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
        encoder.network[0].weight.data *= 2
        encoder.network[0].bias.requires_grad_(False)
        worker.weights_changed()
    assert_same_cells(worker, replace(tiles, path=folder / "round.tiff"), folder)
    release({"slides": 2})

    with pytest.raises(ZeroDivisionError):
        worker.encode(encoder, tiles, advance=lambda done: 1 / 0)
    release("never sent")
    print("done")


def other_rank():
    try:
        while True:
            print(repr(serve(torch.device("cpu"), 1)))
    except PgcidlError as error:
        print(error)


def run_rank(rank, folder):
    # As a caller with a group of its own. The tests under torchrun have pgcidl make the first one.
    store = (folder / "store").as_uri()
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=3)
    signal.alarm(120)  # a rank that is out of step would wait for days
    with (folder / f"{rank}.txt").open("w") as file, redirect_stdout(file):
        other_rank() if rank else rank_zero(folder)


if __name__ == "__main__":
    PRESETS["tiny"] = tiny_spec()
    PRESETS["tiny-tokens"] = token_spec()
    torch.set_num_threads(1)
    gc.freeze()  # spares seconds of collecting at exit
    torch.multiprocessing.start_processes(run_rank, (Path(sys.argv[1]),), 3, start_method="fork")
