import numpy as np
import pytest

from pgcidl.slides.colour import fit_stain

AMOUNTS = np.random.default_rng(0).gamma(1.5, 0.4, (4, 32, 32, 2))
REFERENCE = [[0.5626, 0.7201, 0.4062], [0.2159, 0.8012, 0.5581]]
OTHER = [[0.70, 0.62, 0.35], [0.30, 0.88, 0.37]]


def stained(stains, strength):
    return np.rint(240 * np.exp(-AMOUNTS * strength @ stains)).astype(np.uint8)


def gap(first, second):
    return np.abs(first.astype(float) - second).mean()


# Reinhard's method knows no stains, so it cannot undo a change in their balance.
@pytest.mark.parametrize(
    ("method", "stains", "strength"), [("macenko", OTHER, [0.6, 1.3]), ("reinhard", REFERENCE, 0.6)]
)
def test_the_same_tissue_from_two_laboratories_comes_out_alike(method, stains, strength):
    first, second = stained(REFERENCE, 1), stained(stains, strength)
    assert gap(*(fit_stain(method, one)(one) for one in (first, second))) < gap(first, second) / 3


def test_macenko_gives_the_reference_stains_at_the_reference_strength():
    slide = stained(OTHER, [0.6, 1.3])
    wanted = stained(REFERENCE, [1.9705, 1.0308] / np.percentile(AMOUNTS, 99, axis=(0, 1, 2)))
    assert gap(fit_stain("macenko", slide)(slide), wanted) < 6


@pytest.mark.parametrize("method", ["macenko", "reinhard"])
def test_glass_stays_and_one_flat_colour_does_no_harm(method):
    glass, flat = (np.full((1, 16, 16, 3), colour, np.uint8) for colour in (243, (200, 90, 160)))
    assert np.array_equal(fit_stain(method, glass)(glass), glass)
    assert np.isfinite(fit_stain(method, flat).matrix).all()


def test_the_noise_of_a_flat_slide_is_not_blown_up():
    noisy = (
        np.random.default_rng(0).integers(-1, 2, (1, 32, 32, 3)) + np.array([200, 90, 160])
    ).astype(np.uint8)
    assert fit_stain("reinhard", noisy)(noisy).std((0, 1, 2)).max() < 6
