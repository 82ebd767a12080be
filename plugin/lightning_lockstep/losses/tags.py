"""What the tape knows about a tensor. One that has no tag is a constant."""

from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum, StrEnum
from typing import Any, NamedTuple

import torch

from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.losses.remarks import Remark


class Join(StrEnum):
    """How the ranks' values of a tail's leaf make one process's."""

    SUM = "sum"
    MEAN = "mean"
    MAX = "max"
    MIN = "min"
    LOGSUMEXP = "logsumexp"
    CONSTANT = "a tensor that is the same on all ranks"
    NUMBER = "a Python number that is the same on all ranks"
    COUNT = "a Python number next to a sum, which may be a count"
    INVERSE = "a Python number that multiplies a sum, and may be the inverse of a count"
    FLOOR = "the least that a count is taken for, which only the ranks with a smaller one know"


class Shared(IntEnum):
    """A tensor that is not made of this rank's samples. What is made of several of these gets the highest tag."""

    POSITIONS = 1  # It counts from 0, so as an index it leaves the rows where they are.
    RAMP = 2  # It has been computed from those, so along the batch's axis it would weigh samples by their places.
    CONSTANT = 3  # It comes from parameters or from `gather`.
    SENT = 4  # It comes from one of the user's own collectives.
    AVERAGED = 5  # That, and it has been scaled by the number of ranks.


class Opaque(NamedTuple):
    """A tensor that cannot be followed, with what the user is told if it is used."""

    remark: Remark | None


FOR_DDP = Opaque(None)  # The step has weighted it for a plain mean over the ranks, so they count alike in it.


@dataclass(eq=False, kw_only=True)
class Node:
    """A part of a tail. `value` is a copy of what the step got, which no later operation in place can change."""

    value: Any
    holds_sum: bool = False  # There is a sum in it that no other sum divides.
    is_divided: bool = False  # Each such sum is divided by a number that looks like a count.
    is_per_sample: bool = False  # It is a mean or a count to which every sample adds alike.
    remark: Remark | None = None
    opaque: Opaque | None = None  # It is linear in a part that cannot be followed.


@dataclass(eq=False, kw_only=True)
class Reduction(Node):
    """`count` is this rank's weight in a mean. Of a sum, it is the part that is not padding."""

    join: Join
    place: str
    column: tuple[int | None, ...] = ()
    count: Scalar = 1.0
    is_empty: bool = False
    checksum: float = 0.0  # It stands for numbers that went into the rows, which must be the same on all ranks.


@dataclass(eq=False, kw_only=True)
class Constant(Node):
    """A tensor that went into a tail from outside, and that the tail takes as given.

    One that may differ by rank, such as an opaque one, joins as a MEAN over the ranks' samples.
    """

    join: Join = Join.CONSTANT


class Evidence(NamedTuple):
    """What one rank can say about a number that may be a count. The ranks add these up."""

    units: float = 0.0  # what it adds to the count, if it is one
    may_count: float = 0
    looks_like_count: float = 0
    is_unsure_if_equal: float = 0  # That the ranks' numbers are equal would leave a doubt.
    is_unsure_if_different: float = 0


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
    """`function` is a namespace's name and a function's. In the arguments, nodes stand for tensors and numbers."""

    function: tuple[str, str]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    inputs: list[Node]


class Scale(NamedTuple):
    """Rows have been multiplied or divided by one number, which can be taken out of their sum again."""

    node: Node
    divides: bool


class Order(Enum):
    """Any other object as an order is the index that has put the rows into it."""

    OWN = "as in the batch"
    ANY = "selected or regrouped, so that it is not known"


class Rows(NamedTuple):
    """A tensor with an axis along which its entries belong to this rank's samples.

    With two `axes` it holds pairs of samples, made at `place`. With none it is a single row whose axis was squeezed.
    """

    axes: tuple[int, ...] = (0,)
    per_sample: int = 0  # how many rows each sample has, or 0 if that varies
    order: Any = Order.OWN
    own: float | None = 1.0  # the leading part of the axis that is not padding, if that is known
    scale: Scale | None = None
    place: str = ""
    compared: tuple[torch.Tensor, int] | None = None  # It is the mask of where these integers equal that one.


class Piece(NamedTuple):
    """A tensor that a loop has taken from the rows. `keys` are its places in that loop, if they are known."""

    keys: frozenset[int]
    is_run: bool = False  # It holds several samples, so a mean of it is no sample's own.
    is_sum: bool = False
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
    """Each node of a tail after those that it depends on. A loop over time steps makes one too deep for recursion."""
    done: dict[Node, None] = {}
    pending = [root]
    while pending:
        missing = [each for each in getattr(pending[-1], "inputs", ()) if each not in done]
        if missing:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return [*done]
