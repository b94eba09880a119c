import numpy as np
import pytest
import torch
from scipy.special import log_softmax, softmax

from pgcidl.models.contract import Task
from pgcidl.models.pgcidl.questions import Question


def test_every_class_but_the_normal_one_has_tumour():
    question = Question.of_tumour(Task(8, 3, normal_class=1), torch.arange(3))
    assert question.labels.tolist() == [1, 0, 1]


@pytest.mark.parametrize("ordinal", [False, True])
def test_grades_add_the_squared_gap_between_cumulative_distributions_to_the_loss(ordinal):
    question = Question.of_class(Task(8, 4, 0, ordinal), torch.arange(1, 4), order_weight=4)
    pooled = torch.randn(3, 3)
    gaps = softmax(pooled.numpy(), axis=1).cumsum(1) - np.triu(np.ones((3, 3)))
    wanted = -np.diag(log_softmax(pooled.numpy(), axis=1))
    if ordinal:
        wanted = wanted + 4 * np.square(gaps).sum(1)
    np.testing.assert_allclose(question.losses(pooled[:, None, None])[:, 0, 0], wanted, rtol=1e-5)
