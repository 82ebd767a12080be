"""The batch in hand, as the user's collectives see it."""

from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

import torch

from lightning_lockstep.data.partition import BatchPlan


class Stage(StrEnum):
    """Each has the name of the user's method that runs it."""

    TRAINING = "training_step"
    VALIDATION = "validation_step"
    TEST = "test_step"
    PREDICTION = "predict_step"


class Origin(Enum):
    """What the record of a step knows of the tensors that go into a collective."""

    ROWS = auto()  # It has an axis of this rank's samples.
    REDUCED = auto()  # It comes from sums or other reductions over them.
    OTHER = auto()
    UNWATCHED = auto()  # Nothing is being recorded.


@dataclass
class Batch:
    """A batch's plan, and what the user's code has done in it so far."""

    stage: Stage
    plan: BatchPlan
    loader: int = 0
    needs_everyone: bool = False  # No rank may sit it out.
    is_standing_in: bool = False
    has_idle_ranks: bool = False  # Some rank waits to hear whether it may sit this batch out.
    can_restart: bool = False  # The loop can still take back what the batch has done, and begin it again.
    calls: int = 0  # of collectives
    gathers: int = 0  # calls of `gather`
    sent_values: bool = False  # The user's code has called torch.distributed for more than a barrier.
    last_call_sent_size: bool = False  # The latest collective sent one whole number, such as a length.
    collective_outputs: list[torch.Tensor] = field(default_factory=list)  # Their backward is a collective too.


class NeedsEqualBatches(BaseException):
    """Raised on all ranks in the place of a collective, so that the loop begins a balanced batch again as a plain one.

    It is no `Exception`, so that it passes the step's own handlers.
    """
