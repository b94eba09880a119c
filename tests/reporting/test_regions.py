import numpy as np
import shapely
from hypothesis import given
from hypothesis import strategies as st

from pgcidl.reporting.regions import _merged


@given(seed=st.integers(0, 10**6), step=st.sampled_from([1, 3, 6]))
def test_merged_tiles_are_their_union_whether_or_not_they_overlap(seed, step):
    corners = np.random.default_rng(seed).integers(60 // step, size=(70, 2)) * step
    merged = _merged(corners, 6)
    assert merged.is_valid
    assert merged.equals(shapely.union_all(shapely.box(*corners.T, *(corners + 6).T)))
