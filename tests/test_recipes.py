"""The commands of docs/recipes.md, on synthetic stand-ins for the cohorts."""

import dataclasses
import shutil

import pytest
from support import (
    LESION,
    ROOT,
    json_of,
    rows_of,
    run_documented,
    scene,
    shared_file,
    tiny_spec,
    write_slide,
    write_table,
)

from pgcidl.comparison.specs import GROUPS
from pgcidl.encoders.registry import PRESETS

ROWS = [
    ("pgcidl-paper:end-to-end", "swin-tiny-22k", "true"),
    ("dsmil", "swin-tiny-22k", "false"),
    ("dsmil", "plip", "false"),
    ("pgcidl", "convnext-tiny-mid", "false"),
]


@pytest.fixture(autouse=True)
def _small(monkeypatch, tmp_path, no_comparison_figures):
    for seed, name in enumerate(("swin-tiny-22k", "plip", "convnext-tiny-mid")):
        monkeypatch.setitem(PRESETS, name, dataclasses.replace(tiny_spec(seed), name=name))
    monkeypatch.setitem(GROUPS, "baselines", ["dsmil"])
    shutil.copytree(ROOT / "recipes", tmp_path / "recipes")
    monkeypatch.chdir(tmp_path)


def enlarged(image, times):
    return image.repeat(times, 0).repeat(times, 1)


def table_of(out):
    rows = rows_of(out / "comparison.csv")
    assert [(row["model"], row["encoder"], row["end_to_end"]) for row in rows] == ROWS
    return rows


def asap(**boxes):
    shapes = "".join(
        f'<Annotation Name="{group}" Type="Polygon" PartOfGroup="{group}"><Coordinates>'
        + "".join(
            f'<Coordinate Order="{order}" X="{128 * x}" Y="{128 * y}"/>'
            for order, (x, y) in enumerate([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])
        )
        + "</Coordinates></Annotation>"
        for group, (x0, y0, x1, y1) in boxes.items()
    )
    return f"<ASAP_Annotations><Annotations>{shapes}</Annotations></ASAP_Annotations>"


def test_camelyon16(tmp_path):
    folder, rows = tmp_path / "CAMELYON16", []
    (folder / "annotations").mkdir(parents=True)
    names = [f"{kind}_00{n}" for kind in ("normal", "tumor") for n in (1, 2, 3)]
    for seed, name in enumerate([*names, "test_001", "test_003"]):
        tumour = name.startswith(("tumor", "test_001"))
        image = enlarged(scene(seed, LESION if tumour else None), 4)
        write_slide(folder / "images" / f"{name}.tif", image, 0.25)
        kind, size = ("tumor", "macro") if tumour else ("normal", "negative")
        rows.append({"image": f"{name}.tif", "type": kind, "class": size, "center": seed % 2})
        if tumour:
            (folder / "annotations" / f"{name}.xml").write_text(
                asap(_0=(2, 2, 6, 5), _2=(2, 2, 3, 3))
            )
    write_table(folder / "reference.csv", rows)
    run_documented("recipes.md", "CAMELYON16", "--epochs=1")
    run = tmp_path / "camelyon16" / table_of(tmp_path / "camelyon16")[-1]["folder"]
    predicted = [(row["slide_id"], row["label"]) for row in rows_of(run / "predictions.csv")]
    assert predicted == [("test_001", "tumor"), ("test_003", "normal")]
    assert json_of(run / "metrics.json")["dice_all_tissue"]["value"] == pytest.approx(22 / 59)


def test_the_split_has_the_challenges_slides():
    rows = rows_of(ROOT / "recipes" / "camelyon16-split.csv")
    published = {line[:8].lower() for line in shared_file("tables/GT.csv").read_text().splitlines()}
    assert {row["slide_id"] for row in rows if row["split"] == "test"} == published - {"test_049"}
    assert len(rows) == 399


def test_dhmc(tmp_path):
    rows = []
    for number, label in enumerate(["solid", "acinar"] * 5 + ["lepidic"], 1):
        name, times = f"DHMC_{number:04d}.tif", 4 if number == 1 else 2
        image = enlarged(scene(number, LESION if label == "solid" else None), times)
        write_slide(tmp_path / "DHMC" / name, image, None)
        scale = {"Microns Per Pixel": 1.002 / times, "Magnification": 10 * times}
        rows.append({"File Name": name, "Class": label, **scale})
    write_table(tmp_path / "DHMC" / "MetaData_Release_1.0.csv", rows)
    run_documented("recipes.md", "DHMC", "--epochs=1", "--maps=none")
    table = table_of(tmp_path / "dhmc")
    assert {row["n"] for row in table} == {"10"}
    inputs = rows_of(tmp_path / "dhmc" / table[0]["folder"] / "inputs.csv")
    assert [row["tiles"] for row in inputs] == ["48"] * 10 + [""]
