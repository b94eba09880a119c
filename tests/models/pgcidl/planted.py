"""Simulated slides: Gaussian tiles, of which those of a round lesion are shifted."""

from dataclasses import replace

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.metrics import f1_score

from pgcidl.models.bag import Bag
from pgcidl.models.classifier import Classifier
from pgcidl.models.contract import Task
from pgcidl.models.pgcidl.scores import TUMOUR
from pgcidl.models.registry import build_model
from pgcidl.models.training_set import Origin
from pgcidl.targets.classes import Classes
from pgcidl.training.head import HeadTrainer

SIDE = 18
WIDTH = 8
GRID = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE))
AXES = torch.eye(WIDTH)
LESION = 2.5, 3 * AXES[0]
RIM = 5.5, 3 * AXES[1]
TWO_CLASSES = Task(WIDTH, 2, normal_class=0)
any_slide = given(seed=st.integers(0, 10**6), tiles=st.integers(1, len(GRID)))


def random_slide(seed, tiles):
    """Features, and cells with gaps between them, of which some are negative."""
    torch.manual_seed(seed)
    return 2 * torch.randn(tiles, WIDTH), GRID[torch.randperm(len(GRID))[:tiles]] - 3


def dense_kernel(cells):
    """Smoothing as a matrix (N, N), whose rows have unit length."""
    squared = cdist(cells, cells, "sqeuclidean")
    kernel = np.exp(-squared / (2 * 0.9**2)) * (squared <= 5)
    return kernel / np.linalg.norm(kernel, axis=1, keepdims=True)


def slide(*layers):
    """A bag and each tile's layer, or -1. A layer is a radius and a shift, from the centre out."""
    distance = (GRID - torch.randint(4, SIDE - 4, (2,))).float().norm(dim=1)
    truth = torch.full((len(GRID),), -1)
    features = torch.randn(len(GRID), WIDTH)
    for number, (radius, shift) in enumerate(layers):
        inside = (truth < 0) & (distance <= radius)
        truth[inside] = number
        features[inside] += shift
    return Bag(features, GRID), truth


def cohort(count, *layers_by_class):
    """Bags and their labels, with the classes in turn."""
    labels = [number % len(layers_by_class) for number in range(count)]
    return [slide(*layers_by_class[label])[0] for label in labels], labels


def trainer(bags, labels, task=TWO_CLASSES, balanced=False, **options):
    """A trainer that has fitted the default model. A bag without an origin is its own patient."""
    model = Classifier(build_model("pgcidl-v3", task, options))
    named = {
        str(n): replace(bag, origin=bag.origin or Origin(str(n))) for n, bag in enumerate(bags)
    }
    target = Classes(tuple(map(str, range(task.classes))))
    train = dict(zip(named, labels, strict=True))
    rng = np.random.default_rng(0)
    fitting = HeadTrainer(model, named.get, target, None, train, {}, rng, balanced=balanced)
    fitting.fit()
    model.requires_grad_(False)
    return fitting


def fitted(*arguments, **options):
    return trainer(*arguments, **options).classifier


def dice(model, slides, layers=(0,), factor=TUMOUR):
    """The mean Dice of the model's factor against these layers."""
    scores = [
        f1_score(np.isin(truth, layers), model(bag).grouping.factors == factor)
        for bag, truth in slides
    ]
    return np.mean(scores)


def share_of(factor, model, slides):
    factors = torch.cat([model(bag).grouping.factors for bag, _ in slides])
    return float((factors == factor).float().mean())


def accuracy(model, bags, labels):
    return np.mean(model.logits(bags).argmax(1).numpy() == labels)
