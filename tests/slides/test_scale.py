import pytest

from pgcidl._errors import SlideError
from pgcidl.slides.scale import resolve_mpp

PRINT = (352.8, 352.8)


@pytest.mark.parametrize(
    ("stated", "column", "flag", "wanted"),
    [
        ((0.5, 0.5), None, None, 0.5),
        ((0.5, 0.5), None, 0.25, 0.5),
        ((0.5, 0.5), 0.3, 0.25, 0.3),
        ((0.5, 0.5078125), None, None, 0.50390625),
        (None, None, 0.25, 0.25),
        (PRINT, None, 0.25, 0.25),
        ((0.5, 0.25), 0.3, None, 0.3),
    ],
)
def test_the_column_beats_the_file_and_the_flag_only_fills_gaps(stated, column, flag, wanted):
    assert resolve_mpp("a.svs", stated, column, flag) == wanted


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        (None, "does not state its µm/px. Give the true value with --slide-mpp"),
        (PRINT, "352.8 µm/px, which is a print resolution"),
        ((0.005, 0.005), "finer than any light microscope"),
        ((0.5, 0.25), "0.5 µm/px across and 0.25 down"),
    ],
)
def test_a_scale_is_never_guessed(stated, message):
    with pytest.raises(SlideError, match=message):
        resolve_mpp("a.svs", stated, None, None)
