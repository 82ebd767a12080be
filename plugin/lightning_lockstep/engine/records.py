"""The values that describe a batch, and the headers of the records that ranks add up."""

from dataclasses import dataclass, field
from enum import Enum, StrEnum
from typing import NamedTuple, Protocol

import torch

from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.comm.records import Fields, Parts
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.data.randomness import RandomState
from lightning_lockstep.engine.divisors import Reading
from lightning_lockstep.gradients.loss_graph import NO_TERMS
from lightning_lockstep.metrics.means import Means


class Stage(StrEnum):
    """Each has the name of the user's method that runs it."""

    TRAINING = "training_step"
    VALIDATION = "validation_step"
    TEST = "test_step"
    PREDICTION = "predict_step"


class Outcome(Enum):
    """What became of an attempt at a batch. All ranks get the same."""

    COMMIT = "the gradients count"
    SKIP = "no rank had a loss"
    CANCEL = "a rank declined the batch, and the gradients are dropped"


class Accumulation(NamedTuple):
    """A batch's place in the window of `length` batches whose gradients make one update."""

    length: int = 1
    is_first: bool = True
    is_last: bool = True


@dataclass
class Batch:
    """The batch in hand, and what the user's code has done in it so far."""

    stage: Stage
    plan: BatchPlan
    loader: int = 0
    is_standing_in: bool = False
    is_declined: bool = False
    owes_wake_up: bool = False  # a rank waits to hear whether it may sit this batch out
    calls: int = 0  # of collectives
    sent_values: bool = False  # the user's code has called torch.distributed for more than a barrier
    last_call_sent_size: bool = False  # the latest collective sent one whole number, such as a length
    crossings: list[torch.Tensor] = field(default_factory=list)  # tensors whose backward is a collective


@dataclass
class Attempt:
    """One forward and backward. An optimizer with a closure may make several on one batch.

    `totals_first` says that the ranks add up their weights before backward, and `is_exact` that the shares come from
    that. `weight` is 0 where this rank's loss does not count.
    """

    accumulation: Accumulation
    is_exact: bool
    totals_first: bool
    random_state: RandomState | None = None
    loss: torch.Tensor | None = None
    reading: Reading | None = None
    weight: Scalar = 0.0
    is_by_weight: bool = False
    has_extras: bool = False  # the step returned more than its loss
    uses_own_graph: bool = False  # backward runs on the step's loss, and not on a zero in its place
    totals: "Totals | None" = None

    def drop_graph(self) -> None:
        """Keep the loss's numbers, but nothing that holds its autograd graph in memory."""
        self.loss = None if self.loss is None else self.loss.detach()
        self.reading = self.reading and self.reading._replace(terms=NO_TERMS)


class StepRecord(NamedTuple):
    """Rides in the last bucket. All but `weight` and `loss` are counts of ranks, once they are added up."""

    with_loss: float = 0
    with_weight: float = 0
    with_extras: float = 0
    without_result: float = 0
    weight: float = 0
    loss: float = 0  # times the weight, and less any cross-entropies
    cannot_rescale: float = 0
    nonfinite: float = 0
    declined: float = 0
    absent: float = 0  # in manual optimization, it did not come to a backward that was expected


class Totals(NamedTuple):
    """All ranks' records of an attempt, with the numbers that travelled on an accelerator added in."""

    record: StepRecord
    weight: Scalar
    mean_loss: Scalar
    means: Means | None  # of the cross-entropies in the losses


class Votes(NamedTuple):
    """What any one rank can decide for all."""

    stop: float = 0
    validate: float = 0
    terminate: float = 0
    requeue: float = 0


class EndRecord(NamedTuple):
    """Ends every batch. It begins with the fields of `Votes`."""

    stop: float = 0
    validate: float = 0
    terminate: float = 0
    requeue: float = 0
    communicated: float = 0
    sent_values: float = 0
    needs_padding: float = 0
    was_ragged: float = 0
    buffers_changed: float = 0
    waited_s: float = 0
    update_digest: float = 0
    update_digest_squared: float = 0


class Rider(Protocol):
    """Something that the ranks share without an exchange of its own, such as logged values."""

    def outgoing(self) -> Fields: ...

    def incoming(self, parts: Parts) -> None: ...
