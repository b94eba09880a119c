import pytest
import torch

from pgcidl.models.contract import Progress
from pgcidl.settings import TrainSettings
from pgcidl.training.recipes import end_to_end_recipe


def test_the_published_model_keeps_the_published_recipe():
    settings = TrainSettings.of(inputs="", labels="", out="", model="pgcidl-paper", end_to_end=True)
    recipe = end_to_end_recipe(settings)
    assert (recipe.epochs, recipe.slides_per_step, recipe.head_lr) == (100, 1, recipe.encoder_lr)
    assert (recipe.optimiser, recipe.starts_warm) == (torch.optim.RMSprop, False)
    rates = [recipe.encoder_lr * recipe.schedule(Progress(e, 100, e / 100)) for e in range(100)]
    assert rates == pytest.approx([1e-5] * 50 + [5e-6] * 25 + [1e-6] * 25)
