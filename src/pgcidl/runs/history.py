"""What training records of each epoch."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Epoch:
    """One epoch's losses and time. Stages and epochs count from 1.

    `train_loss` is the model's whole loss, and `val_loss` the target's alone. `feature_norm` is the
    mean length of the encoder's vectors. `kept` marks the epoch whose weights a stage ended with;
    an `end_to_end` stage has none if the frozen start was better. A model that solves for its
    weights has one entry, without a training loss.
    """

    stage: int
    epoch: int
    train_loss: float | None
    val_loss: float | None
    val_accuracy: float | None
    feature_norm: float
    kept: bool = False
    end_to_end: bool = False
    seconds: float | None = field(default=None, compare=False)
