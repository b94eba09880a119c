"""Training each fold end to end: from the warm start to the stored encoder."""

import copy
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pgcidl import formats
from pgcidl._console import Advance, progress
from pgcidl._errors import PgcidlError
from pgcidl._notices import Notices
from pgcidl.compute.cache import unchanged
from pgcidl.compute.executors import HEAVY
from pgcidl.compute.runtime import Runtime
from pgcidl.dataset.check import encode
from pgcidl.dataset.folds import Fold
from pgcidl.encoders.encoder import Encoder
from pgcidl.evaluation.intervals import Values
from pgcidl.features.extractor import Extractor
from pgcidl.features.loading import BagReader, one_by_one
from pgcidl.models.classifier import Classifier
from pgcidl.models.training_set import moments, sampled_moments, sampled_rows
from pgcidl.runs.run import Epoch
from pgcidl.slides.stream import Tiles
from pgcidl.training.encoder_trainer import Checkpoint, EncoderTrainer
from pgcidl.training.fine_tuning import FineTuner
from pgcidl.training.folds import FoldRunner
from pgcidl.training.outlines import MarkedTiles
from pgcidl.training.recipes import EndToEndRecipe
from pgcidl.training.steps import FoldResult, NotFiniteError, seeded
from pgcidl.training.whole_slides import WholeSlideTrainer

CHECKPOINTS = "checkpoints"
_MAX_GROWTH = 2  # of the vectors' length, without a warning


@dataclass(frozen=True, kw_only=True)
class EndToEndFoldRunner(FoldRunner):
    """Trains a copy of the `pretrained` encoder with each fold's head.

    `marked` has the outlined slides' tiles.
    """

    pretrained: Encoder
    recipe: EndToEndRecipe
    marked: Mapping[str, MarkedTiles]

    def work(self, fold: Fold, runtime: Runtime) -> int:
        return 0 if runtime.executor(HEAVY).is_local else 1  # a local fold shows its own progress

    def _fits_once(self, fold: Fold) -> bool:
        return False  # the trained encoder needs slides that it has not learnt

    def read_bags(self, runtime: Runtime) -> None:
        """Keep no frozen features in memory, because the encoder needs the room."""

    def fit(
        self, runtime: Runtime, fold_index: int, advance: Advance, shared: BagReader | None = None
    ) -> list[Epoch]:
        cohort = self.training.cohort
        fold = self.training.splits.folds[fold_index]
        key = formats.checkpoint_key(fold_index, fold.train, fold.val)
        folder = self.model.path.parent / CHECKPOINTS / key
        encoder = copy.deepcopy(self.pretrained).to(runtime.device)
        seen = cohort.only(fold.train + fold.val).slides
        states: dict[Path, str] = {}
        for slide in seen:
            states |= slide.tileset.states if slide.tileset else {}
        try:
            with unchanged(states):
                result = self._encoder_trainer(fold_index, encoder, runtime, folder).fit()
        except NotFiniteError as error:
            raise PgcidlError(
                f"{error.cause} The last good checkpoint is kept in {folder}. Start again with "
                "another --out, and a lower --encoder-lr, --precision float32 or without that "
                "slide."
            ) from error
        has_learnt = _encoder_learnt(result.history)
        if has_learnt:
            encoder.spec = encoder.spec.tuned_on(slide.fingerprint(runtime.cache) for slide in seen)
        self.model.save_encoder(fold_index, encoder)

        def reader(slide_ids: Sequence[str]) -> BagReader:
            slides = cohort.only(slide_ids)
            if slides.slides:
                slides = encode(slides, Extractor(encoder, runtime), runtime)
            for slide in slides.slides:
                if slide.error:  # the fold cannot be calibrated without it
                    raise slide.error
            return one_by_one(self.loader(slides.features, runtime))

        def moments_of(slide_id: str) -> Values:
            if not has_learnt and slide_id in cohort.features:  # so its features still hold
                return sampled_moments(cohort.features[slide_id].read().features)
            tiles = self._tiles[slide_id]
            sample = tiles[sampled_rows(len(tiles))]
            return moments(runtime.worker.encode(encoder, sample).cpu().numpy())

        self.store(fold_index, result, reader, moments_of)
        shutil.rmtree(folder)
        return result.history

    @cached_property
    def _tiles(self) -> dict[str, Tiles]:
        """Each slide's tiles, without those that encoding found to be damaged."""
        cohort = self.training.cohort
        tiles = {slide.slide_id: slide.tileset.tiles for slide in cohort.usable if slide.tileset}
        for slide_id, file in cohort.features.items():
            if file.header.damaged_tiles:
                tiles[slide_id] = replace(tiles[slide_id], coords=file.read_coords())
        return tiles

    def _encoder_trainer(
        self, fold_index: int, encoder: Encoder, runtime: Runtime, folder: Path
    ) -> EncoderTrainer:
        fold = self.training.splits.folds[fold_index]
        splits = self.training.splits.for_loss(fold)
        rng = self.rng(fold_index)
        with seeded(rng, runtime.device):
            classifier = self.model.card.untrained_classifier().to(runtime.device)
        names = splits.truths_of(fold.train + fold.val)
        shared: dict[str, Any] = {
            "classifier": classifier,
            "encoder": encoder,
            "target": splits.target,
            "recipe": self.recipe,
            "slides": {name: [self._tiles[s] for s in splits.slides_of[name]] for name in names},
            "train": splits.truths_of(fold.train),
            "val": splits.truths_of(fold.val),
            "worker": runtime.worker,
            "checkpoint": Checkpoint(folder),
            "seed": int(rng.integers(2**62)),
            "balanced": self.training.settings.target.class_weighting,
        }
        if not self.recipe.starts_warm:
            return WholeSlideTrainer(**shared)

        def warm_start() -> tuple[Classifier, FoldResult]:
            with progress("Warming the head", FoldRunner.work(self, fold, runtime)) as advance:
                return self.fit_head(fold_index, runtime, advance)

        return FineTuner(
            **shared,
            pretrained=copy.deepcopy(encoder),
            frozen=self.loader(self.training.cohort.features, runtime),
            warm_start=warm_start,
            marked=[self.marked[name] for name in fold.train if name in self.marked],
        )


def warn_of_outcome(history: Mapping[str, list[Epoch]], notices: Notices) -> None:
    for name, epochs in history.items():
        where = f"In round {name}" if len(history) > 1 else "In training,"
        if not _encoder_learnt(epochs):
            notices.note(
                "encoder_kept",
                f"{where} the trained encoder did clearly worse on the validation slides, so the "
                "encoder was kept as it came.",
            )
        # A trained encoder can lower PG-CIDL's loss merely by making its vectors longer.
        growth = max(epoch.feature_norm for epoch in epochs) / (epochs[0].feature_norm or 1)
        if growth > _MAX_GROWTH:
            notices.note(
                "vectors_grew",
                f"{where} the encoder's vectors grew {growth:.1f} times longer, so the training "
                "loss may have fallen for that reason alone. Go by the validation loss.",
            )


def _encoder_learnt(history: Sequence[Epoch]) -> bool:
    return any(epoch.kept and epoch.end_to_end for epoch in history)
