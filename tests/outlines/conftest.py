import json

import pytest

from pgcidl._notices import Notices
from pgcidl.outlines.files import read_shapes
from pgcidl.outlines.lesions import lesions_of


@pytest.fixture
def lesion(tmp_path):
    def read(content, classes=None, origin=(0, 0)):
        is_xml = isinstance(content, str) and content.startswith("<")
        path = tmp_path / ("a.xml" if is_xml else "a.geojson")
        path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8-sig")
        return lesions_of({"a": read_shapes(path, origin)}, classes, Notices())["a"]

    return read
