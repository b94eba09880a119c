from pathlib import PurePosixPath, PureWindowsPath
from urllib.parse import unquote

from hypothesis import example, given
from hypothesis import strategies as st

from pgcidl._names import safe_name


@given(st.text("./\\:% aé", min_size=1))
@example("..")
def test_any_id_is_one_path_component_from_which_it_can_be_read_back(slide_id):
    name = safe_name(slide_id)
    assert PurePosixPath(name).name == PureWindowsPath(name).name == name != ".."
    assert unquote(name) == slide_id
