import numpy as np
import torch
from scipy.optimize import minimize, rosen

from pgcidl.models.minimising import minimised


def test_it_follows_rosenbrocks_valley_to_scipys_minimum():
    def cost(values):
        return (100 * (values[1:] - values[:-1] ** 2) ** 2 + (1 - values[:-1]) ** 2).sum()

    start = np.array([-1.2, 1.0, 0.5])
    found = minimised(cost, torch.tensor(start), steps=300, tolerance=1e-14)
    np.testing.assert_allclose(found, minimize(rosen, start).x, atol=1e-4)


def test_each_of_many_problems_reaches_its_own_minimum_whatever_their_scales():
    matrices = torch.randn(3, 4, 30, 6).double() * torch.logspace(-2, 2, 4)[:, None, None]
    targets = torch.randn(3, 4, 30, 1).double()

    def cost(values):
        return (matrices @ values - targets).square().sum((2, 3))

    found = minimised(cost, torch.zeros(3, 4, 6, 1).double(), tolerance=1e-12)
    wanted = torch.linalg.lstsq(matrices, targets).solution
    np.testing.assert_allclose(matrices @ found, matrices @ wanted, atol=1e-4)


def test_a_step_to_where_the_cost_is_undefined_is_shortened():
    found = minimised(lambda values: (9 * values - values.log()).sum(), torch.full((1,), 0.5))
    np.testing.assert_allclose(found, 1 / 9, atol=1e-3)
