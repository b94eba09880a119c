"""`slide.json` and `tiles.csv`."""

from pathlib import Path
from typing import Any

from scipy.special import softmax

from pgcidl._records import write_json
from pgcidl._spreadsheet import write_csv
from pgcidl.models.contract import FACTORS
from pgcidl.models.ensemble import FactorMap, Values
from pgcidl.reporting.slide_result import SlideResult

FORMAT = 1


def write_slide_json(folder: Path, result: SlideResult) -> None:
    header, explanation, classes = result.header, result.explanation, result.classes
    bias, factor_map = explanation.bias, explanation.factor_map
    content = {
        "slide_id": result.slide_id,
        "source": header.source,
        "width": header.geometry.width_px,
        "height": header.geometry.height_px,
        "mpp": header.geometry.mpp,
        "tile_size": header.geometry.side_px,
        "tile_um": header.tiling.tile_um,
        "tile_px": header.tiling.tile_px,
        "tiles": header.tiles,
        "models": result.models,
        **_decision(explanation.logits, classes),
        "bias": None if bias is None else _by_class(bias, classes),
        "score_class": result.score_class,
        "factors": None if factor_map is None else _factors(factor_map, result),
        "vector": explanation.vector.tolist(),
    }
    write_json(folder / "slide.json", content, FORMAT)


def write_tile_table(folder: Path, result: SlideResult) -> None:
    factor_map, contributions = result.explanation.factor_map, result.explanation.contributions
    blank = [""] * len(result.coords)
    columns: dict[str, list[Any]] = {
        "x": result.coords[:, 0].tolist(),
        "y": result.coords[:, 1].tolist(),
        "size": [result.header.geometry.side_px] * len(result.coords),
        "factor": [FACTORS[index] for index in factor_map.factors] if factor_map else blank,
        "score": result.scores.tolist(),
    }
    for index, name in enumerate(result.classes):
        values = blank if contributions is None else contributions[:, index].tolist()
        columns[f"contribution_{name}"] = values
    columns["agreement"] = factor_map.agreement.tolist() if factor_map else blank
    write_csv(folder / "tiles.csv", list(columns), zip(*columns.values(), strict=True))


def _factors(factor_map: FactorMap, result: SlideResult) -> dict[str, Any]:
    factors = {}
    for index, name in enumerate(FACTORS):
        tiles = int((factor_map.factors == index).sum())
        without = factor_map.logits_without[index]
        factors[name] = {
            "tiles": tiles,
            "area_mm2": tiles * result.header.geometry.tile_area_mm2,
            "effect": float(factor_map.effects[index]),
            "weight": float(factor_map.weights[index]),
            "without": None if without is None else _decision(without, result.classes),
        }
    return factors


def _decision(logits: Values, classes: list[str]) -> dict[str, Any]:
    return {
        "prediction": classes[int(logits.argmax())],
        "probabilities": _by_class(softmax(logits), classes),
        "logits": _by_class(logits, classes),
    }


def _by_class(values: Values, classes: list[str]) -> dict[str, float]:
    return dict(zip(classes, values.tolist(), strict=True))
