import pytest

from pgcidl import PgcidlError
from pgcidl._console import Warnings
from pgcidl.dataset.folds import Fold
from pgcidl.dataset.leaks import check_copies

CONTENTS = {"a": "same", "b": "same", "c": "other"}


@pytest.mark.parametrize(
    "fold", [Fold("0", ("a",), ("c",), ("b",)), Fold("0", ("a",), ("b",), ("c",))]
)
def test_copies_on_two_sides_of_a_split_are_refused(fold):
    with pytest.raises(PgcidlError, match=r"two sides of a split.*a = b"):
        check_copies(CONTENTS, [fold], Warnings())


@pytest.mark.parametrize(
    "fold",
    [Fold("0", ("c",), (), ("a", "b")), Fold("0", ("a",), ("b",), ("c",), val_is_borrowed=True)],
)
def test_copies_on_one_side_or_in_borrowed_validation_slides_give_a_warning(fold):
    check_copies(CONTENTS, [fold], warnings := Warnings())
    assert warnings == ["Identical slides count twice: a = b."]
