import numpy as np
import torch

from pgcidl.models.pgcidl.hospitals import site_directions


def site_covariance(*arguments):
    directions = site_directions(*arguments)
    return directions.T @ directions


def test_sites_are_compared_within_a_class_and_unknown_ones_are_left_out():
    means = torch.tensor([[1.0, 0], [3, 0], [6, 0], [0, 9], [50, 50]])
    found = site_covariance(means, [0, 0, 0, 1, 1], ["a", "a", "b", "c", ""])
    # The centres 2 and 6 weigh √2 and 1. A slide varies by 2 about its site's centre.
    between = 16 * 2**0.5 / (2**0.5 + 1)
    by_chance = 2 * (2**-0.5 + 1 + 1)
    np.testing.assert_allclose(
        found, [[(between - by_chance) / (2**0.5 + 2), 0], [0, 0]], atol=1e-12
    )


def test_what_chance_explains_is_not_taken_for_a_site():
    sites = [str(number // 2) for number in range(2000)]
    found = site_covariance(torch.randn(2000, 1), [0] * 2000, sites)
    assert found < 0.05  # the sites' means vary by 0.5


def test_without_known_sites_nothing_differs():
    assert not site_covariance(torch.randn(4, 3), [0, 0, 1, 1], [""] * 4).any()
