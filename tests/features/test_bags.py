import shutil
from collections import Counter
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from support import probabilities_of, write_table

import pgcidl
from pgcidl._errors import SlideError
from pgcidl.compute.memory import Memory, Scratch
from pgcidl.features import arrays
from pgcidl.features.bags import BagFile

TILES, WIDTH = 30, 400
BAG_BYTES = TILES * (4 * WIDTH + 2 * 16)


@pytest.fixture
def bags(cohort, tmp_path):
    """Half are plain float16 or float32, and half compressed."""
    rng, corners = np.random.default_rng(0), 32 * np.stack(np.divmod(np.arange(TILES), 6), 1)
    (tmp_path / "bags").mkdir()
    for n, row in enumerate(cohort.rows):
        features = rng.normal(size=(TILES, WIDTH)).astype(np.float32 if n % 2 else np.float16)
        with h5py.File(tmp_path / "bags" / f"{row['slide_id']}.h5", "w") as file:
            file["coords"] = corners.astype(np.int32)
            file.create_dataset("features", data=features, compression="gzip" if n < 10 else None)
    return tmp_path / "bags"


@pytest.fixture
def reads(monkeypatch):
    """How often each file's features are read."""
    counts, read = Counter(), arrays.features_in
    monkeypatch.setattr(
        arrays, "features_in", lambda p, *a, **k: counts.update([p.stem]) or read(p, *a, **k)
    )
    return counts


@pytest.mark.parametrize("mapped_from_bytes", [0, 10**9])
def test_bags_within_the_budget_are_read_once_and_the_rest_give_the_same_result(
    train, cohort, bags, reads, tmp_path, monkeypatch, mapped_from_bytes
):
    monkeypatch.setattr("pgcidl.compute.memory.WORTH_MAPPING_BYTES", mapped_from_bytes)

    def run(name, **budget):
        reads.clear()
        out = train(tmp_path / name, bags, cohort.unsplit, encoder=None, folds=2, **budget).out
        return probabilities_of(out), sum(count == 1 for count in reads.values())

    wanted, read_once = run("all")
    assert read_once == 20
    assert run("some", memory_gb=10 * BAG_BYTES / 1e9) == (
        wanted,
        20,
    )  # kept, or read as plain rows
    assert run("none", memory_gb=0) == (wanted, 0)


@pytest.mark.parametrize("trouble", ["full disk", "quota", "no folder"])
def test_a_compressed_bag_is_read_again_if_it_cannot_be_copied(
    bags, reads, tmp_path, monkeypatch, trouble
):
    def over_quota(folder):
        raise OSError("Disk quota exceeded")

    memory = Memory(BAG_BYTES, Scratch(tmp_path / ("absent" if trouble == "no folder" else "")))
    files = [BagFile.checked(bags / "s00.h5", None, memory)]
    usage = over_quota if trouble == "quota" else lambda folder: SimpleNamespace(free=BAG_BYTES)
    monkeypatch.setattr("shutil.disk_usage", usage)
    files.append(BagFile.checked(bags / "s01.h5", None, memory))
    for file in files:
        with h5py.File(file.path) as stored:
            wanted = stored["features"][()]
        np.testing.assert_array_equal(file.read(memory).features, wanted)
    assert reads == {"s00": 1 if trouble == "full disk" else 2, "s01": 2}
    assert [path.name for path in tmp_path.iterdir()] == ["bags"]


def test_a_file_that_was_replaced_is_not_read_by_its_old_layout(bags):
    memory = Memory(BAG_BYTES / 2)
    file = BagFile.checked(bags / "s19.h5", None, memory)
    np.testing.assert_array_equal(file.read(memory).features, file.read().features)
    (bags / "s00.h5").replace(bags / "s19.h5")
    with pytest.raises(SlideError, match="was replaced"):
        file.read(memory)


@pytest.mark.parametrize(("mode", "locking"), [("r", None), ("r", True), ("r+", None)])
def test_a_file_that_the_caller_holds_open_is_read(bags, mode, locking):
    memory = Memory(BAG_BYTES / 2)
    with h5py.File(bags / "s19.h5", mode, locking=locking) as held:
        file = BagFile.checked(bags / "s19.h5", None, memory)
        for found in (file.read(), file.read(memory)):
            np.testing.assert_array_equal(found.features, held["features"])


def test_the_same_slide_in_another_stain_counts_as_replaced(cohort, tmp_path):
    for stain in (None, "reinhard"):
        pgcidl.extract(cohort.test_slides[0], tmp_path / str(stain), encoder="tiny", stain=stain)
    file = BagFile.checked(tmp_path / "None" / "s16.h5", None)
    (tmp_path / "reinhard" / "s16.h5").replace(file.path)
    with pytest.raises(SlideError, match="was replaced"):
        file.read()


def test_inspect_opens_only_the_listed_files(cohort, bags, reads, tmp_path):
    (bags / "s19.h5").write_text("junk")
    found = pgcidl.inspect(bags, write_table(tmp_path / "few.csv", cohort.rows[:4]))
    listed = ["s00", "s01", "s02", "s03"]
    assert [slide["slide_id"] for slide in found["slides"]] == sorted(reads) == listed
    assert found["problems"][0].startswith("Files without a row in the table (16): s04.h5")


def test_inspect_takes_our_own_files_by_their_headers_and_predict_does_not(
    cohort, trained, reads, tmp_path
):
    pgcidl.extract(cohort.test_slides[:2], bags := tmp_path / "bags", encoder="tiny", device="cpu")
    assert [slide["tiles"] for slide in pgcidl.inspect(bags)["slides"]] == [48, 48]
    assert not reads
    with h5py.File(bags / "s16.h5", "r+") as file:
        file["features"][0, 0] = np.nan
    failed = pgcidl.predict(trained, bags, tmp_path / "out", device="cpu", maps="none").failed
    assert "not finite" in failed["s16"]


def test_a_bag_in_use_outlives_a_copy_over_its_file(bags, monkeypatch):
    monkeypatch.setattr("pgcidl.compute.memory.WORTH_MAPPING_BYTES", 0)
    memory = Memory(BAG_BYTES / 2)
    file = BagFile.checked(bags / "s19.h5", None, memory)
    wanted = file.read().features
    in_use = file.read(memory).features
    shutil.copyfile(bags / "s17.h5", file.path)
    np.testing.assert_array_equal(in_use, wanted)
    with pytest.raises(SlideError, match=r"s19\.h5 was replaced"):
        file.read(memory)


@pytest.mark.parametrize("budget", [0, BAG_BYTES / 2])
@pytest.mark.parametrize("cause", ["removed", "replaced"])
def test_a_file_that_is_gone_or_half_written_has_changed(bags, budget, cause):
    memory = Memory(budget)
    file = BagFile.checked(bags / "s19.h5", None, memory)
    file.path.write_bytes(file.path.read_bytes()[:3000])
    if cause == "removed":
        file.path.unlink()
    with pytest.raises(SlideError, match=rf"s19\.h5 was {cause} while") as caught:
        file.read(memory)
    assert caught.value.status == "changed"


@pytest.mark.parametrize("name", ["a.h5", "a.pt"])
def test_a_file_that_is_not_there_is_not_called_cut_off(tmp_path, name):
    with pytest.raises(SlideError, match="No such file"):
        BagFile.checked(tmp_path / name, None)
