import shutil

import pytest

from pgcidl import PgcidlError
from pgcidl.runs.run import Run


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
    table = shutil.copytree(trained / "slides" / "s17", tmp_path / "s17") / "tiles.csv"
    table.write_text("\n".join(spoil(table.read_text().splitlines())))
    with pytest.raises(PgcidlError, match=r"tiles\.csv is not as pgcidl wrote it"):
        Run.read(trained).slide("s17").with_table(table.parent)
