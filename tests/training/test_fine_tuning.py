"""The warm recipe's steps, and its choice between the trained and the frozen model."""

import shutil

import numpy as np
import pytest
import torch
from glands import VALUES, mask_of, token_spec
from scipy import stats
from sklearn.metrics import f1_score
from support import json_of

from pgcidl.compute.two_pass import View, vectors
from pgcidl.compute.worker import Worker
from pgcidl.encoders.encoder import load_pretrained
from pgcidl.evaluation.calibration import LabelledLogits
from pgcidl.fine.map import FineMap
from pgcidl.models.bag import Bag
from pgcidl.targets.classes import Classes
from pgcidl.training import fine_tuning
from pgcidl.training.fine_tuning import (
    FineTuner,
    KeptFeatures,
    brought_up_to_date,
    is_clearly_worse,
)

CLASSES = Classes(("normal", "tumour"), "normal").target()


def tuned(steps):
    return {"end_to_end": True, "epochs": None, "steps": steps}


@pytest.fixture
def steps_taken(monkeypatch):
    """Each step's draws."""
    taken = []
    anchor_loss = FineTuner._anchor_loss

    def noting(self, draws, *rest):
        taken.append(draws)
        return anchor_loss(self, draws, *rest)

    monkeypatch.setattr(FineTuner, "_anchor_loss", noting)
    return taken


def test_a_step_has_a_few_tiles_of_both_classes_and_none_from_validation(
    train, tmp_path, steps_taken
):
    out = train(tmp_path, **tuned(6)).out
    assert len(steps_taken) == 6
    for draws in steps_taken:
        assert [len(draw.rows) for draw in draws] == [4] * 8
        assert sum(int(draw.name[1:]) % 2 for draw in draws) == 4
    seen = {draw.name for draws in steps_taken for draw in draws}
    assert seen == set(json_of(out / "run.json")["splits"][0]["train"])


def test_a_lesions_tiles_are_drawn_more_often_than_their_share(train_fine, tmp_path, steps_taken):
    train_fine(tmp_path, maps="none", **tuned(10))
    chances = [draw.chances for draws in steps_taken for draw in draws if int(draw.name[1:]) % 2]
    even = 4 / 99  # a slide has 11 × 9 tiles
    assert (torch.cat(chances) > 1.5 * even).float().mean() > 0.3
    assert torch.cat(chances).min() >= 0.99 * even / 2


def test_renewed_rows_replace_the_frozen_ones_and_leave_the_cached_bag_alone():
    frozen = torch.zeros(5, 2)
    kept = KeptFeatures(lambda name: Bag(frozen), {})
    kept.renew("a", torch.tensor([0, 3]), torch.ones(2, 2))
    kept.renew("a", torch.tensor([3, 4]), torch.full((2, 2), 2.0))
    assert kept.bag("a").stored[:, 0].tolist() == [1, 0, 0, 2, 2]
    assert not kept.bag("b").stored.any()
    assert not frozen.any()


def test_tiles_that_were_not_drawn_move_with_those_that_stand_for_them():
    chances = torch.tensor([1.0, 1 / 9])  # the first tile stands only for itself
    fresh = torch.tensor([[11.0], [1.0]])
    bag = brought_up_to_date(Bag(torch.zeros(10, 1)), torch.tensor([0, 5]), fresh, chances)
    assert bag.stored[:, 0].tolist() == pytest.approx([11, 2, 2, 2, 2, 1, 2, 2, 2, 2])


def test_cells_lie_as_on_the_slide_however_their_tile_was_turned(monkeypatch):
    monkeypatch.setattr("pgcidl.compute.two_pass.jittered", lambda pixels, generators: pixels)
    encoder = load_pretrained(token_spec(), 32)
    plain_cells = np.random.default_rng(0).integers(0, 256, (24, 4, 4, 3), np.uint8)
    tiles = plain_cells.repeat(8, 1).repeat(8, 2)
    coords = np.arange(48).reshape(24, 2)
    found = vectors(encoder, tiles, coords, View(augment=True, cells=True))
    torch.testing.assert_close(found, vectors(encoder, tiles, coords, View(cells=True)))
    torch.testing.assert_close(found.mean((1, 2)), encoder(tiles))


@pytest.mark.parametrize("harm", [-0.3, 0, 0.3, 1])
def test_harm_is_judged_by_a_paired_t_test(harm):
    rng = np.random.default_rng(0)
    for _ in range(20):
        before = rng.normal(1, 1, 12)
        after = before + rng.normal(-harm, 0.7, 12)
        sides = ([LabelledLogits([0, logit], 1) for logit in side] for side in (after, before))
        test = stats.ttest_rel(*np.logaddexp(0, [-after, -before]), alternative="greater")
        assert is_clearly_worse(CLASSES, *sides) == (test.pvalue < 0.1)


@pytest.mark.parametrize("outlined", [20, 1])
def test_outlines_of_training_slides_reach_the_encoder(
    train_fine, glands, tmp_path, monkeypatch, outlined
):
    drawn = []
    draw = fine_tuning.draw_marked
    sizes = []
    backpropagate = Worker.backpropagate

    def drawing(*arguments):
        drawn.append(draw(*arguments))
        return drawn[-1]

    def counting(self, encoder, tiles, view, gradients):
        sizes.append(int(gradients.flatten(1).any(1).sum()))
        backpropagate(self, encoder, tiles, view, gradients)

    monkeypatch.setattr(fine_tuning, "draw_marked", drawing)
    monkeypatch.setattr(Worker, "backpropagate", counting)
    masks = tmp_path / "masks"
    masks.mkdir()
    for path in sorted(glands.masks.iterdir())[1:][:outlined]:
        shutil.copy(path, masks)
    out = train_fine(tmp_path / "run", outlines=masks, mask_values=VALUES, **tuned(8)).out
    marked = [sum(len(own.tiles) for own in step) for step in drawn]
    assert marked == [32 if outlined > 1 else 11] * 8  # an eighth of its tiles
    assert sizes[-8:] == [32 + count for count in marked]
    used = {own.tiles.path.stem for step in drawn for own in step}
    assert used <= set(json_of(out / "run.json")["splits"][0]["train"])
    found = FineMap.read(out / "slides" / "g17").factors.repeat(8, 0).repeat(8, 1)
    wanted = mask_of(17)
    assert f1_score(wanted.ravel() == 1, found[: len(wanted), : wanted.shape[1]].ravel() == 1) > 0.7
