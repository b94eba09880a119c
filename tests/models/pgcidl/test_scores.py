import numpy as np
import torch
from models.pgcidl.planted import SIDE, any_slide, random_slide
from scipy import ndimage
from scipy.spatial.distance import cdist

from pgcidl.models.pgcidl.scores import beside, grown
from pgcidl.models.pgcidl.smoothing import Smoother


@any_slide
def test_regions_are_those_that_scipy_labels(seed, tiles):
    values, cells = random_slide(seed, tiles)
    seeds = values[:, 0] > 3
    allowed = values[:, 1] > -1
    where = tuple((cells + 3).T)
    image = np.zeros((SIDE, SIDE), bool)
    image[where] = allowed
    labels = ndimage.label(image)[0][where].reshape(-1)
    wanted = np.isin(labels, labels[(seeds & allowed).numpy()])
    assert grown(seeds, allowed, Smoother(cells, torch.float32)).tolist() == wanted.tolist()


@any_slide
def test_beside_a_tumour_are_the_other_tiles_within_two_of_it(seed, tiles):
    values, cells = random_slide(seed, tiles)
    tumour = values[:, 0] > 3
    is_near = (cdist(cells, cells[tumour], "sqeuclidean") <= 5).any(1)
    wanted = is_near & ~tumour.numpy()
    assert beside(tumour, Smoother(cells, torch.float32)).tolist() == wanted.tolist()


def test_without_positions_all_tiles_touch():
    allowed = torch.tensor([True, False, True])
    first, second, _ = torch.eye(3, dtype=torch.bool)
    assert grown(first, allowed, None).tolist() == [True, False, True]
    assert not grown(second, allowed, None).any()
    assert beside(first, None).tolist() == [False, True, True]
