import threading

import numpy as np
import pytest
import torch
from glands import picture_of, token_spec
from support import LESION, SIDE, damage_first_level, scene, tiny_spec, write_slide

from pgcidl._console import quietly
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._units import Tiling
from pgcidl.compute.pipeline import Pipeline
from pgcidl.encoders.cells import cell_layout, cell_vectors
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
    np.testing.assert_allclose(first.features, wanted(encoder, 0, slides[0]), atol=1e-6)
    np.testing.assert_allclose(last.features, wanted(encoder, 3, slides[3]), atol=1e-6)
    assert sum(done) == 102


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_cells_change_no_feature_and_do_not_depend_on_the_threads(slides, monkeypatch, precision):
    monkeypatch.setattr(Encoder, "batch_size", 5)
    monkeypatch.setattr("pgcidl.compute.cell_coder._BLOCK_TILES", 18)
    encoder = load_pretrained(token_spec(), SIDE)
    tiles = slides[0]
    image = picture_of(17)  # its lesion cuts through tiles
    write_slide(tiles.path, image)
    pipelines = [Pipeline(encoder, [CPU], precision, workers) for workers in (1, 3)]
    (plain,) = pipelines[0].encode([tiles], quietly)
    (one,), (three,) = (p.encode([tiles], quietly, cell_layout(encoder)) for p in pipelines)
    np.testing.assert_array_equal(one.features, plain.features)
    np.testing.assert_equal(vars(one.cells), vars(three.cells))
    assert len(one.cells.directions) == 3

    pixels = np.stack([image[y : y + SIDE, x : x + SIDE] for x, y in tiles.coords])
    cells = cell_vectors(encoder, encoder.pixels(pixels)).detach()
    found = one.cells.evidence(one.features, np.eye(encoder.width, dtype=np.float32))
    share = 0.05 if precision == "float32" else 0.2
    np.testing.assert_allclose(found, cells, atol=share * float(cells.std((2, 3)).max()))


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
    (encoded,) = pipeline.encode(slides[:1], quietly)
    np.testing.assert_allclose(encoded.features, expected, atol=1e-6)
    assert [size for size in sizes if size > 1][:3] == [5, 2, 2]
    assert sizes.count(5) == 1
    room[0] = 0
    with pytest.raises(PgcidlError, match="no room for even one tile"):
        list(pipeline.encode(slides, quietly))
