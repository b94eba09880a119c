import functools
import importlib

import pytest
from agreement import assert_outputs_agree

import pgcidl


def _checking(workflow):
    @functools.wraps(workflow)
    def checked(*arguments, **options):
        result = workflow(*arguments, **options)
        if result.report:
            assert_outputs_agree(result.out)
        return result

    return checked


@pytest.fixture(scope="module", autouse=True)
def _outputs_agree():
    """Check every folder that these tests finish, from Python or from the command line."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("train", "predict", "evaluate", "compare"):
            module = importlib.import_module(f"pgcidl.workflows.{name}")
            checked = _checking(getattr(module, name))
            patch.setattr(pgcidl, name, checked)
            patch.setattr(module, name, checked)
        yield
