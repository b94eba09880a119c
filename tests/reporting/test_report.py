import base64
import io
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from PIL import Image
from scipy.spatial.distance import pdist
from scipy.stats import binomtest
from support import LESION, STROMA, answer_of, json_of, rows_of, write_table

import pgcidl
from pgcidl.reporting.slide_entries import in_reading_order
from pgcidl.reporting.style import FACTOR_COLOURS
from pgcidl.results.answers import Prediction


def test_the_report_is_one_file_with_every_part(trained):
    page = (trained / "report.html").read_text()
    for part in (
        "ROC curves",
        "Labels against predictions",
        "Is the heatmap the real reason?",
        "not for diagnosis",
    ):
        assert part in page
    low, high = json_of(trained / "metrics.json")["accuracy"]["ci"]
    assert (low, high) == pytest.approx(binomtest(2, 2).proportion_ci())  # two patients
    assert "too few for an interval" in page
    assert "1.000 to 1.000" not in page
    assert page.count('alt="The slide and its maps"') == 4
    for part in ("Prediction without it", "Argue most for tumour", "Argue most against tumour"):
        assert part in page
    assert all(
        link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="(.*?)"', page)
    )


def test_only_a_model_with_epochs_has_learning_curves(trained, train, tmp_path):
    assert "Learning curves" not in (trained / "report.html").read_text()
    assert "Learning curves" in train(tmp_path, model="mean").report.read_text()


def test_the_drawn_factor_map_is_the_tile_table(trained):
    with Image.open(trained / "slides" / "s17" / "overview.png") as picture:
        width = picture.width // 3
        pixels = np.asarray(picture.convert("RGB"))[: -picture.height // 5] / 255
    plain, drawn = (pixels[:, 22 + n * 528 :][:, : width - 30] for n in (0, 1))
    rows, columns = np.nonzero(np.ptp(plain, axis=2) > 0.15)
    top, left, height, length = rows.min(), columns.min(), np.ptp(rows), np.ptp(columns)
    colours = np.array([*map(to_rgb, FACTOR_COLOURS)])
    tints = np.array([[0.5], [0.45], [0.3]])
    for tile in rows_of(trained / "slides" / "s17" / "tiles.csv"):
        down, across = (int(tile["y"]) - 16) / 192, (int(tile["x"]) - 16) / 256
        at = top + int(down * height), left + int(across * length)
        grey = plain[at] @ [0.299, 0.587, 0.114]
        looks = (1 - tints) * grey + tints * colours
        wanted = looks[("tumour", "microenvironment", "background").index(tile["factor"])]
        assert drawn[at] == pytest.approx(wanted, abs=0.02)


def test_users_text_stays_text(train, cohort, tmp_path):
    labels = {"normal": "=1+1", "tumour": "<script>$x^$ {0}</script>"}
    rows = [
        row | {"label": labels[row["label"]], "path": f"{row['slide_id']}.tiff", "site": "<u>"}
        for row in cohort.rows[:18]
    ]
    rows[16]["slide_id"], rows[17]["slide_id"] = "../../escaped", "@<i>"
    table = write_table(tmp_path / "labels.csv", rows)
    out = train(tmp_path / "deep" / "run", labels=table, maps="all").out

    assert list((tmp_path / "deep").iterdir()) == [out]
    assert len(list(out.glob("slides/*/overview.png"))) == 2
    first, second = rows_of(out / "predictions.csv")
    assert (first["label"], second["slide_id"]) == ("'=1+1", "'@<i>")
    page = (out / "report.html").read_text()
    assert "&lt;script&gt;$x^$ {0}" in page
    assert page.count("<script") == 1  # the table's own
    assert not re.search("<i>|<u>", page)
    roc = base64.b64decode(re.search(r"svg\+xml;base64,([^\"]*)", page)[1])
    assert labels["tumour"] in "".join(ElementTree.fromstring(roc).itertext())
    assert pgcidl.evaluate(out, table).metrics["n"] == 2


def colours_after(page, heading):
    """The mean colour of each tile between the heading and the next one."""
    part = page.partition(heading)[2].partition("<h")[0]
    images = (
        Image.open(io.BytesIO(base64.b64decode(j))) for j in re.findall('base64,(.*?)"', part)
    )
    return np.array([np.mean(image, (0, 1)) for image in images])


def test_the_tiles_shown_are_of_the_planted_lesion_or_not(trained, cohort, tmp_path):
    page = pgcidl.predict(trained, cohort.slides / "s17.tiff", tmp_path).report.read_text()
    for heading, colour in (
        ("Tumour</h3>", LESION),
        ("Argue most for tumour", LESION),
        ("Other tissue</h3>", STROMA),
    ):
        found = colours_after(page, heading)
        assert len(found) >= 3
        assert np.abs(found - colour).max() < 25


def test_pictures_stop_at_the_budget_and_the_report_says_so(trained, cohort, tmp_path, monkeypatch):
    monkeypatch.setattr("pgcidl.reporting.slide_entries._PICTURE_BYTES", 1)
    page = pgcidl.predict(trained, cohort.test_slides[:3], tmp_path).report.read_text()
    assert page.count('alt="The slide and its maps"') == 1
    assert page.count("Prediction without it") == 3
    assert "the last 2 slides" in page


def test_confident_errors_then_failed_and_uncertain_slides_come_first():
    rows = [
        Prediction("confident error", label="b", answer=answer_of(a=0.99, b=0.01)),
        Prediction("error", label="a", answer=answer_of(a=0.4, b=0.6)),
        Prediction("failed", status="corrupt"),
        Prediction("uncertain", answer=answer_of(("a", "b"), a=0.9, b=0.1)),
        Prediction("less sure", label="a", answer=answer_of(a=0.8, b=0.2)),
        Prediction("sure", answer=answer_of(a=0.01, b=0.99)),
    ]
    assert in_reading_order(rows[::-1]) == rows


# Linear RGB as the three kinds of dichromat see it (Machado, Oliveira and Fernandes 2009).
DICHROMATS = (
    [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
)
TO_XYZ = [[0.434, 0.376, 0.190], [0.213, 0.715, 0.072], [0.018, 0.109, 0.873]]  # with white as 1


def least_difference(colours):
    """In CIELAB, where about 2 is just noticeable."""
    linear, least = np.array([to_rgb(colour) for colour in colours]).T ** 2.2, []
    for sight in DICHROMATS:
        x, y, z = np.cbrt(TO_XYZ @ (sight @ linear).clip(0, 1))
        least.append(pdist(np.c_[116 * y, 500 * (x - y), 200 * (y - z)]).min())
    return min(least)


def test_colour_blind_readers_can_tell_the_factors_apart():
    assert least_difference(FACTOR_COLOURS) > 30 > least_difference(["tab:red", "tab:green"])
