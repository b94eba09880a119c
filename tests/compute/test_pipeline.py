import threading

import numpy as np
import pytest
import torch
from support import LESION, SIDE, damage_first_level, scene, tiny_spec, write_slide

from pgcidl._console import quietly
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._units import Tiling
from pgcidl.compute.pipeline import Pipeline
from pgcidl.encoders.encoder import Encoder, load_pretrained
from pgcidl.slides.reader import SlideReader
from pgcidl.slides.tiling import tile_slide

CPU = torch.device("cpu")


@pytest.fixture
def encoder(monkeypatch):
    monkeypatch.setattr(Encoder, "batch_size", 5)
    return load_pretrained(tiny_spec(), SIDE)


@pytest.fixture
def slides(tmp_path):
    tiles = []
    for seed, count in enumerate((48, 1, 20, 33)):
        with SlideReader(write_slide(tmp_path / f"{seed}.tiff", scene(seed, LESION))) as reader:
            tiles.append(tile_slide(reader, 1.0, Tiling(SIDE, SIDE)).tiles[:count])
    return tiles


def wanted(encoder, seed, tiles):
    image = scene(seed, LESION)
    return encoder.encode([np.stack([image[y : y + SIDE, x : x + SIDE] for x, y in tiles.coords])])


@pytest.mark.parametrize(("devices", "workers"), [(1, 1), (1, 3), (2, 2)])
def test_each_slide_gets_its_own_rows_and_a_bad_one_only_its_error(
    encoder, slides, devices, workers
):
    damage_first_level(slides[2].path)
    slides[1].path.unlink()
    done, pipeline = [], Pipeline(encoder, [CPU] * devices, "float32", workers)
    first, gone, damaged, last = pipeline.encode(slides, done.append)
    assert isinstance(gone, SlideError)
    assert damaged.status == "corrupt"
    np.testing.assert_allclose(first, wanted(encoder, 0, slides[0]), atol=1e-6)
    np.testing.assert_allclose(last, wanted(encoder, 3, slides[3]), atol=1e-6)
    assert sum(done) == 102


def test_the_next_slide_is_under_way_and_stopping_leaves_nothing_running(encoder, slides):
    before, begun = (threading.active_count(), torch.get_num_threads()), []
    endless = (begun.append(number) or slides[0] for number in range(10**6))
    encoded = Pipeline(encoder, [CPU], "float32", 2).encode(endless, quietly)
    next(encoded)
    encoded.close()
    assert begun == [0, 1]
    assert (threading.active_count(), torch.get_num_threads()) == before


def test_the_batch_shrinks_until_it_fits(encoder, slides):
    expected, room, sizes = wanted(encoder, 0, slides[0]), [2], []

    def run_out(network, inputs):
        sizes.append(len(inputs[0]))
        if sizes[-1] > room[0]:
            raise torch.OutOfMemoryError

    encoder.network.register_forward_pre_hook(run_out)
    pipeline = Pipeline(encoder, [CPU], "float32", 1)
    np.testing.assert_allclose(*pipeline.encode(slides[:1], quietly), expected, atol=1e-6)
    assert [size for size in sizes if size > 1][:3] == [5, 2, 2]
    assert sizes.count(5) == 1
    room[0] = 0
    with pytest.raises(PgcidlError, match="no room for even one tile"):
        list(pipeline.encode(slides, quietly))
