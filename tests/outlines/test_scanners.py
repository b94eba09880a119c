import numpy as np
import pytest
import tifffile
from PIL import Image
from slides.helpers import IMAGE, cells, cells_of, tiled
from support import write_slide

from pgcidl import PgcidlError
from pgcidl.outlines.files import read_shapes


def test_halo_polygons_rectangles_and_holes(tmp_path):
    def region(kind, hole, *corners):
        vertices = "".join(f'<V X="{x}" Y="{y}"/>' for x, y in corners)
        return (
            f'<Region Type="{kind}" NegativeROA="{hole}"><Vertices>{vertices}</Vertices></Region>'
        )

    regions = region("Polygon", 0, (0, 0), (10, 0), (10, 10), (0, 10)) + region(
        "Rectangle", 1, (2, 2), (4, 5)
    )
    layer = f'<Annotation Name="Tumor"><Regions>{regions}</Regions></Annotation>'
    text = f"<Annotations>{layer}</Annotations>"
    (path := tmp_path / "a.annotations").write_text(text)
    assert [(shape.class_name, shape.area.area) for shape in read_shapes(path)] == [("Tumor", 94)]


def test_ndpa_counts_nanometres_from_the_centre_of_the_glass(tmp_path):
    points = "".join(
        f"<point><x>{x}</x><y>{y}</y></point>"
        for x, y in ((5000, -9000), (15000, -9000), (15000, -4000))
    )
    drawn = f'<annotation type="freehand"><pointlist>{points}</pointlist></annotation>'
    (path := tmp_path / "a.ndpi.ndpa").write_text(
        f"<annotations><ndpviewstate><title>Tumor</title>{drawn}</ndpviewstate></annotations>"
    )
    with pytest.raises(PgcidlError, match="without its NDPI slide"):
        read_shapes(path)
    centre = [(65422, "i", 1, 5000), (65423, "i", 1, -9000)]
    tifffile.imwrite(tmp_path / "a.tif", IMAGE, resolution=(2e4, 2e4), extratags=centre)
    (tmp_path / "a.tif").rename(tmp_path / "a.ndpi")
    assert read_shapes(path)[0].area.bounds == pytest.approx((160, 128, 180, 138))


@pytest.mark.parametrize("kind", ["palette", "colours", "pyramid"])
def test_a_label_image_marks_the_tiles_of_its_labels(tmp_path, kind):
    labels = np.zeros(IMAGE.shape[:2], np.uint8)
    labels[64:128, 64:160] = 1
    (mask := Image.fromarray(labels)).putpalette([255, 255, 255, 200, 0, 0])
    if kind == "pyramid":
        with tifffile.TiffWriter(path := tmp_path / "mask.tif") as file:
            for step in (1, 2):
                file.write(
                    labels[::step, ::step], tile=(64, 64), subfiletype=step - 1, metadata=None
                )
    else:
        mask.convert("P" if kind == "palette" else "RGB").save(path := tmp_path / "mask.png")
    assert cells_of(tiled(write_slide(tmp_path / "a.tiff", IMAGE), mask=path)) == cells(2, 2, 5, 4)
