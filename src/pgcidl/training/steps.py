"""What training on frozen features and training end to end have in common."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from pgcidl._errors import PgcidlError
from pgcidl.evaluation.calibration import LabelledLogits
from pgcidl.features.loading import BagReader
from pgcidl.models.abilities import ClipsApart, PlansSteps, shuffled_steps
from pgcidl.models.bag import Bag, batches
from pgcidl.models.classifier import Classifier
from pgcidl.models.contract import LabelledBags, Progress, SlideModel
from pgcidl.results.answers import Truth
from pgcidl.runs.run import Epoch
from pgcidl.targets.base import Target, Validation

_SLIDES_FOR_SCALE = 12


@dataclass(frozen=True)
class FoldResult:
    """A fold's model, and its logits on validation slides from before it learnt from them.

    A model that cross-validates itself has such logits for all its slides, as `inner`.
    `score_limit` is given if training has measured it, which spares encoding slides again.
    """

    classifier: Classifier
    history: list[Epoch]
    validation: list[LabelledLogits]
    inner: list[LabelledLogits] | None = None
    score_limit: float | None = None


class NotFiniteError(PgcidlError):
    def __init__(self, what: str, slide_ids: Sequence[str]) -> None:
        super().__init__(what, slide_ids)  # so that another process can send it
        self.cause = f"The {what} is not finite on {' and '.join(slide_ids)}."

    def __str__(self) -> str:
        return f"{self.cause} Leave that slide out, or try another --seed."


def epoch_plan(
    head: SlideModel,
    labels: Mapping[str, Truth],
    size: int,
    rng: np.random.Generator,
    balanced: bool,
) -> list[list[str]]:
    """The bags of each step of an epoch. If `balanced`, each class is drawn equally often."""
    names = list(labels)
    if balanced:
        classes = sorted(set(labels.values()))
        each = math.ceil(len(labels) / len(classes))
        names = []
        for label in classes:
            members = [name for name in labels if labels[name] == label]
            names += [members[n] for n in np.resize(rng.permutation(len(members)), each)]
    if isinstance(head, PlansSteps):
        plan = head.steps([labels[name] for name in names], size, rng)
    else:
        plan = shuffled_steps(len(names), size, rng)
    return [[names[n] for n in step] for step in plan]


def checked_loss(
    classifier: Classifier,
    slide_ids: Sequence[str],
    bags: Sequence[Bag],
    labels: Mapping[str, Truth],
    progress: Progress,
) -> Tensor:
    """One step's loss, or an error that names the slide."""
    wanted = torch.tensor([labels[name] for name in slide_ids], device=classifier.mean.device)
    loss = classifier.head.loss([classifier.standardised(bag) for bag in bags], wanted, progress)
    if not loss.isfinite():
        slides = zip(slide_ids, bags, strict=True)
        broken = [name for name, bag in slides if not classifier(bag).logits.isfinite().all()]
        raise NotFiniteError("loss", broken or slide_ids)
    return loss


def check_finite(what: str, slide_ids: Sequence[str], values: Sequence[Tensor]) -> None:
    pairs = zip(slide_ids, values, strict=True)
    broken = [name for name, tensor in pairs if not tensor.detach().sum().isfinite()]
    if broken:
        raise NotFiniteError(what, broken)


def set_rates(optimiser: torch.optim.Optimizer, factor: float) -> None:
    for group in optimiser.param_groups:
        group["lr"] = group["peak_lr"] * factor


def for_score_limit(names: Sequence[str]) -> Sequence[str]:
    """A few of the slides, evenly spaced."""
    return names[:: math.ceil(len(names) / _SLIDES_FOR_SCALE)]


@torch.no_grad()
def top_score(classifier: Classifier, bag: Bag) -> float:
    """The size of score that few of a slide's tiles pass, in the unit of the colour scale."""
    top = np.percentile(classifier.eval()(bag).scores.abs().cpu().numpy(), 99)
    return float(top) / classifier.head.traits.even_score(bag.tiles)


def score_limit(tops: Iterable[float]) -> float:
    """The end of the model's colour scale, from some slides' `top_score`."""
    return max(tops) or 1.0


def clip_groups(head: SlideModel) -> list[list[nn.Parameter]]:
    return head.clip_groups() if isinstance(head, ClipsApart) else [list(head.parameters())]


def clip_gradients(groups: Iterable[list[nn.Parameter]], limit: float | None) -> None:
    if limit is not None:
        for group in groups:
            nn.utils.clip_grad_norm_(group, limit)


def labelled_bags(
    classifier: Classifier, read: BagReader, labels: Mapping[str, Truth]
) -> LabelledBags:
    return zip(map(classifier.standardised, read(list(labels))), labels.values(), strict=True)


@torch.no_grad()
def labelled_logits(
    classifier: Classifier, read: BagReader, labels: Mapping[str, Truth]
) -> list[LabelledLogits]:
    classifier.eval()
    names = sorted(labels)  # the order of shared passes
    grouped = batches(read(names))
    rows = [row for bags in grouped for row in classifier.logits(bags).tolist()]
    logits = dict(zip(names, rows, strict=True))
    for name in labels:
        if not np.isfinite(logits[name]).all():
            raise NotFiniteError("loss", [name])
    return [LabelledLogits(logits[name], label) for name, label in labels.items()]


def validate(
    target: Target, slides: Sequence[LabelledLogits], criterion: Sequence[str] = ()
) -> Validation:
    return target.objective.validate(slides, criterion) if slides else Validation()


def copy_of_weights(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in module.state_dict().items()}


@contextmanager
def seeded(rng: np.random.Generator, device: torch.device) -> Iterator[None]:
    """Seed PyTorch's random numbers from `rng`, and leave the caller's stream as it was."""
    seed = int(rng.integers(2**62))
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield
