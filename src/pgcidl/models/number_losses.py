"""The losses of a model that gives one number. Each maps outputs (..., B) to one loss for each.

They need no other slide, so any model can learn from one slide at a time, also end to end.
"""

from torch import Tensor

_MAX_LOG_HAZARD = 5.0


def squared_errors(outputs: Tensor, labels: Tensor) -> Tensor:
    """Half the squared error against standardised `labels` (B,)."""
    return (outputs - labels).square() / 2


def hazard_losses(outputs: Tensor, labels: Tensor) -> Tensor:
    """The negative log-likelihood under proportional hazards, of outputs that are log hazards.

    `labels` (B, 2) have the training cohort's cumulative hazard at each patient's time, which is
    the same for tied times, and then 1 for an event or 0 for censoring.
    """
    exposures, events = labels.unbind(-1)
    capped = outputs.clamp(max=_MAX_LOG_HAZARD)  # it goes on as a line, so one step cannot overflow
    return exposures * capped.exp() * (1 + outputs - capped) - events * outputs
