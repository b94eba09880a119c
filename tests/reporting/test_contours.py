import numpy as np
from PIL import Image
from support import STROMA

from pgcidl.fine.map import NOT_ANALYSED, OTHER, TUMOUR
from pgcidl.reporting.contours import contoured, draw_outline
from pgcidl.reporting.style import FACTOR_COLOURS

INSIDE = np.s_[25:55, 25:55]


def drawn(is_hatched=False):
    """Eosin with a square of tumour, and a strip at the left that is not analysed."""
    labels = np.full((80, 80), OTHER, np.uint8)
    labels[20:60, 20:60] = TUMOUR
    labels[:, :10] = NOT_ANALYSED
    slide = Image.new("RGB", (80, 80), STROMA)
    return np.asarray(contoured(slide, labels, FACTOR_COLOURS, is_hatched), int)


def test_only_tumour_is_red_however_pink_the_stain():
    picture = drawn()
    redness = picture[..., 0] - picture[..., 1]
    assert redness[20:60, 20:60].min() > 60
    redness[20:60, 20:60] = 0
    assert redness.max() == 0


def test_other_tissue_has_the_legends_green_and_what_is_not_analysed_has_none():
    picture = drawn()
    red, green, blue = picture[70, 70]
    assert green > max(red, blue) + 10
    assert np.ptp(picture[:, :10], axis=2).max() == 0


def test_an_unsure_answers_tint_is_hatched():
    assert np.ptp(drawn()[INSIDE], axis=2).all()
    is_tinted = np.ptp(drawn(is_hatched=True)[INSIDE], axis=2) > 0
    assert 0.4 < is_tinted.mean() < 0.6


def test_an_outline_shows_on_the_slides_edge_and_when_smaller_than_a_pixel():
    panel = Image.new("RGB", (40, 40), "white")
    square = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]])
    draw_outline([panel], [40.0 * square, 20.2 + 0.1 * square], "yellow")
    is_yellow = (np.asarray(panel) == (255, 255, 0)).all(2)
    assert is_yellow[[0, -1]].all() and is_yellow[:, [0, -1]].all()
    assert is_yellow[3:-3, 3:-3].sum() == 4 and is_yellow[20, 20]
