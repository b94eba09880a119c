import pytest
import torch

from pgcidl.models.contract import Progress
from pgcidl.models.registry import MODELS
from pgcidl.workflows._tuning import choose_tuning


def test_the_published_model_keeps_the_published_recipe():
    tuning = choose_tuning(MODELS["pgcidl-paper"], True, None)
    method = tuning.method
    assert (tuning.epochs, tuning.slides_per_step, tuning.head_lr) == (100, 1, tuning.encoder_lr)
    assert (method.optimiser, method.starts_warm) == (torch.optim.RMSprop, False)
    rates = [tuning.encoder_lr * method.schedule(Progress(e, 100, e / 100)) for e in range(100)]
    assert rates == pytest.approx([1e-5] * 50 + [5e-6] * 25 + [1e-6] * 25)
