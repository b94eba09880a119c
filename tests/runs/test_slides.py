import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from pgcidl import PgcidlError
from pgcidl.runs.run import Run
from pgcidl.runs.slides import SlideRecords, read_tiles, write_tiles


def table_of(tiles):
    rng = np.random.default_rng(0)
    columns = {
        "x": np.arange(tiles) * 12_345_678,
        "y": 0,
        "size": 256,
        "factor": rng.choice(["tumour", "background"], tiles),
        "score": rng.normal(size=tiles) * 10.0 ** rng.integers(-30, 9, tiles),
        'contribution_{a}, "b"': rng.normal(30, 50, tiles) / tiles,
        "contribution_c": 100 / 3 / tiles,  # all rounded the same way
        "agreement": None,
        "score_c": 0.0,
    }
    return pd.DataFrame(columns)


@pytest.mark.parametrize("tiles", [1, 100_000])
def test_seven_digits_keep_each_value_and_each_sum(tmp_path, tiles):
    table = table_of(tiles)
    write_tiles(tmp_path / "tiles.csv", table)
    stored = pd.read_csv(tmp_path / "tiles.csv")
    wanted = table.astype({"agreement": float})
    pd.testing.assert_frame_equal(stored, wanted, rtol=5.1e-7, atol=0)
    sums = [frame.filter(like="contribution").sum() for frame in (stored, table)]
    np.testing.assert_allclose(*sums, rtol=0, atol=2e-5)


def test_a_table_with_all_digits_is_still_read(tmp_path):
    table = table_of(50)
    table.to_csv(tmp_path / "tiles.csv", index=False)
    wanted = table.astype({"agreement": float, "factor": object})
    pd.testing.assert_frame_equal(read_tiles(tmp_path / "tiles.csv", 50), wanted, rtol=1e-12)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda lines: lines[:-1],
        lambda lines: [*lines[:-1], lines[-1].rpartition(",")[0]],
        lambda lines: [lines[0].replace("x,y", "y,z"), *lines[1:]],
        lambda lines: [lines[0], *(f"7,{line}" for line in lines[1:])],
    ],
    ids=["a row less", "a cell less", "a column less", "a cell more"],
)
def test_a_table_of_tiles_of_another_shape_is_refused(trained, tmp_path, spoil):
    table = shutil.copytree(trained / "slides/s17", tmp_path / "slides/s17") / "tiles.csv"
    records = SlideRecords(replace(Run.read(trained), folder=tmp_path))
    assert len(records.with_map("s17").table) == 48
    table.write_text("\n".join(spoil(table.read_text().splitlines())))
    with pytest.raises(PgcidlError, match=r"tiles\.csv is not as pgcidl wrote it"):
        records.with_map("s17")
