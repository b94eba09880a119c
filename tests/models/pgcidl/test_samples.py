import numpy as np
import pytest
import torch
from models.pgcidl.planted import AXES, GRID, WIDTH, dense_kernel, random_slide
from scipy.special import logsumexp

from pgcidl.models.bag import Bag
from pgcidl.models.pgcidl.samples import Sampler, tiles_per_slide


def sample_tiles(bags, count, smooths, rows):
    sizes = [bag.tiles for bag in bags]
    return Sampler(sizes, count, WIDTH, np.random.default_rng(0)).draw(bags, rows, smooths)


def test_small_bags_are_kept_whole_so_that_their_soft_maximum_is_exact():
    bags = [Bag(torch.randn(tiles, WIDTH)) for tiles in (1, 64, 7)]
    sample = sample_tiles(bags, 64, False, None)
    wanted = [logsumexp(bag.features, axis=0, b=1 / bag.tiles) for bag in bags]
    np.testing.assert_allclose(sample.pooled(sample.vectors), wanted, atol=1e-5)


def test_a_large_bags_weighted_sums_are_close_to_those_of_all_its_tiles():
    features = torch.randn(5000, WIDTH)
    features[:4] += 5 * AXES[0]
    rows = 2 * AXES[:2]
    draws = 50
    sample = sample_tiles([Bag(features)] * draws, 192, False, rows)
    assert sample.slides.bincount().tolist() == [192] * draws
    np.testing.assert_allclose(sample.slides.bincount(sample.weights), 1, atol=1e-5)
    wanted = logsumexp(features @ rows.T, axis=0, b=1 / 5000)
    errors = sample.pooled(sample.vectors @ rows.T).numpy() - wanted
    assert abs(errors).max() < 0.4
    assert abs(errors.mean(0)).max() < 0.05
    np.testing.assert_allclose(sample.weights @ sample.vectors / draws, features.mean(0), atol=1e-5)


def test_the_soft_maximum_has_the_gradient_of_logsumexp():
    sample = sample_tiles([Bag(torch.randn(tiles, WIDTH)) for tiles in (3, 200)], 20, False, AXES)
    values = torch.randn(23, 2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(sample.pooled, values)


def test_the_second_moment_is_that_of_all_tiles_though_unusual_ones_are_favoured():
    features = torch.randn(3000, WIDTH)
    features[:30] *= 6
    sample = sample_tiles([Bag(features)] * 100, 128, False, None)
    np.testing.assert_allclose(sample.second_moment(), features.T @ features / 3000, atol=0.06)


@pytest.mark.parametrize("rows", [AXES[:1], None])
def test_the_few_tiles_that_decide_a_slide_are_always_kept(rows):
    features = torch.randn(5000, WIDTH)
    features[:4, 0] = 10
    sample = sample_tiles([Bag(features)] * 20, 32, False, rows)
    assert sample.slides[sample.vectors[:, 0] == 10].bincount().tolist() == [4] * 20


@pytest.mark.parametrize("count", [16, 200])
def test_smoothed_samples_are_standardised_and_smoothed_within_the_whole_slide(count):
    features, cells = random_slide(0, 200)
    mean = torch.randn(WIDTH)
    std = torch.rand(WIDTH) + 0.5
    sample = sample_tiles([Bag(features, cells, (mean, std))], count, True, AXES[:1])
    smoothed = dense_kernel(cells) @ ((features - mean) / std).numpy()
    smoothed /= dense_kernel(GRID).sum(1).max()
    np.testing.assert_allclose(sample.weights @ sample.vectors, smoothed.mean(0), atol=1e-5)
    wanted = smoothed if count == 200 else smoothed[np.argsort(-smoothed[:, 0])[:4]]
    np.testing.assert_allclose(sample.vectors[: len(wanted)], wanted, atol=1e-5)


def test_a_larger_cohort_gets_fewer_tiles_a_slide_but_always_some():
    small, large, huge = (tiles_per_slide([5000] * slides, 1000) for slides in (100, 3000, 10**6))
    assert small > large > huge > 0
    assert 3000 * large * 1000 * 4 < 2**30


def test_a_few_larger_bags_among_small_ones_are_kept_whole():
    assert tiles_per_slide([40] * 100 + [900], 1000) == 900
