"""What the user is told about a term that may not be one process's."""

from enum import Enum
from typing import NamedTuple

_BY_SAMPLES = "The ranks' values are averaged by their samples, which may not be one process's result."
_GATHER = "compute such a loss from `lightning_lockstep.gather(x)`, which has all ranks' rows."


class Reason(Enum):
    """Each value completes a sentence that begins with "A term of the loss"."""

    RELATES = f"relates samples to each other, and a rank sees only its own. {_BY_SAMPLES} To be exact, {_GATHER}"
    HIDDEN = (
        f"cannot be followed back to a sum or a mean over the batch. {_BY_SAMPLES} If it is a mean over samples, all "
        f"is well. Otherwise reduce it with torch's own functions, or {_GATHER}"
    )
    DIFFERS = (
        f"holds a number that differs by rank, such as a factor or a padded length. {_BY_SAMPLES} Keep what comes from "
        f"the batch in tensors and mask the padding, or {_GATHER}"
    )
    MISSING = (
        "was computed on only some ranks, and is taken to have no samples on the others. To be sure of one process's "
        f"result, compute it on every rank even if it is empty, or {_GATHER}"
    )
    TAKEN_FOR_COUNT = (
        "is divided by a Python number, which is taken for a count of this rank's data, and so is added up over the "
        f"ranks. Write a constant as a literal and a count as a tensor's sum or length, or {_GATHER}"
    )
    TAKEN_FOR_CONSTANT = (
        "holds a Python number that was taken for a constant, but may count this rank's data. Write a constant as a "
        f"literal, and a sum as `.sum()`, or {_GATHER}"
    )
    SUMMED = (
        "is a sum over samples, and its gradient is that of all ranks' samples, not their mean as under ddp. If you "
        "multiply the gradients by the world size to make up for that, leave it out."
    )
    OWN_BACKWARD = (
        "may be no mean over samples, but the ranks' gradients are averaged by their samples, since `loss.backward()` "
        "has made them. Call `self.manual_backward(loss)` in its place."
    )


class Remark(NamedTuple):
    """`place` is a file's name and a line, or empty if that is not known."""

    reason: Reason
    place: str

    def message(self, value: str) -> str:
        """`value` says what the term is a part of, such as "the loss"."""
        return f"A term of {value}{f', at {self.place},' if self.place else ''} {self.reason.value}"
