import numpy as np
import pytest
import torch
from scipy.linalg import fractional_matrix_power

from pgcidl.models.pgcidl.whitening import partial_whitening, second_moment


@pytest.mark.parametrize("tiles", [1, 3, 60])
def test_partial_whitening_is_scipys_inverse_root_even_with_fewer_tiles_than_features(tiles):
    features = torch.randn(2 * tiles, 8) @ torch.randn(8, 8)
    moment = np.einsum("ni,nj->ij", features.double(), features.double()) / len(features)
    wanted = fractional_matrix_power(np.eye(8) + moment / 2, -0.5).real
    found = partial_whitening(second_moment(features.split(tiles)))
    np.testing.assert_allclose(found, wanted, atol=1e-5)
