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
    with_weight: float = 0
    with_extras: float = 0
    without_result: float = 0
    with_weight_on_device: float = 0
    weight: float = 0  # the sum of those weights that the hosts know


class Totals(NamedTuple):
    """What all ranks know after the exchange that comes before a backward."""

    results: StepResults
    loss: GlobalValue | None  # None if no rank had one
    divisor: Scalar  # what each rank's weight is divided by
    ranks: float  # those that take part in the backward, which are all unless some have left a manual step
    trainable: bytes  # a flag for each parameter that any of them trains
    parts: Parts


class Votes(NamedTuple):
    """What any one rank can decide for all. It is the header of the record that ends a batch."""

    stop: float = 0
    validate: float = 0
    terminate: float = 0
    requeue: float = 0
    end_epoch: float = 0
