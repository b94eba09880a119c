"""The registry of models, and building one by its name."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from pgcidl._calls import checks_call, shown
from pgcidl._errors import PgcidlError
from pgcidl.models.baselines.abmil import Abmil, GatedAbmil
from pgcidl.models.baselines.acmil import AcmilGated, AcmilMultiHead
from pgcidl.models.baselines.clam import ClamMultiBranch, ClamSingleBranch
from pgcidl.models.baselines.dgr import Dgr
from pgcidl.models.baselines.dsmil import Dsmil, Ibmil
from pgcidl.models.baselines.dtfd import Dtfd
from pgcidl.models.baselines.frmil import Frmil
from pgcidl.models.baselines.ilra import Ilra
from pgcidl.models.baselines.mfc import Mfc
from pgcidl.models.baselines.pooling import MaxPooling, MeanPooling
from pgcidl.models.baselines.rrt import Rrt
from pgcidl.models.baselines.s4mil import S4Mil
from pgcidl.models.baselines.transmil import Transmil
from pgcidl.models.contract import SlideModel, Task
from pgcidl.models.options import parse_options
from pgcidl.models.own import PREFIX, OwnSlideModel
from pgcidl.models.pgcidl.number import PgcidlNumber
from pgcidl.models.pgcidl.paper import PaperPgcidl
from pgcidl.models.pgcidl.v3 import PgcidlV3
from pgcidl.models.retired import PgcidlV1, PgcidlV2

MODELS: dict[str, type[SlideModel]] = {
    "pgcidl-v3": PgcidlV3,
    "pgcidl-paper": PaperPgcidl,
    "abmil": Abmil,
    "abmil-gated": GatedAbmil,
    "clam-sb": ClamSingleBranch,
    "clam-mb": ClamMultiBranch,
    "transmil": Transmil,
    "dtfd-mil": Dtfd,
    "dsmil": Dsmil,
    "ibmil-ds": Ibmil,
    "ilra-mil": Ilra,
    "s4mil": S4Mil,
    "frmil": Frmil,
    "dgr-mil": Dgr,
    "acmil-mha": AcmilMultiHead,
    "acmil-ga": AcmilGated,
    "rrt-mil": Rrt,
    "mfc-mil": Mfc,
    "mean": MeanPooling,
    "max": MaxPooling,
}
# These predict, if they were stored, but cannot be trained.
RETIRED: dict[str, type[SlideModel]] = {"pgcidl-v1": PgcidlV1, "pgcidl-v2": PgcidlV2}
# These names stand for `PgcidlNumber` where the target is a number or a risk.
_FOR_NUMBERS = ("pgcidl-v2", "pgcidl-v3")
# An alias may come to stand for a newer model, so runs record the full name.
ALIASES = {"pgcidl": "pgcidl-v3"}


@checks_call
def list_models() -> list[str]:
    """List the names that `create_model` and `--model` accept.

    Returns
    -------
    list of str
        The alias "pgcidl", which stands for the default model, and then every model's name.

    Examples
    --------
    >>> import pgcidl
    >>> pgcidl.list_models()[:3]
    ['pgcidl', 'pgcidl-v3', 'pgcidl-paper']
    """
    return [*ALIASES, *MODELS]


@checks_call
def create_model(
    name: str, in_features: int, classes: int, *, options: Mapping[str, object] | None = None
) -> SlideModel:
    """Create an untrained model that classifies a slide from its tiles' features.

    Parameters
    ----------
    name : str
        One of the names from `list_models`.
    in_features : int
        The number of values in a tile's feature vector, at least 1.
    classes : int
        The number of classes, at least 2.
    options : mapping, optional
        The model's own options by name, as `--model-option` takes them.

    Returns
    -------
    torch.nn.Module
        Call it on one slide's features (N, in_features), and optionally each tile's column and
        row (N, 2). The result has `logits` (classes,) and the heatmap `scores` (N, classes).

    Raises
    ------
    PgcidlError
        If the name or an option is unknown, or a value is out of range.

    Examples
    --------
    >>> import pgcidl, torch
    >>> model = pgcidl.create_model("abmil", 384, 2, options={"hidden": 128})
    >>> output = model(torch.randn(100, 384))
    >>> output.logits.shape, output.scores.shape
    (torch.Size([2]), torch.Size([100, 2]))
    """
    for what, count in (("in_features", in_features), ("classes", classes)):
        if not isinstance(count, Integral) or isinstance(count, bool):
            raise PgcidlError(f"{what} cannot be {shown(count)}. Give a whole number.")
    if not isinstance(name, str):
        raise PgcidlError(f"name cannot be {shown(name)}. Give one from list_models().")
    options = {} if options is None else options
    if not (isinstance(options, Mapping) and all(isinstance(key, str) for key in options)):
        raise PgcidlError(f"options cannot be {shown(options)}. Give a dict of values by name.")
    if in_features < 1 or classes < 2:
        raise PgcidlError("A model needs at least one feature and two classes.")
    return build_model(full_name(name), Task(int(in_features), int(classes)), options)


def build_model(name: str, task: Task, options: Mapping[str, object]) -> SlideModel:
    given = {} if name in RETIRED else options  # they only steered its training
    return model_class(name, task.is_number)(task, model_options(name, given, task.is_number))


def model_options(name: str, given: Mapping[str, object], is_number: bool = False) -> Any:
    return parse_options(model_class(name, is_number).Options(), given, name)


def model_class(name: str, is_number: bool = False) -> type[SlideModel]:
    """The class behind a name, for classes or for a number. One that cannot serve is an error."""
    if is_number and not learns_numbers(name):
        choices = ", ".join(filter(learns_numbers, list_models()))
        raise PgcidlError(
            f"{name} learns only classes, not survival or a number. Choose from: {choices}."
        )
    return _class_of(name, is_number)


def learns_numbers(name: str) -> bool:
    return not _class_of(name, is_number=True).traits.needs_classes


def full_name(name: str) -> str:
    """Resolve an alias to the name of a model that can be trained. Any other name is an error."""
    if name in RETIRED:
        raise PgcidlError(
            f"{name} can no longer be trained, though its stored models still predict. Use pgcidl."
        )
    if name not in list_models():
        choices = ", ".join(list_models())
        raise PgcidlError(f"There is no model named {name!r}. Choose from: {choices}.")
    return ALIASES.get(name, name)


def _class_of(name: str, is_number: bool) -> type[SlideModel]:
    if name.startswith(PREFIX):
        return OwnSlideModel
    if name not in RETIRED:
        name = full_name(name)
    if is_number and name in _FOR_NUMBERS:
        return PgcidlNumber
    return (MODELS | RETIRED)[name]
