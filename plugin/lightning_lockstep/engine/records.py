"""The values that describe a step, and the headers of the records that the ranks add up."""

from typing import NamedTuple

from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.comm.records import Parts
from lightning_lockstep.losses.replay.joining import GlobalValue


class Accumulation(NamedTuple):
    """A batch's place in the window of `length` batches whose gradients make one update."""

    length: int = 1
    is_first: bool = True
    is_last: bool = True


class StepResults(NamedTuple):
    """The header of the totals exchange: how many ranks' steps returned each kind of result."""

    with_loss: float = 0
    with_weight: float = 0  # They gave a "weight" with their loss.
    with_extras: float = 0  # They returned more than a loss.
    without_result: float = 0
    with_weight_on_device: float = 0
    weight: float = 0  # the sum of the ranks' weights, without those that are tensors on an accelerator


class Totals(NamedTuple):
    """What all ranks know after the exchange that comes before a backward."""

    results: StepResults
    loss: GlobalValue | None  # None if no rank had one
    divisor: Scalar  # what each rank's weight is divided by
    ranks: float  # how many take part in the backward, which is all unless some have left a manual step
    trainable: bytes  # a flag for each parameter, set if any rank trains it
    parts: Parts


class Votes(NamedTuple):
    """Decisions that any one rank can make for all. This is the header of the record that ends a batch."""

    stop: float = 0
    validate: float = 0
    terminate: float = 0
    requeue: float = 0
    end_epoch: float = 0
