import numpy as np
import pytest
from support import messages

from pgcidl import PgcidlError
from pgcidl._notices import Notices
from pgcidl.dataset.folds import Fold
from pgcidl.dataset.leaks import check_copies, near_copies
from pgcidl.models.training_set import BagSummary

CONTENTS = {"a": "same", "b": "same", "c": "other"}


@pytest.mark.parametrize(
    "fold", [Fold("0", ("a",), ("c",), ("b",)), Fold("0", ("a",), ("b",), ("c",))]
)
def test_copies_on_two_sides_of_a_split_are_refused(fold):
    with pytest.raises(PgcidlError, match=r"two sides of a split.*a = b"):
        check_copies(CONTENTS, [fold], Notices())


@pytest.mark.parametrize(
    "fold",
    [Fold("0", ("c",), (), ("a", "b")), Fold("0", ("a",), ("b",), ("c",), val_is_borrowed=True)],
)
def test_copies_on_one_side_or_in_borrowed_validation_slides_give_a_warning(fold):
    check_copies(CONTENTS, [fold], notices := Notices())
    assert messages(notices) == ["Identical slides count twice (1): a = b."]


def bags(count, width, tiles, spread=0.7):
    """Bags of noise about means that differ by `spread`."""
    rng = np.random.default_rng(0)
    means = spread * rng.normal(size=(count, width))
    return {f"s{n}": rng.normal(mean, size=(tiles, width)) for n, mean in enumerate(means)}


def found_in(features):
    return near_copies({name: BagSummary.of(bag) for name, bag in features.items()})


@pytest.mark.parametrize("shape", [(2, 16, 36), (40, 8, 1), (40, 600, 300)])
@pytest.mark.parametrize("spread", [0, 0.7])
def test_reordered_and_rounded_copies_are_certain(shape, spread):
    features = bags(*shape, spread)
    features["half"] = features["s0"].astype(np.float16)
    features["reversed"] = features["s0"][::-1]
    assert found_in(features) == ([["half", "reversed", "s0"]], [])


def test_a_cohort_that_is_there_twice_is_found_whole():
    features = bags(30, 128, 36)
    copies = {f"{name}-again": bag[::-1] for name, bag in features.items()}
    assert found_in(features | copies).certain == sorted([n, f"{n}-again"] for n in features)


@pytest.mark.parametrize("width", [64, 600])
def test_a_rescan_is_suspected(width):
    features = bags(300, width, 60)
    features["rescan"] = np.random.default_rng(1).normal(features["s7"][:42], 0.1)
    assert found_in(features) == ([], [["rescan", "s7"]])


@pytest.mark.parametrize(
    "shape", [(1, 8, 4), (300, 8, 16), (300, 16, 36), (300, 8, 1), (300, 2, 16), (60, 300, 500)]
)
@pytest.mark.parametrize("spread", [0, 0.7])
def test_different_slides_are_no_copies_however_close_their_means(shape, spread):
    assert found_in(bags(*shape, spread)) == ([], [])


def test_uniform_slides_that_differ_by_less_than_rounding_would_are_no_copies():
    uniform = {name: 1000 + bag for name, bag in bags(30, 16, 36, spread=0).items()}
    assert found_in(uniform) == ([], [])
    assert found_in(uniform | {"again": uniform["s0"][::-1]}).certain == [["again", "s0"]]


def test_bags_that_were_each_centred_are_not_certain_copies():
    centred = {name: bag - bag.mean(0) for name, bag in bags(30, 16, 36).items()}
    assert found_in(centred) == ([], [])
