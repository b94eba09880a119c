import numpy as np
import pandas as pd
import pytest

from pgcidl.runs.slides import read_tiles, write_tiles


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
    sums = [own.filter(like="contribution").sum() for own in (stored, table)]
    np.testing.assert_allclose(*sums, rtol=0, atol=2e-5)


def test_a_table_with_all_digits_is_still_read(tmp_path):
    table = table_of(50)
    table.to_csv(tmp_path / "tiles.csv", index=False)
    wanted = table.astype({"agreement": float, "factor": object})
    pd.testing.assert_frame_equal(read_tiles(tmp_path / "tiles.csv", 50), wanted, rtol=1e-12)
