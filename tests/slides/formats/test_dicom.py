import shutil

from support import (
    shared_file,
)

import pgcidl
from pgcidl.slides.formats.dicom import one_path_per_slide


def test_each_dicom_series_is_one_slide(tmp_path):
    folder = shutil.copytree(shared_file("slides/cmu-1-dicom"), tmp_path / "case 1")
    folder.chmod(0o755)

    def found(path):
        return {s["slide_id"][-8:]: s["status"] for s in pgcidl.inspect(path)["slides"]}

    assert found(tmp_path) == found(max(folder.iterdir())) == {"case 1": "ok"}
    shutil.copy(shared_file("slides/sm_image.dcm"), folder)
    (folder / "junk.dcm").write_text("junk")
    assert found(folder) == {"06922938": "ok", "sm_image": "too_small", "junk": "unreadable"}


def test_a_lone_file_keeps_its_name_unless_that_is_a_uid(tmp_path):
    paths = [tmp_path / "a" / "case.dcm", tmp_path / "b" / "1.2.826.0.1.3680043.8.498.dcm"]
    for path in paths:
        path.parent.mkdir()
        path.touch()
    assert one_path_per_slide(paths) == [paths[0], tmp_path / "b"]
