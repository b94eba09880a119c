"""Patients, sites, grades and external validation."""

import re
import shutil

import numpy as np
import pytest
import torch
from other_tools import write_h5
from scipy.special import softmax
from support import (
    LESION,
    ROOT,
    contents_of,
    json_of,
    probabilities_of,
    rows_of,
    run_documented,
    scene,
    tiny_spec,
    write_slide,
    write_table,
)

import pgcidl
from pgcidl import PgcidlError
from pgcidl.encoders.registry import DEFAULT_ENCODER, PRESETS
from pgcidl.features.file import read_bag
from pgcidl.features.loading import as_bag
from pgcidl.models.bag import Bag
from pgcidl.models.pgcidl.smoothing import Smoother
from pgcidl.runs.model import ModelFolder
from pgcidl.training import steps

GRADES = {"normal": None, "low": (170, 105, 170), "high": LESION}


def by_patient(cohort):
    """Only the second slide of a tumour patient shows the lesion; a normal one has one slide."""
    rows = [row | {"label": "tumour"} for n, row in enumerate(cohort.rows) if n // 2 % 2]
    return rows + [row for n, row in enumerate(cohort.rows) if n % 4 == 0]


def test_the_documented_study(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(PRESETS, DEFAULT_ENCODER, tiny_spec())
    rows = []
    for number in range(21):
        label, site = list(GRADES)[number % 3], ("north", "south", "outside")[number // 9]
        for part in "ab"[: 1 + (number % 9 == 2)]:
            name, folder = f"slide{number}{part}", "external" if site == "outside" else "slides"
            write_slide(tmp_path / folder / f"{name}.tiff", scene(len(rows), GRADES[label]))
            rows.append(
                {"slide_id": name, "patient_id": f"who{number}", "site": site, "label": label}
            )
    shutil.copy("slides/slide0a.tiff", "external/copy.tiff")
    write_table(tmp_path / "labels.csv", rows[:20])
    write_table(tmp_path / "external.csv", [*rows[20:], rows[0] | {"slide_id": "copy"}])
    page = (ROOT / "docs" / "study.md").read_text()
    (tmp_path / "study.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.S)[1])

    run_documented("study.md", "--dry-run")
    assert re.search(
        r"south +test +10 +9 .*20 slides with 960 tiles", capsys.readouterr().out, re.S
    )
    assert not (tmp_path / "run").exists()
    run_documented("study.md", "study.toml --out", "--maps=none")
    run_documented("study.md", "--out validation", "--maps=none")
    run, metrics = tmp_path / "run", json_of(tmp_path / "run" / "metrics.json")
    assert (metrics["level"], metrics["n"], metrics["classes"]) == ("patient", 18, list(GRADES))
    assert list(metrics["sites"]) == list(metrics["folds"]) == ["north", "south"]
    assert metrics["quadratic_kappa"]["value"] > 0.5
    for row in rows_of(run / "patients.csv"):
        wanted = float(row["prob_low"]) + 2 * float(row["prob_high"])
        assert float(row["expected_grade"]) == pytest.approx(wanted)
    for words in ("Macenko", "normal < low < high", "2 folds that each left one site out"):
        assert words in (run / "methods.txt").read_text()
    shared = b"".join(contents_of(run / "model").values())
    assert not re.search(rb"slide\d|who\d|north|" + re.escape(bytes(tmp_path)), shared)

    outside = json_of(tmp_path / "validation" / "metrics.json")
    assert (outside["n"], outside["flow"]["excluded"]) == (3, {"seen_slide": 1})
    assert "Of 5 slides, 1 was excluded" in (tmp_path / "validation" / "methods.txt").read_text()


def test_a_patients_slides_are_one_bag_whose_contributions_add_up(train, cohort, tmp_path):
    rows = by_patient(cohort)
    rows[0]["label"] = ""  # the patient's other slide has it
    table = write_table(tmp_path / "labels.csv", rows)
    out = train(tmp_path / "run", labels=table, level="patient", maps="all", epochs=10).out
    assert json_of(out / "metrics.json")["n"] == 2
    assert rows_of(out / "patients.csv")[1]["rule"] == "one bag of all slides' tiles"
    features = pgcidl.extract(cohort.test_slides[2:], tmp_path / "features", encoder="tiny").out
    (first, corners), (second, _) = (read_bag(features / f"s{n}.h5") for n in (18, 19))
    side_by_side = torch.tensor(np.r_[corners, corners + 3200] // 32)
    wanted = ModelFolder.open(out).classifier(0)(
        Bag(torch.tensor(np.r_[first, second]), side_by_side)
    )
    for name, part in (("s18", slice(48)), ("s19", slice(48, None))):
        slide = json_of(out / "slides" / name / "slide.json")
        parts = [
            float(t["contribution_tumour"]) for t in rows_of(out / "slides" / name / "tiles.csv")
        ]
        assert parts == pytest.approx(wanted.contributions[part, 1].tolist(), abs=1e-5)
        assert slide["logits"]["tumour"] == pytest.approx(wanted.logits[1].item(), abs=1e-5)
        assert slide["bias"]["tumour"] + sum(parts) == pytest.approx(
            slide["logits"]["tumour"], abs=1e-5
        )
        assert (out / "slides" / name / "overview.png").exists()
    with pytest.raises(PgcidlError, match="slides of p0 have the labels normal and tumour"):
        train(tmp_path / "other", level="patient")


def test_neighbours_never_cross_slides():
    cells = np.argwhere(np.ones((3, 3)))
    smooth = Smoother(as_bag(torch.zeros(18, 1), [cells, cells]).cells, torch.float32)
    assert smooth((torch.arange(18) < 9).float()[:, None])[9:].count_nonzero() == 0


def test_patients_train_end_to_end(train, cohort, tmp_path, monkeypatch):
    sizes, loss = set(), steps.checked_loss
    monkeypatch.setattr(
        steps, "checked_loss", lambda *a: sizes.add(len(a[2][0].features)) or loss(*a)
    )
    table = write_table(tmp_path / "labels.csv", by_patient(cohort))
    options = {"level": "patient", "end_to_end": True, "stain": "reinhard", "epochs": 1}
    assert train(tmp_path / "run", labels=table, **options).metrics["n"] == 2
    assert sizes == {48, 96}


def test_evaluate_can_count_patients(trained, cohort, tmp_path):
    table = write_table(tmp_path / "labels.csv", by_patient(cohort))
    result = pgcidl.evaluate(shutil.copytree(trained, tmp_path / "run"), table, level="patient")
    assert (result.metrics["level"], result.metrics["n"]) == ("patient", 2)


def test_slides_and_patients_that_trained_the_model_are_left_out(trained, cohort, tmp_path):
    folder = tmp_path / "slides"
    write_slide(folder / "relative.tiff", scene(50))
    write_slide(
        folder / "other-stain.tiff", scene(51)[..., [1, 1, 0]] // 2 + np.uint8([90, 0, 100])
    )
    shutil.copy(cohort.slides / "s01.tiff", folder / "renamed.tiff")
    shutil.copy(cohort.test_slides[0], folder)
    write_slide(folder / "sibling.tiff", scene(52))
    people = {"other-stain": "x", "relative": "P3", "renamed": "y", "s16": "p8", "sibling": "y"}
    table = [{"slide_id": s, "patient_id": p, "label": "normal"} for s, p in people.items()]
    table = write_table(tmp_path / "labels.csv", table)
    features = pgcidl.extract(folder, tmp_path / "features", encoder="tiny").out
    result = pgcidl.predict(trained, features, tmp_path / "a", labels=table, maps="none")
    rows = rows_of(result.out / "predictions.csv")
    assert [row["seen_in_training"] for row in rows] == ["", "patient", "slide", "", "patient"]
    assert [row["unlike_training"] for row in rows] == ["true"] + ["false"] * 4
    assert result.metrics["n"] == 2
    unlabelled = pgcidl.predict(trained, folder, tmp_path / "b", maps="none").out
    assert pgcidl.evaluate(unlabelled, table).metrics["n"] == 2
    assert pgcidl.evaluate(unlabelled, table, include_seen=True).metrics["n"] == 5


def test_a_copy_on_the_other_side_of_the_split_is_refused(train, cohort, tmp_path):
    copy = shutil.copy(cohort.slides / "s00.tiff", tmp_path / "s16.tiff")
    with pytest.raises(PgcidlError, match=r"Identical slides are on two sides.*s00 = s16"):
        train(tmp_path / "run", [*sorted(cohort.slides.iterdir())[:16], copy])
    assert not (tmp_path / "run").exists()


def test_with_weighted_classes_the_probabilities_keep_the_true_frequencies(tmp_path):
    rng, rows = np.random.default_rng(0), []
    for number in range(200):
        rare = number % 10 == 0
        write_h5(tmp_path / "bags" / f"{number}.h5", {"features": rng.normal(rare / 4, 1, (2, 4))})
        split = "test" if number >= 180 else "train"
        rows.append({"slide_id": number, "label": "rare" if rare else "common", "split": split})
    table = write_table(tmp_path / "labels.csv", rows)
    options = {"model": "mean", "class_weighting": True, "epochs": 2, "maps": "none", "workers": 1}
    out = pgcidl.train(tmp_path / "bags", table, tmp_path / "run", **options).out
    assert np.mean([p[1] for p in probabilities_of(out).values()]) == pytest.approx(0.1, abs=0.05)
    slide = json_of(out / "slides" / "180" / "slide.json")
    wanted = softmax(np.array(list(slide["logits"].values())) / slide["temperature"])
    assert probabilities_of(out)["180"] == pytest.approx(wanted)

    labels = {str(number): int(number % 10 == 0) for number in range(100)}
    plan = steps.epoch_plan(pgcidl.create_model("mean", 4, 2), labels, 1, rng, balanced=True)
    assert np.bincount([labels[name] for (name,) in plan]).tolist() == [50, 50]


def test_stain_keeps_the_tiles_and_is_applied_at_prediction(train, cohort, tmp_path):
    run = train(tmp_path / "run", stain="macenko").out
    again = pgcidl.predict(
        run, cohort.test_slides, tmp_path / "a", maps="none", cache=tmp_path / "c"
    )
    assert probabilities_of(again.out) == probabilities_of(run)
    assert json_of(run / "slides" / "s17" / "slide.json")["stain"]["method"] == "macenko"
    plain, stained = (
        pgcidl.extract(
            cohort.test_slides[1], tmp_path / str(stain), encoder="tiny", stain=stain
        ).out
        for stain in (None, "macenko")
    )
    (before, corners), (after, same_corners) = (read_bag(f / "s17.h5") for f in (plain, stained))
    assert np.array_equal(corners, same_corners) and not np.allclose(before, after)
    with pytest.raises(PgcidlError, match="normalised by Macenko's method"):
        pgcidl.predict(run, plain, tmp_path / "b")
