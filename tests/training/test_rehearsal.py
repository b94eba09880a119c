import numpy as np
import pytest
import torch

from pgcidl.models.bag import Bag
from pgcidl.models.classifier import Classifier
from pgcidl.models.contract import Task
from pgcidl.models.registry import build_model
from pgcidl.training import rehearsal


@pytest.fixture(params=["pgcidl-v1", "pgcidl-v2"])
def classifier_of(request):
    def build(classes=2, normal=0):
        """Feature c is the evidence for class c."""
        head = build_model(request.param, Task(classes, classes, normal), {})
        rows = torch.eye(classes)[[c for c in range(classes) if c != normal]]
        if request.param == "pgcidl-v1":
            head.classifier.weight.data = rows
        elif normal is None:
            head.weight.data[:] = rows
        else:
            head.weight.data[:, 0] = rows.sum(0)
        return Classifier(head)

    return build


def pool_of(classifier, labels, steps=5):
    def feed(slide_id):
        features = torch.zeros(30, classifier.head.task.classes)
        features[slide_id, labels[slide_id]] = 30
        return Bag(features)

    train = dict(enumerate(labels))
    return rehearsal.draw_pool(classifier, feed, train, steps, 96, np.random.default_rng(0))


def test_lesion_tiles_come_from_the_peaks_and_the_others_from_normal_slides(classifier_of):
    pool = pool_of(classifier_of(), [0, 1, 0, 1])
    assert sorted(pool.lesion) == [(1, 1)] * 20 + [(3, 3)] * 20
    assert ({slide for slide, _ in pool.other}, len(pool.other)) == ({0, 2}, 120)


def test_without_a_normal_class_each_slide_gives_both_kinds(classifier_of):
    pool = pool_of(classifier_of(classes=3, normal=None), [0, 1, 2])
    assert set(pool.lesion) == {(0, 0), (1, 1), (2, 2)}
    assert {slide for slide, _ in pool.other} == {0, 1, 2}


def test_the_pool_stays_within_its_memory_and_a_model_without_a_map_has_none(classifier_of):
    pool = pool_of(classifier_of(), [0, 1], steps=10**6)
    assert 0.99 < len(pool.lesion + pool.other) * 3 * 96**2 / rehearsal.MAX_BYTES <= 1
    assert pool_of(Classifier(build_model("abmil", Task(2, 2, 0), {})), [0, 1]) is None


def test_the_loss_ignores_a_common_shift_and_tiles_that_may_be_lesion(classifier_of):
    head, features = classifier_of(classes=3).head, torch.randn(4, 3, requires_grad=True)
    labels, in_lesion = torch.tensor([1, 1, 0, 2]), torch.tensor([True, False, False, False])
    loss = head.rehearsal_loss(features, labels, in_lesion)
    assert head.rehearsal_loss(features + 5, labels, in_lesion).item() == pytest.approx(loss.item())
    loss.backward()
    assert features.grad[0, 1] < 0
    assert features.grad[1, 1] == features.grad[3, 2] == 0
