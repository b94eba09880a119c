import pytest
import shapely
from slides.helpers import cells, cells_of, marked, tiled
from support import damage_tiles, scene, write_slide

from pgcidl._errors import SlideError


def damaged_slide(folder, file_tiles):
    """The file has 4 × 5 tiles, each of which covers 2 × 2 of the grid's."""
    path = write_slide(folder / "a.tiff", scene(), factors=(1,))
    damage_tiles(path, 0, file_tiles)
    return path


def test_damaged_tiles_are_left_out_and_counted_even_on_glass(tmp_path):
    slide = tiled(damaged_slide(tmp_path, [0]))
    assert (marked(slide.layers["damage"]), slide.damaged) == (cells(0, 0, 2, 2), 4)
    assert cells_of(slide) == cells(1, 1, 9, 7) - {(1, 1)}


def test_with_a_mask_only_damage_inside_it_counts(tmp_path):
    (mask := tmp_path / "a.json").write_text(shapely.to_geojson(shapely.box(32, 32, 288, 224)))
    slide = tiled(damaged_slide(tmp_path, [0]), mask=mask)
    assert (slide.damaged, len(slide)) == (1, 47)


@pytest.mark.parametrize(
    ("file_tiles", "message"),
    [([6, 7, 8, 11, 12], "in 20 of 48 tiles"), (slice(None), "wherever it may have tissue")],
)
def test_too_much_damage_fails_the_slide(tmp_path, file_tiles, message):
    with pytest.raises(SlideError, match=message) as raised:
        tiled(damaged_slide(tmp_path, file_tiles))
    assert raised.value.status == "corrupt"
