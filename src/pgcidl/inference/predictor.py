"""From a stored model and a bag's features to each slide's result. It reads the model only."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from pgcidl._units import Geometry
from pgcidl.evaluation.metrics import Indices, Values
from pgcidl.evaluation.predictions import Answer
from pgcidl.evaluation.profile import moments, sampled_rows
from pgcidl.features.bags import BagArrays
from pgcidl.features.file import FeatureHeader
from pgcidl.features.loading import on_device
from pgcidl.fine.measurements import Measurements
from pgcidl.fine.raster import CellRaster, Plane
from pgcidl.fine.splitting import PAINTED_SCORE, Cells, fine_map
from pgcidl.inference.fine import measure_tiles
from pgcidl.inference.tile_table import choose_examples, tile_table
from pgcidl.models.ensemble import Ensemble, FactorMap, Masks, mean_cell_rows
from pgcidl.models.faithfulness import removal_curves
from pgcidl.runs.model import ModelFolder
from pgcidl.runs.slide import Factor, SlideResult
from pgcidl.targets.base import Calibrator, Target

ByFold = Mapping[int, BagArrays]  # a slide's features for each fold that predicts it


@dataclass(frozen=True)
class LoadedBag:
    """One bag on a device, with the folds' classifiers that predict it together."""

    ensemble: Ensemble
    target: Target
    calibration: Calibrator

    def answer(self, logits: Values) -> Answer:
        return self.target.answer(logits, self.calibration)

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
        planes: Mapping[str, Plane] | None = None,
    ) -> list[SlideResult]:
        """Predict one bag, which is one slide or a patient's slides, by their ids.

        If it is not `for_maps`, there is no table of tiles, and no model runs again for the curves.
        With `by_fold`, folds that predict together also each give their own answer.
        With each slide's `planes` of cells, the results have fine maps.
        """
        bag = self.load([arrays for _, arrays in slides.values()], device)
        whole = bag.ensemble.explain().shifted(bag.calibration.shift, bag.calibration.gain)
        target, shown, curves = bag.target, bag.target.heatmap_output(whole.logits), None
        if for_maps or self.classifiers[0].head.scores_tiles_alone:
            curves = removal_curves(whole.scores[:, shown], lambda k: bag.values_from(k)[:, shown])
        folds = tuple(next(iter(slides.values()))[1])
        apart = self._answers_apart(bag, folds) if by_fold and len(folds) > 1 else None
        gains = bag.calibration.gain * bag.ensemble.gains() if planes else None
        results, start = [], 0
        for slide_id, (header, arrays) in slides.items():
            own = whole.of_tiles(rows := slice(start, start := start + header.tiles))
            geometry, coords = header.geometry, next(iter(arrays.values())).coords
            result = SlideResult(
                slide_id=slide_id,
                source=header.source,
                width=geometry.width_px if geometry else None,
                height=geometry.height_px if geometry else None,
                mpp=geometry.mpp if geometry else None,
                tile_size=geometry.side_px if geometry else None,
                in_microns=bool(geometry and geometry.in_microns),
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
                score_name=own.score_name.format(label=target.output_name(target.outputs[shown])),
                scores_are_signed=own.scores_are_signed,
                faithfulness=curves.area if curves else None,
                removal_curves=curves,
                factors=_factors(own.factor_map, header, bag) if own.factor_map else None,
                examples=choose_examples(own, shown, target),
                vector=own.vector.tolist(),
                by_fold=apart,
                left_out=header.left_out,
            )
            if planes and gains is not None and geometry and coords is not None:
                cells = _cells(bag, geometry, coords, planes[slide_id])
                normal = self.classifiers[0].head.task.normal_class
                fine = fine_map(cells, own, gains[:, rows], shown, normal)
                measured = Measurements.of_map(fine.factors, cells.cell_um)
                result = replace(
                    result,
                    fine=fine,
                    fine_px=cells.raster.cell_px,
                    measurements=measured,
                    fine_score_name=PAINTED_SCORE if cells.rows.paints else result.score_name,
                )
            else:
                factors = own.factor_map.factors if own.factor_map else None
                result = replace(
                    result, measurements=measure_tiles(geometry, coords, factors, header.tiles)
                )
            if for_maps:
                table = tile_table(own, shown, target, geometry, coords)
                result = replace(result, table=table)
            results.append(result)
        return results

    def _answers_apart(self, bag: LoadedBag, folds: tuple[int, ...]) -> dict[int, Answer]:
        answers = {}
        for fold, logits in zip(folds, bag.ensemble.logits_by_member(), strict=True):
            calibration = self.calibration((fold,))
            answers[fold] = bag.target.answer(_shifted(logits, calibration), calibration)
        return answers

    def _unlikeness(self, slide: ByFold) -> float | None:
        """How far the slide is out of distribution, as the mean over the folds."""
        distances = [
            profile.unlikeness(moments(arrays.features[sampled_rows(len(arrays.features))]))
            for fold, arrays in slide.items()
            if (profile := self._profiles[fold])
        ]
        return float(np.mean(distances)) if distances else None


def _cells(bag: LoadedBag, geometry: Geometry, coords: Indices, planes: Plane) -> Cells:
    assert geometry.mpp
    raster = CellRaster(geometry, coords, planes.shape[-1])
    return Cells(
        raster, planes, mean_cell_rows(bag.ensemble.classifiers), raster.cell_px * geometry.mpp
    )


def _shifted(logits: Values, calibration: Calibrator) -> Values:
    return calibration.gain * logits + calibration.shift


def _factors(found: FactorMap, header: FeatureHeader, bag: LoadedBag) -> dict[str, Factor]:
    factors, tile_area = {}, header.geometry.tile_area_mm2 if header.geometry else None
    for index, name in enumerate(bag.target.factors):
        own, without = found.factors == index, found.logits_without[index]
        tiles = int(own.sum())
        factors[name] = Factor(
            tiles=tiles,
            area_mm2=tile_area and tiles * tile_area,
            effect=float(found.effects[index]),
            weight=float(found.weights[index]),
            without=None if without is None else bag.answer(without),
            agreement=float(found.agreement[own].mean()) if tiles else None,
        )
    return factors
