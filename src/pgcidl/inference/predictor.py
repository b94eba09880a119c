"""From a stored model and a bag's features to each slide's result. It reads the model only."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from pgcidl._notices import Notice
from pgcidl.encoders.cell_code import CellCode
from pgcidl.evaluation.intervals import Values
from pgcidl.features.bags import BagArrays
from pgcidl.features.file import FeatureHeader
from pgcidl.features.loading import on_device
from pgcidl.features.tissue_types import TissueTypes
from pgcidl.fine.map import FineMap
from pgcidl.fine.measurements import Measurements
from pgcidl.fine.raster import CellRaster
from pgcidl.fine.splitting import PAINTED_SCORE, Cells, fine_map, map_by_slopes
from pgcidl.inference.fine import measure_tiles
from pgcidl.models.abilities import Spatial
from pgcidl.models.classifier import Ensemble, Explanation, FactorMap, mean_cell_rows
from pgcidl.models.maps import Masks, removal_curves
from pgcidl.models.training_set import sampled_moments
from pgcidl.results.answers import Answer
from pgcidl.results.slide import HIGHEST, LOWEST, Example, Factor, SlideResult, TypeSums
from pgcidl.runs.model import ModelFolder
from pgcidl.runs.slides import position_columns
from pgcidl.targets.base import Calibrator, Target

ByFold = Mapping[int, BagArrays]  # a slide's features for each fold that predicts it

_EMBEDDINGS_HAVE_NO_MAP = "There is no map, because the model takes one embedding for each slide."
_NO_SCORES = "There is no map, because the module gives no score for each tile."
_EXTREMES = 4
_TYPICAL = 0.5, 0.25, 0.75
_NO_POSITIONS = Notice(
    "no_positions",
    "The model learnt to share evidence between neighbouring tiles, and these have no positions.",
    "Their probabilities are unreliable.",
    "grave",
)
_ENCODER_SAW = Notice(
    "encoder_saw_slide",
    "The encoder was trained or validated on the predicted tissue, so the results are too good.",
    severity="grave",
)


@dataclass(frozen=True)
class SlideFeatures:
    """One slide as each fold that predicts it sees it. With `cells`, its map is fine."""

    slide_id: str
    header: FeatureHeader
    arrays: ByFold
    cells: Mapping[int, CellCode] | None = None

    @property
    def coords(self) -> NDArray[np.int64] | None:
        return next(iter(self.arrays.values())).coords


@dataclass(frozen=True)
class LoadedBag:
    """One bag on a device, with the folds' classifiers that predict it together."""

    ensemble: Ensemble
    calibrator: Calibrator

    def explain(self) -> Explanation:
        """The explanation of the shifted logits, with the map of the answer that they give."""
        calibrator = self.calibrator
        found = self.ensemble.explain(lambda logits: calibrator.decide(calibrator.shifted(logits)))
        return found.shifted(calibrator.shift, calibrator.gain)

    def fine_map(self, cells: Cells, tiles: Explanation, rows: slice, shown: int) -> FineMap:
        """The fine map of the slide that has these `rows` of the bag's tiles."""
        if tiles.slide_scores:
            return fine_map(cells, tiles, tiles.slide_scores, shown)
        lesions = self.ensemble.classifiers[0].head.task.lesion_classes
        return map_by_slopes(cells, tiles, self._gains[:, rows], shown, lesions)

    @cached_property
    def _gains(self) -> Values:
        return self.calibrator.gain * self.ensemble.gains()

    def logits_from(self, kept: Masks) -> Values:
        """The shifted logits if the bag had only the tiles of each mask: (M, N) -> (M, C)."""
        return self.calibrator.shifted(self.ensemble.logits_of_parts(kept))


class Predictor:
    """A stored model, loaded and ready to answer. Every result repeats its `caveats`."""

    def __init__(self, model: ModelFolder, caveats: Sequence[Notice] = ()) -> None:
        folds = range(model.card.members)
        self.model = model
        self.classifiers = [model.classifier(fold).requires_grad_(False) for fold in folds]
        self.tissue_types = None if self.why_no_map else model.tissue_types()
        self._caveats = caveats
        self._profiles = [model.profile(fold) for fold in folds]
        self._score_limit = model.score_limit()
        self._calibrators: dict[tuple[int, ...], Calibrator] = {}

    @property
    def why_no_map(self) -> str:
        """The sentence that says why this model has no map, or "" if it has one."""
        if self.model.card.encoder.is_embedding:
            return _EMBEDDINGS_HAVE_NO_MAP
        return "" if self.classifiers[0].head.traits.has_map else _NO_SCORES

    def calibrator(self, folds: tuple[int, ...]) -> Calibrator:
        if folds not in self._calibrators:
            self._calibrators[folds] = self.model.calibration(folds)
        return self._calibrators[folds]

    def load(self, slides: Sequence[ByFold], device: torch.device) -> LoadedBag:
        """Join the slides' tiles into one bag. Folds with a frozen encoder share one copy."""
        folds = tuple(slides[0])
        distinct = folds if self.model.card.end_to_end else folds[:1]
        bags = [on_device([slide[fold] for slide in slides], device) for fold in distinct]
        classifiers = [self.classifiers[fold].to(device) for fold in folds]
        bags *= len(folds) // len(bags)
        return LoadedBag(Ensemble(classifiers, bags), self.calibrator(folds))

    def predict(
        self,
        slides: Sequence[SlideFeatures],
        device: torch.device,
        *,
        for_maps: bool = True,
        by_fold: bool = False,
    ) -> Iterator[SlideResult]:
        """Predict one bag, which is one slide or a patient's slides.

        If it is not `for_maps`, there is no table of tiles, and no model runs again for the curves.
        With `by_fold`, folds that predict together also each give their own answer.
        """
        target = self.model.card.target
        folds = tuple(slides[0].arrays)
        bag = self.load([slide.arrays for slide in slides], device)
        calibrator = bag.calibrator
        whole = bag.explain()
        traits = whole.traits
        shown = calibrator.heatmap_output(whole.logits)
        score_name = traits.score_name.format(label=target.number_name or target.outputs[shown])
        unit = traits.even_score(len(whole.scores))
        curves = None
        if not self.why_no_map and (for_maps or traits.scores_tiles_alone):
            curves = removal_curves(
                whole.scores[:, shown],
                lambda kept: calibrator.values(bag.logits_from(kept))[:, shown],
            )
        apart = self._answers_apart(bag, folds) if by_fold and len(folds) > 1 else None
        start = 0
        for slide in slides:
            header = slide.header
            rows = slice(start, start + header.tiles)
            start = rows.stop
            tiles = whole.of_tiles(rows)
            found = tiles.factor_map
            cells = self._decoded(slide, slide.cells) if slide.cells else None
            fine = fine_score_name = None
            if cells:
                fine = bag.fine_map(cells, tiles, rows, shown)
                fine_score_name = PAINTED_SCORE if cells.rows.has_tissue_classifier else score_name
                measured = Measurements.of_map(fine.factors, cells.cell_um)
            else:
                factors = found.factors if found else None
                measured = measure_tiles(header.geometry, slide.coords, factors, header.tiles)
            result = SlideResult(
                slide_id=slide.slide_id,
                **_provenance(header),
                unlikeness=self._unlikeness(slide.arrays),
                bag=tuple(other.slide_id for other in slides),
                models=len(folds),
                answer=calibrator.answer(tiles.logits),
                bias=None if tiles.bias is None else _by_output(target, tiles.bias),
                score_class=target.outputs[shown],
                score_name=score_name,
                scores_are_signed=traits.scores_are_signed,
                scores_are_evidence=traits.score_kind == "evidence",
                score_limit=self._score_limit and self._score_limit * unit,
                score_threshold=calibrator.score_threshold(shown),
                faithfulness=curves.area if curves else None,
                removal_curves=curves,
                factors=_factors(found, fine, measured, target, calibrator) if found else None,
                examples=_examples(tiles, shown, target),
                vector=tiles.vector.tolist(),
                caveats=(*self._caveats, *self._doubts(slide), *calibrator.shortfalls()),
                by_fold=apart,
                measurements=measured,
                fine=fine,
                fine_px=cells.raster.cell_px if cells else None,
                fine_score_name=fine_score_name,
            )
            if self.why_no_map:
                result = result.without_map()
            elif for_maps:
                result = replace(result, table=_tile_table(tiles, shown, target, slide))
            if for_maps and self.tissue_types:
                result = _with_types(result, self.tissue_types, tiles, slide)
            yield result

    def _doubts(self, slide: SlideFeatures) -> Iterator[Notice]:
        if slide.header.encoder_saw_slide:
            yield _ENCODER_SAW
        heads = [self.classifiers[fold].head for fold in slide.arrays]
        smooths = any(isinstance(head, Spatial) and head.uses_positions() for head in heads)
        if smooths and not (slide.header.geometry or self.why_no_map):
            yield _NO_POSITIONS

    def _decoded(self, slide: SlideFeatures, codes: Mapping[int, CellCode]) -> Cells:
        """A slide's cells, with the mean evidence of the folds that predict it."""
        arrays = slide.arrays
        first = next(iter(arrays))
        joint = mean_cell_rows([self.classifiers[fold] for fold in arrays])
        rows = {first: joint.rows}  # folds with a frozen encoder share one code
        if self.model.card.end_to_end:
            rows = {fold: self.classifiers[fold].cell_rows().rows / len(arrays) for fold in arrays}
        planes = (codes[f].evidence(arrays[f].features, rows[f].float().numpy()) for f in rows)
        geometry = slide.header.geometry
        assert geometry and geometry.mpp and slide.coords is not None
        raster = CellRaster(geometry, slide.coords, codes[first].shape.side)
        if slide.header.region:
            raster.cut_to(slide.header.region.area)
        cell_um = raster.cell_px * geometry.mpp
        return Cells(raster, reduce(np.add, planes), codes[first].paleness, joint, cell_um)

    def _answers_apart(self, bag: LoadedBag, folds: tuple[int, ...]) -> dict[int, Answer]:
        answers = {}
        for fold, logits in zip(folds, bag.ensemble.logits_by_member(), strict=True):
            calibrator = self.calibrator((fold,))
            answers[fold] = calibrator.answer(calibrator.shifted(logits))
        return answers

    def _unlikeness(self, slide: ByFold) -> float | None:
        """How far the slide is out of distribution, as the mean over the folds."""
        distances = []
        for fold, arrays in slide.items():
            if profile := self._profiles[fold]:
                distances.append(profile.unlikeness(sampled_moments(arrays.features)))
        return float(np.mean(distances)) if distances else None


def _provenance(header: FeatureHeader) -> dict[str, Any]:
    """The fields of a result that say where its tiles came from."""
    geometry = header.geometry
    return {
        "source": header.source,
        "width": geometry and geometry.width_px,
        "height": geometry and geometry.height_px,
        "mpp": geometry and geometry.mpp,
        "tile_size": geometry and geometry.side_px,
        "in_microns": bool(geometry and geometry.in_microns),
        "has_partial_tiles": bool(geometry and geometry.has_partial_tiles),
        "bounds_origin": header.bounds_origin,
        "tile_um": header.tiling.tile_um,
        "tile_px": header.tiling.tile_px or None,
        "tiles": header.tiles,
        "damaged_tiles": header.damaged_tiles,
        "stain": header.stain,
        "left_out": header.left_out,
        "region": header.region,
    }


def _by_output(target: Target, values: Values) -> dict[str, float]:
    return dict(zip(target.outputs, values.tolist(), strict=True))


def _factors(
    found: FactorMap,
    fine: FineMap | None,
    measured: Measurements,
    target: Target,
    calibrator: Calibrator,
) -> dict[str, Factor]:
    """Each factor's record. Its area and weight are those of the map that is shown."""
    weights = found.weights if fine is None or fine.weights is None else fine.weights
    factors = {}
    for index, name in enumerate(target.factors):
        inside = found.factors == index
        without = found.logits_without[index]
        factors[name] = Factor(
            tiles=int(inside.sum()),
            area_mm2=measured.amounts[index] if measured.is_scaled else None,
            effect=float(found.effects[index]),
            weight=float(weights[index]),
            without=None if without is None else calibrator.answer(without),
            agreement=float(found.agreement[inside].mean()) if inside.any() else None,
        )
    return factors


def _tile_table(
    tiles: Explanation, shown: int, target: Target, slide: SlideFeatures
) -> pd.DataFrame:
    """The columns of `tiles.csv`. `shown` is the heatmap's output. What is unknown is None."""
    found = tiles.factor_map
    columns = position_columns(slide.coords, slide.header.geometry) | {
        "factor": found and np.take(target.factors, found.factors),
        "score": tiles.scores[:, shown],
    }
    parts = tiles.contributions
    for index, name in enumerate(target.outputs):
        columns[f"contribution_{name}"] = None if parts is None else parts[:, index]
    columns["agreement"] = found and found.agreement
    columns |= {f"score_{name}": tiles.scores[:, n] for n, name in enumerate(target.outputs)}
    return pd.DataFrame(columns)


def _with_types(
    result: SlideResult, types: TissueTypes, tiles: Explanation, slide: SlideFeatures
) -> SlideResult:
    typed = types.of(next(iter(slide.arrays.values())).features)
    numbers = typed.types - 1
    added = None
    if tiles.contributions is not None:
        by_output = [np.bincount(numbers, c, types.count).tolist() for c in tiles.contributions.T]
        added = dict(zip(result.answer.logits, by_output, strict=True))
    return replace(
        result,
        table=result.table.assign(tissue_type=typed.types),
        tissue_types=TypeSums(np.bincount(numbers, minlength=types.count).tolist(), added),
        tile_vectors=typed.vectors,
    )


def _examples(tiles: Explanation, shown: int, target: Target) -> tuple[Example, ...]:
    """The heatmap's extremes, and each factor's tiles at the quartiles of its scores."""
    scores = tiles.scores[:, shown]
    falling = np.argsort(-scores, kind="stable")
    high = scores > 0 if tiles.traits.scores_are_signed else scores >= np.median(scores)
    chosen = {
        HIGHEST: falling[high[falling]][:_EXTREMES],
        LOWEST: falling[~high[falling]][::-1][:_EXTREMES],
    }
    for index, name in enumerate(target.factors):
        rows = falling[tiles.factor_map.factors[falling] == index] if tiles.factor_map else ()
        if len(rows):
            chosen[name] = np.take(rows, [*dict.fromkeys(int(q * len(rows)) for q in _TYPICAL)])
    return tuple(Example(role, tile) for role, rows in chosen.items() for tile in rows.tolist())
