"""A kind of target that the product does not have, to show that one class is all it takes."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
from support import LESION, STROMA, json_of, rows_of, scene, write_slide, write_table

import pgcidl
from pgcidl.evaluation.predictions import Answer
from pgcidl.models.contract import Task
from pgcidl.targets.base import Target, Validation


@dataclass(frozen=True, kw_only=True)
class NumberAnswer(Answer):
    @property
    def values(self):
        return (self.prediction,)


def mean_error(counts, truth, values):
    return counts @ np.abs(truth - values[:, 0]) / counts.sum(1)


@dataclass(frozen=True)
class Number(Target):
    median: float

    option = "ordinal"  # borrowed: a real kind declares its own in settings.py
    family = "report"  # the page without any part of its own
    answer_type = NumberAnswer
    metrics: ClassVar = {"mean_error": mean_error}
    headlines: ClassVar = {"mean_error": "Mean error"}
    outputs = ("value",)

    @classmethod
    def from_labels(cls, labels, settings, warnings):
        return cls(float(np.median(list(map(float, labels)))))

    def truth(self, label):
        return float(label) if label else None

    def stratum(self, label):
        return "high" if float(label) > self.median else "low"

    def count(self, labels):
        return f"{len(labels)} numbers"

    def task(self, in_features):
        return Task(in_features, 1, loss=lambda found, true: (found[:, 0] - true).square().mean())

    def validate(self, slides, criterion):
        return Validation(float(np.mean([(s.logits[0] - s.label) ** 2 for s in slides])))

    def calibrate(self, *given):
        return SimpleNamespace(shift=0.0, shortfalls=list)

    def answer(self, logits, calibration):
        return NumberAnswer(prediction=float(logits[0]), logits=self.by_output(logits))

    def cells(self, answer, *, of_patient=False):
        return {"prediction": answer and answer.prediction}

    def read_cells(self, row):
        return NumberAnswer(prediction=float(row["prediction"]))

    def mean(self, answers):
        return NumberAnswer(prediction=float(np.mean([a.prediction for a in answers])))


def test_a_new_kind_is_trained_stored_predicted_mapped_and_scored(train, tmp_path, monkeypatch):
    monkeypatch.setattr("pgcidl.targets.registry.KINDS", [Number])
    rows = []
    for index, share in enumerate(np.random.default_rng(0).permutation(np.linspace(0, 1, 20))):
        colour = tuple(share * np.array(LESION) + (1 - share) * np.array(STROMA))
        write_slide(tmp_path / "slides" / f"s{index}.tiff", scene(index, colour))
        rows.append({"slide_id": f"s{index}", "label": share, "patient_id": f"p{index}"})
    slides, table = tmp_path / "slides", write_table(tmp_path / "labels.csv", rows)
    run = train(tmp_path / "run", slides, table, model="abmil", ordinal=True, folds=2, epochs=20)
    errors = [float(r["prediction"]) - float(r["label"]) for r in rows_of(run.out / "patients.csv")]
    assert run.metrics["mean_error"]["value"] == pytest.approx(np.abs(errors).mean())
    assert np.abs(errors).mean() < 0.1  # always answering the mean gives 0.26
    assert "Mean error" in run.report.read_text()

    out = pgcidl.predict(run.out, slides / "s0.tiff", tmp_path / "out", device="cpu").out
    slide, tiles = json_of(out / "slides/s0/slide.json"), rows_of(out / "slides/s0/tiles.csv")
    total = slide["bias"]["value"] + sum(float(tile["contribution_value"]) for tile in tiles)
    assert slide["prediction"] == pytest.approx(total, abs=1e-5)
    assert (out / "slides/s0/overview.png").is_file()
    scored = pgcidl.evaluate(out, table, include_seen=True).metrics["mean_error"]["value"]
    assert scored == pytest.approx(abs(slide["prediction"] - rows[0]["label"]))
