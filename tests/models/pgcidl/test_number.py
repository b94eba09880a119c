import numpy as np
import pytest
import torch
from scipy.linalg import fractional_matrix_power

from pgcidl.models.contract import squared_errors
from pgcidl.models.pgcidl.number import fit_ridge, partial_whitening


@pytest.mark.parametrize("tiles", [1, 3, 60])
def test_partial_whitening_is_scipys_inverse_root_even_with_fewer_tiles_than_features(tiles):
    features = torch.randn(2 * tiles, 8) @ torch.randn(8, 8)
    moment = np.einsum("ni,nj->ij", features.double(), features.double()) / len(features)
    wanted = fractional_matrix_power(np.eye(8) + moment / 2, -0.5).real
    found = partial_whitening(torch.from_numpy(moment))
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_the_out_of_fold_errors_are_as_large_as_those_on_new_inputs():
    inputs = torch.randn(1100, 60).double()
    labels = inputs[:, :20].sum(1) / 4 + torch.randn(1100) / 2
    ridge = fit_ridge(inputs[:100], labels[:100], torch.arange(100) % 10, squared_errors)
    errors = inputs @ ridge.weight + ridge.bias - labels
    out_of_fold = float((ridge.out_of_fold - labels[:100]).std())
    assert out_of_fold == pytest.approx(float(errors[100:].std()), rel=0.25)
    assert out_of_fold > 1.5 * errors[:100].std()
