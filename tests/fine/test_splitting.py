import numpy as np
import pytest
import torch

from pgcidl._units import Geometry
from pgcidl.fine.map import TUMOUR
from pgcidl.fine.raster import CellRaster
from pgcidl.fine.splitting import Cells, fine_map
from pgcidl.models.bag import Bag
from pgcidl.models.classifier import Classifier, Ensemble, mean_cell_rows
from pgcidl.models.contract import Task
from pgcidl.models.registry import build_model

SIDE_PX, CELLS = 96, 12
NORMAL, LESION = 0, 1


def mapped(width_px, answer, paleness=0.5):
    """The fine map of 3 × 3 tiles, of which only the last has a high score."""
    head = build_model("pgcidl-v3", Task(1, 2, NORMAL), {"smoothing": "off"})
    head.weight.data.fill_(1)
    head.normal.fill_(-5)
    classifiers = [Classifier(head).eval()]
    places = np.stack(np.divmod(np.arange(9), 3), 1)
    scores = np.r_[np.full(8, -5), 9].astype(np.float32)
    bag = Bag(torch.from_numpy(scores[:, None]), torch.from_numpy(places))
    tiles = Ensemble(classifiers, [bag]).explain(lambda logits: answer)

    planes = np.zeros((9, 2, CELLS, CELLS), np.float32)
    planes[:, 0] = scores[:, None, None]
    pale = np.full((9, CELLS, CELLS), 128, np.uint8)
    pale[-1] = round(255 * paleness)
    geometry = Geometry(width_px, width_px, 1.0, SIDE_PX, False, True)
    raster = CellRaster(geometry, places * SIDE_PX, CELLS)
    cells = Cells(raster, planes, pale, mean_cell_rows(classifiers), 8.0)
    return fine_map(cells, tiles, tiles.slide_scores, LESION), tiles


@pytest.mark.parametrize("paleness", [0.5, 1.0], ids=["stained", "pale"])
@pytest.mark.parametrize("width_px", [288, 200], ids=["whole tile", "one cell of it"])
def test_the_tile_that_makes_the_answer_a_lesion_is_always_shown(width_px, paleness):
    fine, tiles = mapped(width_px, LESION, paleness)
    assert fine.factors[-1, -1] == TUMOUR
    assert fine.weights[0] > 0
    assert not (fine.factors[:CELLS] == TUMOUR).any()
    assert fine.contributions.sum((1, 2)) == pytest.approx(tiles.logits, abs=1e-3)


def test_an_answer_of_normal_shows_no_tumour_however_high_a_cell_scores():
    fine, _ = mapped(288, NORMAL)
    assert fine.scores.max() > 5
    assert not (fine.factors == TUMOUR).any()
    assert fine.weights[0] == 0
