import numpy as np
import pytest
from scipy.spatial.distance import cdist

from pgcidl.runs.layout import VECTORS_FILE, slide_folder
from pgcidl.runs.tissue_types import write_vectors
from pgcidl.viewer.similar import SimilarTiles

TILES = 30


def stored(folder, slides):
    """Random vectors for the slides "0", "1" and so on."""
    vectors = np.random.default_rng(0).normal(size=(slides, TILES, 8)).astype(np.float16)
    for index, of_slide in enumerate(vectors):
        write_vectors(slide_folder(folder, str(index)), of_slide)
    return vectors.astype(float)


def first_five():
    return np.arange(TILES) < 5


@pytest.mark.parametrize("held_bytes", [0, 2000, 10**6])
def test_the_nearest_tile_of_each_of_the_nearest_other_patients(tmp_path, held_bytes):
    vectors = stored(tmp_path, 40)
    similar = SimilarTiles(tmp_path, {str(index): f"p{index // 2}" for index in range(40)})
    similar.load_ahead(held_bytes)
    by_patient = cdist(vectors[0, [3]], vectors.reshape(-1, 8)).reshape(20, 2 * TILES)
    expected = []
    for patient in by_patient.min(1).argsort()[1:13]:
        slide, row = divmod(by_patient[patient].argmin(), TILES)
        expected.append((str(2 * patient + slide), row))
    found = similar.like("0", 3, first_five)
    assert found.tiles == expected
    assert (found.searched_tiles, found.searched_slides) == (38 * TILES, 38)


def test_few_patients_share_the_places_and_damaged_vectors_are_named(tmp_path):
    stored(tmp_path, 6)
    (slide_folder(tmp_path, "3") / VECTORS_FILE).write_bytes(b"")
    write_vectors(slide_folder(tmp_path, "4"), np.ones((TILES, 5)))
    write_vectors(slide_folder(tmp_path, "5"), np.full((TILES, 8), np.nan))
    similar = SimilarTiles(tmp_path, {name: name for name in [*"012345", "no map"]})
    similar.load_ahead(10**6)
    found = similar.like("0", 3, first_five)
    assert sorted(name for name, _ in found.tiles) == ["1"] * 6 + ["2"] * 6
    assert found.damaged == ["3", "4", "5"]


def test_a_lone_slide_gives_its_own_tiles_but_no_neighbours(tmp_path):
    (vectors,) = stored(tmp_path, 1)
    found = SimilarTiles(tmp_path, {"0": "p"}).like("0", 3, first_five)
    rows = 5 + cdist(vectors[[3]], vectors[5:])[0].argsort()[:12]
    assert found.tiles == [("0", row) for row in rows]
    assert found.is_same_patient
