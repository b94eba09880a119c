import pytest
from support import read_rows

from pgcidl._notices import Notices
from pgcidl.dataset.select import discover_study, training_cohort
from pgcidl.settings import TrainSettings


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


@pytest.fixture
def study(file, tmp_path):
    """The rows that `train` would learn from. The slides, which are not opened, are empty files."""

    def rows(slides, labels, notices=None, **options):
        notices = Notices() if notices is None else notices
        for name in slides:
            file(f"slides/{name}.svs")
        settings = TrainSettings.of(inputs=tmp_path / "slides", labels=labels, out="run", **options)
        cohort = training_cohort(discover_study(settings, notices), settings, notices)
        notices.stop_on_faults()
        return [slide.row for slide in cohort.slides]

    return rows
