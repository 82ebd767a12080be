"""The batch that is being run, and what the user's collectives have done in it."""

from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

import torch

from lightning_lockstep.data.partition import BatchPlan


class Stage(StrEnum):
    """The kinds of step. Each value is the name of the user's method that runs it."""

    TRAINING = "training_step"
    VALIDATION = "validation_step"
    TEST = "test_step"
    PREDICTION = "predict_step"


class Origin(Enum):
    """What the loss's recorder knows of the tensors that go into a collective."""

    ROWS = auto()  # They have an axis of this rank's samples.
    REDUCED = auto()  # They come from sums or other reductions over those samples.
    OTHER = auto()  # They are neither, as far as the recorder has seen.
    UNWATCHED = auto()  # Nothing is being recorded.


@dataclass
class Batch:
    """A batch's plan, and what the user's code has done in it so far."""

    stage: Stage
    plan: BatchPlan
    loader: int = 0  # the dataloader_idx
    needs_everyone: bool = False  # No rank may sit it out.
    is_standing_in: bool = False  # This rank has no samples, and runs borrowed ones that do not count.
    has_idle_ranks: bool = False  # Some rank waits to hear whether it may sit this batch out.
    can_retry: bool = False  # The loop can still take back what the batch has done, and begin it again.
    calls: int = 0  # how many collectives it has made
    gathers: int = 0  # how many times it has called `gather`
    sent_values: bool = False  # The user's code has called torch.distributed for more than a barrier.
    last_call_sent_size: bool = False  # The latest collective sent one whole number, such as a length.
    collective_outputs: list[torch.Tensor] = field(default_factory=list)  # Their backward is a collective too.


class NeedsEqualBatches(BaseException):
    """Raised on all ranks in the place of a collective, so that the loop begins a balanced batch again as a plain one.

    It is not an `Exception`, so that an `except Exception` in the user's step does not catch it.
    """
