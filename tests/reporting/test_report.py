import base64
import re
from xml.etree import ElementTree

import numpy as np
from matplotlib.colors import to_rgb
from PIL import Image
from support import json_of, rows_of, write_table

import pgcidl
from pgcidl.reporting.style import FACTOR_COLOURS


def test_the_report_is_one_file_with_every_part(trained):
    page = (trained / "report.html").read_text()
    for part in ("ROC curves", "Confusion matrix", "Learning curves", "not for diagnosis"):
        assert part in page
    low, high = json_of(trained / "metrics.json")["accuracy"]["ci"]
    assert low == high == 1
    assert "no interval: all cases alike" in page
    assert "1.000 to 1.000" not in page
    assert page.count("data:image/jpeg") == 4
    assert all(
        link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="(.*?)"', page)
    )


def test_the_drawn_factor_map_is_the_tile_table(trained):
    with Image.open(trained / "slides" / "s17" / "overview.png") as picture:
        third = picture.width // 3
        panel = np.asarray(picture.convert("RGB"))[: -picture.height // 5, third : 2 * third] / 255
    rows, columns = np.nonzero(np.ptp(panel, axis=2) > 0.15)
    tissue = panel[rows.min() : rows.max(), columns.min() : columns.max()]
    colours = np.array([to_rgb(colour) for colour in FACTOR_COLOURS])
    for tile in rows_of(trained / "slides" / "s17" / "tiles.csv"):
        down, across = (int(tile["y"]) - 16) / 192, (int(tile["x"]) - 16) / 256
        pixel = tissue[int(down * tissue.shape[0]), int(across * tissue.shape[1])]
        nearest = np.linalg.norm(colours - pixel, axis=1).argmin()
        assert ("tumour", "microenvironment", "background")[nearest] == tile["factor"]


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
    assert not re.search("<script|<i>|<u>", page)
    roc = base64.b64decode(re.search(r"svg\+xml;base64,([^\"]*)", page)[1])
    assert labels["tumour"] in "".join(ElementTree.fromstring(roc).itertext())
    assert pgcidl.evaluate(out, table).metrics["n"] == 2
