"""From a stored model and a bag's features to each slide's result. It reads the model only."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
import torch

from pgcidl.encoders.cell_code import CellCode
from pgcidl.evaluation.metrics import Values
from pgcidl.evaluation.predictions import Answer
from pgcidl.features.bags import BagArrays
from pgcidl.features.file import FeatureHeader
from pgcidl.features.loading import on_device
from pgcidl.fine.cells import Cells
from pgcidl.fine.map import FineMap
from pgcidl.fine.measurements import Measurements
from pgcidl.fine.raster import CellRaster
from pgcidl.fine.slopes import PAINTED_SCORE, map_by_slopes
from pgcidl.fine.splitting import fine_map
from pgcidl.inference.fine import measure_tiles
from pgcidl.inference.tile_table import choose_examples, tile_table
from pgcidl.models.classifier import Ensemble, Explanation, FactorMap, mean_cell_rows
from pgcidl.models.maps import Masks, removal_curves
from pgcidl.models.summary import sampled_moments
from pgcidl.runs.model import ModelFolder
from pgcidl.runs.slide import Factor, SlideResult
from pgcidl.targets.base import Calibrator, Target

ByFold = Mapping[int, BagArrays]  # a slide's features for each fold that predicts it
Codes = Mapping[int, CellCode]  # and its cells


@dataclass(frozen=True)
class LoadedBag:
    """One bag on a device, with the folds' classifiers that predict it together."""

    ensemble: Ensemble
    target: Target
    calibration: Calibrator

    def answer(self, logits: Values) -> Answer:
        return self.target.answer(logits, self.calibration)

    def explain(self) -> Explanation:
        """The explanation of the shifted logits, with the map of the answer that they give."""
        calibration = self.calibration
        found = self.ensemble.explain(
            lambda logits: self.target.decide(_shifted(logits, calibration), calibration)
        )
        return found.shifted(calibration.shift, calibration.gain)

    def fine_map(self, cells: Cells, tiles: Explanation, rows: slice, shown: int) -> FineMap:
        """The fine map of the slide that has these `rows` of the bag's tiles."""
        if tiles.slide_scores:
            return fine_map(cells, tiles, tiles.slide_scores, shown)
        lesions = self.ensemble.classifiers[0].head.task.lesion_classes
        return map_by_slopes(cells, tiles, self._gains[:, rows], shown, lesions)

    @cached_property
    def _gains(self) -> Values:
        return self.calibration.gain * self.ensemble.gains()

    def logits_from(self, kept: Masks) -> Values:
        """The shifted logits if the bag had only the tiles of each mask: (M, N) -> (M, C)."""
        return _shifted(self.ensemble.logits_of_parts(kept), self.calibration)

    def values_from(self, kept: Masks) -> Values:
        """The calibrated values, such as probabilities, in the same way."""
        return self.target.calibrated(self.logits_from(kept), self.calibration)


class Predictor:
    """A stored model, loaded and ready to answer."""

    def __init__(self, model: ModelFolder) -> None:
        self.model, folds = model, range(model.card.members)
        self.classifiers = [
            model.classifier(fold_index).requires_grad_(False) for fold_index in folds
        ]
        self._profiles = [model.profile(fold_index) for fold_index in folds]
        self._score_limit = model.score_limit()
        self._calibrations: dict[tuple[int, ...], Calibrator] = {}

    def calibration(self, folds: tuple[int, ...]) -> Calibrator:
        if folds not in self._calibrations:
            self._calibrations[folds] = self.model.calibration(folds)
        return self._calibrations[folds]

    def load(self, slides: Sequence[ByFold], device: torch.device) -> LoadedBag:
        """Join the slides' tiles into one bag. Folds with a frozen encoder share one copy."""
        folds, card = tuple(slides[0]), self.model.card
        distinct = folds if card.end_to_end else folds[:1]
        bags = [on_device([slide[fold] for slide in slides], device) for fold in distinct]
        classifiers = [self.classifiers[fold].to(device) for fold in folds]
        bags *= len(folds) // len(bags)
        return LoadedBag(Ensemble(classifiers, bags), card.target, self.calibration(folds))

    def predict(
        self,
        slides: Mapping[str, tuple[FeatureHeader, ByFold]],
        device: torch.device,
        *,
        for_maps: bool = True,
        by_fold: bool = False,
        cells: Mapping[str, Codes] | None = None,
    ) -> list[SlideResult]:
        """Predict one bag, which is one slide or a patient's slides, by their ids.

        If it is not `for_maps`, there is no table of tiles, and no model runs again for the curves.
        With `by_fold`, folds that predict together also each give their own answer.
        With each slide's `cells`, the results have fine maps.
        """
        bag = self.load([arrays for _, arrays in slides.values()], device)
        whole = bag.explain()
        target = bag.target
        shown = target.heatmap_output(whole.logits, bag.calibration)
        curves = None
        if for_maps or self.classifiers[0].head.traits.scores_tiles_alone:
            curves = removal_curves(whole.scores[:, shown], lambda k: bag.values_from(k)[:, shown])
        folds = tuple(next(iter(slides.values()))[1])
        apart = self._answers_apart(bag, folds) if by_fold and len(folds) > 1 else None
        unit = self.classifiers[0].head.traits.even_score(len(whole.scores))
        results = []
        start = 0
        for slide_id, (header, arrays) in slides.items():
            rows = slice(start, start + header.tiles)
            start = rows.stop
            own = whole.of_tiles(rows)
            geometry = header.geometry
            coords = next(iter(arrays.values())).coords
            score_name = own.traits.score_name.format(
                label=target.output_name(target.outputs[shown])
            )
            fine = fine_px = fine_score_name = None
            if cells:
                decoded = self._decoded(header, arrays, cells[slide_id])
                fine = bag.fine_map(decoded, own, rows, shown)
                fine_px = decoded.raster.cell_px
                fine_score_name = (
                    PAINTED_SCORE if decoded.rows.has_tissue_classifier else score_name
                )
                measured = Measurements.of_map(fine.factors, decoded.cell_um)
            else:
                by_tile = own.factor_map.factors if own.factor_map else None
                measured = measure_tiles(geometry, coords, by_tile, header.tiles)
            result = SlideResult(
                slide_id=slide_id,
                source=header.source,
                width=geometry.width_px if geometry else None,
                height=geometry.height_px if geometry else None,
                mpp=geometry.mpp if geometry else None,
                tile_size=geometry.side_px if geometry else None,
                in_microns=bool(geometry and geometry.in_microns),
                has_partial_tiles=bool(geometry and geometry.has_partial_tiles),
                bounds_origin=header.bounds_origin,
                tile_um=header.tiling.tile_um,
                tile_px=header.tiling.tile_px or None,
                tiles=header.tiles,
                damaged_tiles=header.damaged_tiles,
                stain=header.stain,
                unlikeness=self._unlikeness(arrays),
                bag=tuple(slides),
                models=len(arrays),
                answer=bag.answer(own.logits),
                bias=None if own.bias is None else target.by_output(own.bias),
                score_class=target.outputs[shown],
                score_name=score_name,
                scores_are_signed=own.traits.scores_are_signed,
                score_limit=self._score_limit and self._score_limit * unit,
                score_threshold=target.score_threshold(shown, bag.calibration),
                faithfulness=curves.area if curves else None,
                removal_curves=curves,
                factors=_factors(own.factor_map, fine, measured, bag) if own.factor_map else None,
                examples=choose_examples(own, shown, target),
                vector=own.vector.tolist(),
                by_fold=apart,
                measurements=measured,
                left_out=header.left_out,
                fine=fine,
                fine_px=fine_px,
                fine_score_name=fine_score_name,
            )
            if for_maps:
                table = tile_table(own, shown, target, geometry, coords)
                result = replace(result, table=table)
            results.append(result)
        return results

    def _decoded(self, header: FeatureHeader, slide: ByFold, codes: Codes) -> Cells:
        """A slide's cells, with the mean evidence of the folds that predict it."""
        first = next(iter(slide))
        joint = mean_cell_rows([self.classifiers[fold] for fold in slide])
        rows = {first: joint.rows}  # folds with a frozen encoder share one code
        if self.model.card.end_to_end:
            rows = {fold: self.classifiers[fold].cell_rows().rows / len(slide) for fold in slide}
        planes = (codes[f].evidence(slide[f].features, rows[f].float().numpy()) for f in rows)
        geometry = header.geometry
        coords = slide[first].coords
        assert geometry and geometry.mpp and coords is not None
        raster = CellRaster(geometry, coords, codes[first].shape.side)
        cell_um = raster.cell_px * geometry.mpp
        return Cells(raster, reduce(np.add, planes), codes[first].paleness, joint, cell_um)

    def _answers_apart(self, bag: LoadedBag, folds: tuple[int, ...]) -> dict[int, Answer]:
        answers = {}
        for fold, logits in zip(folds, bag.ensemble.logits_by_member(), strict=True):
            calibration = self.calibration((fold,))
            answers[fold] = bag.target.answer(_shifted(logits, calibration), calibration)
        return answers

    def _unlikeness(self, slide: ByFold) -> float | None:
        """How far the slide is out of distribution, as the mean over the folds."""
        distances = [
            profile.unlikeness(sampled_moments(arrays.features))
            for fold, arrays in slide.items()
            if (profile := self._profiles[fold])
        ]
        return float(np.mean(distances)) if distances else None


def _shifted(logits: Values, calibration: Calibrator) -> Values:
    return calibration.gain * logits + calibration.shift


def _factors(
    found: FactorMap, fine: FineMap | None, measured: Measurements, bag: LoadedBag
) -> dict[str, Factor]:
    """Each factor's record. Its area and weight are those of the map that is shown."""
    weights = found.weights if fine is None or fine.weights is None else fine.weights
    factors = {}
    for index, name in enumerate(bag.target.factors):
        own = found.factors == index
        without = found.logits_without[index]
        tiles = int(own.sum())
        factors[name] = Factor(
            tiles=tiles,
            area_mm2=measured.amounts[index] if measured.is_scaled else None,
            effect=float(found.effects[index]),
            weight=float(weights[index]),
            without=None if without is None else bag.answer(without),
            agreement=float(found.agreement[own].mean()) if tiles else None,
        )
    return factors
