import numpy as np
import pytest
from support import write_table

from pgcidl import PgcidlError
from pgcidl.dataset.groups import band_limits, read_groups
from pgcidl.dataset.tables.columns import ColumnSpec
from pgcidl.settings import EvaluateSettings


def sizes(folder, values, column="x", by=None):
    """Each group's number of slides, in the groups' order."""
    rows = [{"slide_id": f"s{n}", column: value} for n, value in enumerate(values)]
    table = write_table(folder / "table.csv", rows)
    settings = EvaluateSettings.of(folder="", labels=table, by=by or column)
    (members,) = read_groups(settings, ColumnSpec(), [row["slide_id"] for row in rows]).values()
    return [(name, len(slides)) for name, slides in members.items()]


def test_spellings_are_merged_and_missing_values_are_in_no_group(tmp_path):
    values = ["T10", "t2", "T2", "T2", "", "NA", "[Not Available]"]
    assert sizes(tmp_path, values) == [("T2", 3), ("T10", 1), ("", 3)]


def test_codes_stay_categories(tmp_path):
    assert sizes(tmp_path, [3, 1, "1.0", 2] * 9) == [("1", 18), ("2", 9), ("3", 9)]
    assert len(sizes(tmp_path, range(30), column="site")) == 30
    assert len(sizes(tmp_path, [f"{n:02d}" for n in range(30)])) == 30


def test_numbers_are_banded_with_round_limits(tmp_path):
    bands = [("under 50", 19), ("50 to under 70", 20), ("70 or more", 19)]
    assert sizes(tmp_path, range(88, 30, -1)) == bands
    assert sizes(tmp_path, [">89", *(f"{n},5" for n in range(31, 89))]) == [*bands, (">89", 1)]


@pytest.mark.parametrize("scale", [1e-7, 0.3, -1, 1e9])
def test_bands_are_about_equal_in_any_unit(scale):
    values = scale * np.random.default_rng(0).lognormal(size=300)
    limits = band_limits(values)
    assert limits == [float(f"{limit:.2g}") for limit in limits]
    shares = np.bincount(np.searchsorted(limits, values, "right")) / 300
    assert shares == pytest.approx([1 / 3] * 3, abs=0.17)


def test_many_equal_numbers_leave_no_band_empty():
    assert band_limits(np.r_[np.zeros(80), np.arange(1, 21)]) == [5]


def test_columns_that_cannot_be_used_are_refused(tmp_path):
    with pytest.raises(PgcidlError, match=r"101 different values.*limit for categories is 100"):
        sizes(tmp_path, [f"n{n}" for n in range(101)])
    with pytest.raises(PgcidlError, match="has no age column"):
        sizes(tmp_path, [1, 2], by="age")
