"""The tags, which say what the tape knows about a tensor. One that has no tag is a constant.

- `Rows`: it has an axis of this rank's samples.
- `Piece`: a Python loop over the samples has taken it from such a tensor.
- `Node`: it is a part of a tail, so it is a reduction over the samples or has been computed from some.
- `Shared`: it is not made of this rank's samples.
- `Opaque`: it cannot be followed.
"""

from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum, StrEnum
from typing import Any, NamedTuple

import torch

from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.losses.remarks import Remark


class Join(StrEnum):
    """How the ranks' values of a tail's leaf are combined into one process's."""

    SUM = "sum"
    MEAN = "mean"
    MAX = "max"
    MIN = "min"
    LOGSUMEXP = "logsumexp"
    CONSTANT = "a tensor that is the same on all ranks"
    NUMBER = "a Python number that is the same on all ranks"
    COUNT = "a Python number next to a sum, which may be a count"
    INVERSE = "a Python number that multiplies a sum, and may be the inverse of a count"
    FLOOR = "the 1 in `max(1, count)`, which only the ranks with a smaller count know"


class Shared(IntEnum):
    """A tensor that is not made of this rank's samples. A result of several such gets the highest of their tags."""

    POSITIONS = 1  # It is an `arange` from 0, so as an index it leaves the rows where they are.
    RAMP = 2  # It is computed from an `arange`, so along the batch's axis it would weigh samples by position.
    CONSTANT = 3  # It comes from parameters or from `gather`.
    SENT = 4  # It comes from one of the user's own collectives.
    AVERAGED = 5  # It comes from such a collective, and has been scaled by the world size.


class Opaque(NamedTuple):
    """A tensor that cannot be followed, with what the user is told if it is used."""

    remark: Remark | None


# The tag of a value that the step has already weighted for ddp's plain mean over the ranks. It gets that mean.
FOR_DDP = Opaque(None)


@dataclass(eq=False, kw_only=True)
class Node:
    """A part of a tail. `value` is a copy of what the step got, which no later operation in place can change.

    Attributes:
        holds_sum: It has a sum over the batch in it that is not divided by another such sum. So a Python number next to
            it may be a count.
        is_divided: Each such sum has been divided by a Python number that looks like a count.
        is_per_sample: It is a mean or a count to which every sample adds alike.
        remark: What to tell the user if it ends up in a loss or a logged value.
        opaque: The tag of a part of it that cannot be followed, and in which it is linear.
    """

    value: Any
    holds_sum: bool = False
    is_divided: bool = False
    is_per_sample: bool = False
    remark: Remark | None = None
    opaque: Opaque | None = None


@dataclass(eq=False, kw_only=True)
class Reduction(Node):
    """A reduction over this rank's samples, made at the `place` and `column` of a `Site`.

    For a mean, `count` is how many elements or labels it is over. For a sum, it is a factor that scales padding out.
    """

    join: Join
    place: str
    column: tuple[int | None, ...] = ()
    count: Scalar = 1.0
    is_empty: bool = False
    checksum: float = 0.0  # of the numbers that went into the rows from Python, which must be the same on all ranks


@dataclass(eq=False, kw_only=True)
class Constant(Node):
    """A tensor that went into a tail from outside, and that the tail takes as given.

    One that may differ by rank, such as an opaque one, joins as a MEAN over the ranks' samples.
    """

    join: Join = Join.CONSTANT


class Evidence(NamedTuple):
    """What one rank can say about a Python number that may be a count.

    The ranks add these up, so in the sum each flag has become a number of ranks.
    """

    units: float = 0.0  # what this rank adds to the total, if it is a count
    may_count: float = 0  # It is a count if it differs by rank.
    looks_like_count: float = 0  # It is a count even if it is equal on all ranks.
    is_unsure_if_equal: float = 0  # If it is taken for a count while equal on all ranks, the user is told.
    is_unsure_if_different: float = 0  # The same, if it differs by rank.


_NO_EVIDENCE = Evidence()


@dataclass(eq=False, kw_only=True)
class Number(Node):
    """A Python number in a tail."""

    join: Join = Join.NUMBER
    place: str = ""
    is_literal: bool = True
    is_world_size: bool = False
    evidence: Evidence = _NO_EVIDENCE


@dataclass(eq=False, kw_only=True)
class Operation(Node):
    """A call on other nodes, which are its `inputs`. In `args` and `kwargs` they stand for its tensors and numbers."""

    function: tuple[str, str]  # a `functions.Name`
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    inputs: list[Node]


class Scale(NamedTuple):
    """A number that rows have been multiplied or divided by, and that can be factored out of their sum."""

    node: Node
    divides: bool


class Order(Enum):
    """The order of some rows. For rows that were permuted, `Rows.order` is instead the index that permuted them."""

    OWN = "as in the batch"
    ANY = "selected or regrouped, so that it is not known"


class Rows(NamedTuple):
    """A tensor with an axis along which its entries belong to this rank's samples.

    With two `axes` it holds pairs of samples, as a similarity matrix does, and `place` says where they were paired.
    With none it is a single row whose axis was squeezed.
    """

    axes: tuple[int, ...] = (0,)
    per_sample: int = 0  # how many rows each sample has, or 0 if that varies
    order: Any = Order.OWN
    real_fraction: float | None = 1.0  # how much of the axis comes before the padding, or None if that may be anywhere
    scale: Scale | None = None
    place: str = ""
    compared: tuple[torch.Tensor, int] | None = None  # `(numbers, i)`, if it is the mask `numbers == i`


class Piece(NamedTuple):
    """A tensor that a Python loop has taken from the rows, or computed from such.

    `keys` are the turns of that loop that have gone into it, if they are known.
    """

    keys: frozenset[int]
    is_run: bool = False  # It holds several samples, so a mean of it belongs to no single one.
    is_sum: bool = False  # It is the loop's running sum.
    scale: Scale | None = None


Tag = Rows | Piece | Node | Opaque | Shared | None


def without_graph(root: Node) -> Node:
    """A copy of a tail that keeps no autograd graph alive."""
    if not root.value.requires_grad:
        return root
    copies: dict[Node, Node] = {}
    for node in upstream(root):
        copies[node] = copy = replace(node, value=node.value.detach() if torch.is_tensor(node.value) else node.value)
        if isinstance(copy, Operation):
            copy.args = _with_copies(copy.args, copies)
            copy.inputs = _with_copies(copy.inputs, copies)
            copy.kwargs = {name: _with_copies(value, copies) for name, value in copy.kwargs.items()}
    return copies[root]


def _with_copies(value: Any, copies: dict[Node, Node]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_with_copies(each, copies) for each in value)
    return copies[value] if isinstance(value, Node) else value


def upstream(root: Node) -> list[Node]:
    """All nodes of a tail, each after its inputs. A loop over time steps makes a tail too deep for recursion."""
    done: dict[Node, None] = {}
    pending = [root]
    while pending:
        missing = [each for each in getattr(pending[-1], "inputs", ()) if each not in done]
        if missing:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return [*done]
