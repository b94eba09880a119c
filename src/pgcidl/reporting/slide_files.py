"""`slide.json`, `tiles.csv` and the thumbnail."""

import dataclasses
from pathlib import Path
from typing import Any

from PIL import Image

from pgcidl._atomic import atomic_path
from pgcidl._records import write_json
from pgcidl._spreadsheet import write_csv
from pgcidl.models.contract import FACTORS
from pgcidl.models.ensemble import FactorMap, Values
from pgcidl.models.faithfulness import RemovalCurves
from pgcidl.reporting.examples import choose_examples
from pgcidl.reporting.layout import SLIDE_FILE, THUMBNAIL_FILE, TILES_FILE
from pgcidl.reporting.slide_result import SlideResult

FORMAT = 1


def slide_record(result: SlideResult, curves: RemovalCurves) -> dict[str, Any]:
    header, explanation, classes = result.header, result.explanation, result.classes
    bias, factor_map = explanation.bias, explanation.factor_map
    geometry = header.geometry
    return {
        "slide_id": result.slide_id,
        "source": header.source,
        "width": geometry and geometry.width_px,
        "height": geometry and geometry.height_px,
        "mpp": geometry and geometry.mpp,
        "tile_size": geometry and geometry.side_px,
        "in_microns": bool(geometry and geometry.in_microns),
        "bounds_origin": header.bounds_origin,
        "tile_um": header.tiling.tile_um,
        "tile_px": header.tiling.tile_px or None,
        "tiles": header.tiles,
        "damaged_tiles": header.damaged_tiles,
        "stain": header.stain and dataclasses.asdict(header.stain),
        "unlikeness": result.unlikeness,
        "bag": result.bag,
        "models": result.models,
        **_decision(explanation.logits, result),
        "temperature": result.calibration.temperature,
        "conformal_set": result.class_set or None,
        "uncertain": len(result.class_set) > 1 if result.class_set else None,
        "threshold": result.calibration.threshold,
        "threshold_call": result.threshold_call or None,
        "bias": None if bias is None else _by_class(bias, classes),
        "score_class": result.score_class,
        "score_name": explanation.score_name.format(label=result.score_class),
        "scores_are_signed": explanation.scores_are_signed,
        "faithfulness": curves.area,
        "removal_curves": dataclasses.asdict(curves),
        "factors": None if factor_map is None else _factors(factor_map, result),
        "examples": [dataclasses.asdict(example) for example in choose_examples(result)],
        "vector": explanation.vector.tolist(),
    }


def write_slide_record(folder: Path, record: dict[str, Any]) -> None:
    write_json(folder / SLIDE_FILE, record, FORMAT)


def write_thumbnail(folder: Path, thumbnail: Image.Image) -> None:
    with atomic_path(folder / THUMBNAIL_FILE) as partial:
        thumbnail.save(partial, "JPEG", quality=90)


def write_tile_table(folder: Path, result: SlideResult) -> None:
    factor_map, contributions = result.explanation.factor_map, result.explanation.contributions
    coords, geometry, blank = result.coords, result.header.geometry, [""] * len(result.scores)
    columns: dict[str, list[Any]] = {
        "x": blank if coords is None else coords[:, 0].tolist(),
        "y": blank if coords is None else coords[:, 1].tolist(),
        "size": [geometry.side_px] * len(blank) if geometry else blank,
        "factor": [FACTORS[index] for index in factor_map.factors] if factor_map else blank,
        "score": result.scores.tolist(),
    }
    for index, name in enumerate(result.classes):
        values = blank if contributions is None else contributions[:, index].tolist()
        columns[f"contribution_{name}"] = values
    columns["agreement"] = factor_map.agreement.tolist() if factor_map else blank
    for name, scores in zip(result.classes, result.explanation.scores.T, strict=True):
        columns[f"score_{name}"] = scores.tolist()
    write_csv(folder / TILES_FILE, list(columns), zip(*columns.values(), strict=True))


def _factors(factor_map: FactorMap, result: SlideResult) -> dict[str, Any]:
    factors, geometry = {}, result.header.geometry
    tile_area = geometry.tile_area_mm2 if geometry else None
    for index, name in enumerate(FACTORS):
        tiles = int((factor_map.factors == index).sum())
        without = factor_map.logits_without[index]
        factors[name] = {
            "tiles": tiles,
            "area_mm2": tile_area and tiles * tile_area,
            "effect": float(factor_map.effects[index]),
            "weight": float(factor_map.weights[index]),
            "without": None if without is None else _decision(without, result),
        }
    return factors


def _decision(logits: Values, result: SlideResult) -> dict[str, Any]:
    classes = result.classes
    return {
        "prediction": classes[int(logits.argmax())],
        "probabilities": _by_class(result.calibration.probabilities(logits), classes),
        "logits": _by_class(logits, classes),
    }


def _by_class(values: Values, classes: list[str]) -> dict[str, float]:
    return dict(zip(classes, values.tolist(), strict=True))
