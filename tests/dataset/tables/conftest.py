import pytest
from support import read_rows


@pytest.fixture
def file(tmp_path):
    def write(name, text=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "labels.csv"

    def rows(content, notices=None):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_rows(path, notices=notices)

    return rows
