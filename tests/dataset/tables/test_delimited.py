import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgcidl import PgcidlError


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('slide_id,label\na,"x\nb,y\n', "quote"),
        ('slide_id,label,note\na,x,"big\nb,y,\n', "quote"),
        ("slide_id,label\na,é\n".encode("cp1252"), "Save it as CSV UTF-8"),
        ("slide_id,label\na,x\n".encode("utf-16"), "Save it as CSV UTF-8"),
    ],
)
def test_text_that_is_not_valid_csv_is_refused(read, content, message):
    with pytest.raises(PgcidlError, match=message):
        read(content)


@given(st.text(',;\t"\n\r ab0.\x00', max_size=60))
def test_any_text_gives_usable_rows_or_a_clear_error(read, body):
    with contextlib.suppress(PgcidlError):
        assert all(row.slide_id for row in read("slide_id,label,mpp,fold\n" + body))
