import contextlib
import os

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from other_tools import MPP, SIDE_PX, WRITERS, clam, save_tensor, stamp, trident, write_h5

from pgcidl._errors import SlideError
from pgcidl.features.bags import BagFile

CELLS = np.array([(x, y) for x in range(4) for y in range(3)])
CORNERS = CELLS * SIDE_PX + (70, 9)
FEATURES = np.random.default_rng(0).integers(-9, 9, (12, 5)).astype(np.float32)


@pytest.mark.parametrize("write", WRITERS)
def test_each_tools_positions_become_corners_in_pixels(tmp_path, write):
    file = BagFile.checked(write(tmp_path, "a", FEATURES, CORNERS), MPP)
    bag = file.read()
    assert (file.tool, file.header.geometry.side_px) == (write.__name__, SIDE_PX)
    for found, wanted in ((bag.features, FEATURES), (bag.coords, CORNERS), (bag.cells, CELLS)):
        np.testing.assert_array_equal(found, wanted)


def test_overlapping_tiles_keep_their_size_and_are_still_neighbours(tmp_path):
    file = BagFile.checked(clam(tmp_path, "a", FEATURES, CELLS * 8), None)
    assert file.header.geometry.side_px == SIDE_PX
    np.testing.assert_array_equal(file.read().cells, CELLS)


def test_a_size_that_nothing_states_is_the_step_between_tiles(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"features": FEATURES, "coords": CELLS * 512})
    geometry = BagFile.checked(path, None).header.geometry
    assert (geometry.side_px, geometry.mpp) == (512, None)


def test_stamps_older_generations(tmp_path):
    second = stamp(tmp_path, "a", FEATURES, CORNERS, size_key="tile_size")
    np.testing.assert_array_equal(BagFile.checked(second, MPP).read().coords, CORNERS)
    historic = write_h5(tmp_path / "b.h5", {"feats": FEATURES, "coords": CELLS * 224})
    np.testing.assert_array_equal(BagFile.checked(historic, 0.25).read().coords, CELLS * 1024)
    unknown = write_h5(tmp_path / "c.h5", {"feats": FEATURES, "coords": CELLS * 100})
    assert BagFile.checked(unknown, 0.25).read().coords is None


@pytest.mark.parametrize("is_from_jpeg", [False, True])
def test_stamp_1_stores_either_x_or_y_first(tmp_path, is_from_jpeg):
    cells = np.array([(x, y) for y in range(2) for x in range(y, 7)][:12])
    stored = cells[:, ::-1] if is_from_jpeg else cells
    datasets = {"feats": FEATURES, "coords": stored * 224, "augmented": np.zeros(12, bool)}
    bag = BagFile.checked(write_h5(tmp_path / "a.h5", datasets), 0.25).read()
    np.testing.assert_array_equal(bag.coords, cells * 1024)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    "array", [FEATURES, FEATURES.astype("f2"), FEATURES.astype(">f8"), np.asfortranarray(FEATURES)]
)
def test_a_numpy_array_in_a_tensor_file_is_read(tmp_path, array, is_zip):
    allowed = torch.serialization.get_safe_globals()
    torch.save(array, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    bag = BagFile.checked(tmp_path / "a.pt", None).read()
    np.testing.assert_array_equal(bag.features, FEATURES)
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


def test_tridents_array_gets_its_positions_from_the_patches_file(tmp_path):
    path = save_tensor(trident(tmp_path, "a", FEATURES, CORNERS).with_suffix(".pt"), FEATURES)
    file = BagFile.checked(path, None)
    assert (file.tool, file.header.geometry.side_px) == ("trident", SIDE_PX)
    np.testing.assert_array_equal(file.read().coords, CORNERS)


def test_arrays_and_tensors_may_be_mixed(tmp_path):
    content = {"features": torch.tensor(FEATURES), "coords": CORNERS, "mpp": np.float64(0.5)}
    bag = BagFile.checked(save_tensor(tmp_path / "a.pt", content), None).read()
    np.testing.assert_array_equal(bag.coords, CORNERS)


@pytest.mark.parametrize(
    ("array", "message"),
    [(FEATURES[:0], "an empty bag"), (FEATURES.astype(object), "no tensor of features")],
)
def test_an_unfit_array_is_named(tmp_path, array, message):
    with pytest.raises(SlideError, match=message):
        BagFile.checked(save_tensor(tmp_path / "a.pt", array), None)


def test_micrometres_do_not_pass_for_pixels(tmp_path):
    file = BagFile.checked(stamp(tmp_path, "a", FEATURES, CELLS * SIDE_PX), None)
    assert file.header.geometry.in_microns
    np.testing.assert_array_equal(file.read().coords, CELLS * SIDE_PX * MPP)


@pytest.mark.parametrize(
    ("datasets", "message"),
    [
        ({"features": FEATURES * np.nan}, "not finite"),
        ({"features": FEATURES.astype(float) * 1e300}, "not finite"),
        ({"features": FEATURES, "coords": CORNERS[1:]}, r"12 tiles, but coords of shape \(11, 2\)"),
        ({"features": FEATURES[:3], "coords": [(0, 0), (9e7, 0), (32, 0)]}, r"\(90000000, 0\)"),
        ({"features": FEATURES[:3], "coords": [(0, 0), (0, -5e6), (32, 0)]}, r"\(0, -5000000\)"),
        ({"features": FEATURES, "coords": [*CORNERS[1:], (10**6, 10**6)]}, r"\(1000000, 1000000"),
        ({"features": np.ones((4, 40_000), "f2")}, "40,000 values for each of 4.*transposed"),
        ({"features": FEATURES[:0]}, "an empty bag"),
        ({"features": np.stack([FEATURES] * 2)}, "a row of numbers for each tile"),
        ({"coords": CORNERS}, "no dataset named features"),
        ({"features": h5py.ExternalLink("other.h5", "features")}, "not a feature file"),
    ],
)
def test_an_unfit_bag_is_named_with_the_cause(tmp_path, datasets, message):
    write_h5(tmp_path / "other.h5", {"features": FEATURES})
    with pytest.raises(SlideError, match=rf"a\.h5.*{message}"):
        BagFile.checked(write_h5(tmp_path / "a.h5", datasets), None)


@pytest.mark.parametrize("shape", [(10**7, 8), (10**6, 10**6)])
def test_a_small_file_that_claims_a_huge_bag_is_refused_before_allocating(tmp_path, shape):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("features", shape, "f4", chunks=(8, 8))
    save_tensor(tmp_path / "a.pt", torch.zeros(1, dtype=torch.half).expand(shape))
    for name in ("a.h5", "a.pt"):
        with pytest.raises(SlideError, match="over the limit"):
            BagFile.checked(tmp_path / name, None)


def test_a_pickle_never_runs(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for content in (MakesAFolder(), np.array([MakesAFolder()]), [FEATURES, MakesAFolder()]):
        with pytest.raises(SlideError, match="could run code"):
            BagFile.checked(save_tensor(tmp_path / "a.pt", content), None)
    np.savez(tmp_path / "b.index.npz", np.array([MakesAFolder()]))
    with pytest.raises(SlideError, match="not a feature file"):
        BagFile.checked(save_tensor(tmp_path / "b.pt", torch.tensor(FEATURES)), None)
    assert not (tmp_path / "ran").exists()


def check_usable_or_refused(path):
    with contextlib.suppress(SlideError):
        bag = BagFile.checked(path, MPP).read()
        assert bag.features.ndim == 2
        assert np.isfinite(bag.features).all()
        assert bag.coords is None or bag.coords.shape == bag.cells.shape == (len(bag.features), 2)


ANY_ARRAY = arrays.arrays(
    st.sampled_from(["f2", "f4", "f8", "i8", "u1", "?", "S2", "c8"]),
    st.sampled_from([(), (0,), (3,), (1, 2), (3, 2), (3, 2), (3, 2), (1, 3, 2), (3, 0)]),
)
ANY_ATTRIBUTES = st.dictionaries(
    st.sampled_from(
        [
            *("tile_size_um", "tile_size", "unit", "extractor", "patch_size", "downsample"),
            *("patch_size_level0", "level0_width", "level0_height", "encoder"),
        ]
    ),
    st.sampled_from([0, -1, 224, 1e-9, np.inf, np.nan, "um", np.bytes_(b"\xff"), (1, 2), ()]),
    max_size=3,
)


@given(
    st.sampled_from(["features", "feats"]),
    st.just(FEATURES[:3]) | ANY_ARRAY,
    ANY_ARRAY,
    ANY_ATTRIBUTES,
)
def test_any_arrays_give_a_bag_or_a_clear_error(tmp_path_factory, key, features, coords, stated):
    path = tmp_path_factory.mktemp("any") / "a.h5"
    everywhere = dict.fromkeys(("/", key, "coords"), stated)
    check_usable_or_refused(write_h5(path, {key: features, "coords": coords}, everywhere))


@given(st.sampled_from(WRITERS), st.floats(0, 1), st.integers(0, 2))
def test_any_cut_gives_a_bag_or_a_clear_error(tmp_path_factory, write, share, which):
    path = write(tmp_path_factory.mktemp("cut"), "a", FEATURES, CORNERS)
    victim = (sorted(path.parent.iterdir()) * 3)[which]
    victim.write_bytes(victim.read_bytes()[: int(share * victim.stat().st_size)])
    check_usable_or_refused(path)
