"""Writing a value's tail down as a sum of terms, in a form that the ranks can compare and any of them can replay."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_lockstep.losses import functions
from lightning_lockstep.losses.calls import name_of
from lightning_lockstep.losses.remarks import Reason, Remark
from lightning_lockstep.losses.tags import (
    FOR_DDP,
    Constant,
    Join,
    Node,
    Number,
    Opaque,
    Operation,
    Piece,
    Tag,
    upstream,
)


class Leaf(NamedTuple):
    """Describes an input of a term, without its value. `place` and `column` are its `Site`'s."""

    join: Join
    place: str = ""
    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float64
    column: tuple[int | None, ...] = ()


class Instruction(NamedTuple):
    """One operation of a term. Its arguments are `_frozen`, and refer to leaves and earlier results by index."""

    function: functions.Name
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]


class Term(NamedTuple):
    """A summand of a value, as a small program. Its value is its last instruction's, or else its only leaf's.

    It holds no number that may change from step to step, so it is equal on all ranks and can name a record's field.
    `repeat` tells equal terms of one value apart.
    """

    leaves: tuple[Leaf, ...]
    instructions: tuple[Instruction, ...] = ()
    repeat: int = 0

    @property
    def place(self) -> str:
        return next((leaf.place for leaf in self.leaves if leaf.place), "")

    def replay(self, leaves: Sequence[Any], detached: Collection[int] = ()) -> Tensor:
        """The term's value for these leaves. No gradient passes through the instructions that are `detached`."""
        results = [*leaves]
        for number, instruction in enumerate(self.instructions):
            function = functions.named(instruction.function)
            args = [*_thawed(instruction.args, results)]
            kwargs = {name: _thawed(value, results) for name, value in instruction.kwargs} if instruction.kwargs else {}
            _, writes = name_of(function)
            if writes:
                args[0] = args[0].clone()
            result = function(*args, **kwargs)
            result = args[0] if writes else result
            results.append(result.detach() if number in detached else result)
        return results[-1].reshape(()) if results[-1].dim() else results[-1]


class OwnTerm(NamedTuple):
    """A term as this rank has computed it. `leaves` are nodes, which have this rank's values and autograd graphs."""

    term: Term
    coefficient: float
    value: Tensor
    leaves: list[Any]
    detached: Collection[int] = ()

    @property
    def has_count(self) -> bool:
        return any(leaf.join in (Join.COUNT, Join.INVERSE) for leaf in self.leaves)

    def is_mean_over(self, samples: int) -> bool:
        """Whether it is a mean over so many samples, as far as this rank can tell without waiting for a device."""
        first = self.leaves[0]
        last = self.leaves[-1]
        if not self.term.instructions:
            count = getattr(first, "count", 0)
            return not first.holds_sum and (isinstance(count, Tensor) or count % samples == 0)
        is_quotient = [instruction.function[1] for instruction in self.term.instructions] == ["div"]
        return is_quotient and isinstance(last, Number) and last.evidence.looks_like_count > 0


@dataclass
class Formula:
    """A value as a sum of `terms`, which can be replayed, and of a `rest`, which counts by samples.

    Each entry of `rest` is a coefficient and a value.
    """

    terms: list[OwnTerm] = field(default_factory=list)
    rest: list[tuple[float, Any]] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)
    has_world_size: bool = False  # Some summand is multiplied or divided by the world size.

    def add_term(self, coefficient: float, root: Node) -> None:
        own = _own_term(coefficient, root)
        for leaf in own.leaves:
            self.note(leaf)
        if self.terms and (repeat := sum(each.term[:2] == own.term[:2] for each in self.terms)):
            own = own._replace(term=own.term._replace(repeat=repeat))
        self.terms.append(own)

    def note(self, node: Node) -> None:
        if (remark := node.remark if node.opaque is None else node.opaque.remark) is not None:
            self.remarks.append(remark)


def formula_of(value: Tensor | float, tag: Tag) -> Formula:
    """Take a value of one element apart. If its tag says nothing about the batch, all of it goes to the `rest`."""
    formula = Formula()
    if isinstance(tag, Opaque | Piece):
        opaque = tag if isinstance(tag, Opaque) else Opaque(Remark(Reason.HIDDEN, ""))
        tensor = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
        tag = Constant(value=tensor, join=Join.MEAN, opaque=opaque)
    if not isinstance(tag, Node):
        formula.rest.append((1.0, value))
        return formula

    penalties = []
    for coefficient, node in _summands(tag, formula) if isinstance(tag, Operation) else [(1.0, tag)]:
        if not isinstance(node, Number | Constant) or node.opaque == FOR_DDP:
            formula.add_term(coefficient, node)
        elif node.opaque is None and getattr(node.value, "requires_grad", False):
            penalties.append(node.value.reshape(()) * coefficient)
        else:
            formula.note(node)
            formula.rest.append((coefficient, node.value))
    # These depend on no sample, as weight decay does. As a term they count once, even if only some ranks have them.
    if penalties:
        formula.add_term(1.0, Constant(value=sum(penalties[1:], penalties[0]), join=Join.MEAN))
    return formula


def _summands(root: Node, formula: Formula) -> list[tuple[float, Node]]:
    """Open up the tail's outer additions and constant factors. Returns each summand with its coefficient.

    A summand with a literal factor of 0 only keeps parameters in the graph, and goes to the formula's `rest`.
    """
    found = []
    pending = [(1.0, root)]
    while pending:
        coefficient, node = pending.pop()
        if not (isinstance(node, Operation) and _may_be_opened(node)):
            found.append((coefficient, node))
            continue
        name = node.function[1]
        first = node.inputs[0]
        last = node.inputs[-1]
        is_by_number = isinstance(last, Number) and last.join is Join.NUMBER
        if name in ("add", "sub", "__rsub__"):
            pending.append((-coefficient if name == "sub" else coefficient, last))
            pending.append((-coefficient if name == "__rsub__" else coefficient, first))
        elif name == "neg":
            pending.append((-coefficient, first))
        elif name == "mul" and isinstance(last, Number) and last.is_literal and last.value == 0:
            formula.rest.append((coefficient, node.value))
        elif is_by_number and (name == "mul" or (name == "div" and last.value != 0)):
            formula.note(last)
            formula.has_world_size |= getattr(last, "is_world_size", False)
            pending.append((coefficient * last.value if name == "mul" else coefficient / last.value, first))
        else:
            found.append((coefficient, node))
    return found


def _may_be_opened(node: Operation) -> bool:
    """Whether `_summands` may look inside. It must have no options, and not have cut the gradient by `no_grad`."""
    if node.kwargs or len(node.args) != len(node.inputs) or len(node.inputs) > 2:
        return False
    return node.value.requires_grad or not any(getattr(each.value, "requires_grad", False) for each in node.inputs)


def _own_term(coefficient: float, root: Node) -> OwnTerm:
    if not isinstance(root, Operation):
        return OwnTerm(Term((_leaf_of(root),)), coefficient, root.value, [root])
    nodes = upstream(root)
    operations = [node for node in nodes if isinstance(node, Operation)]
    leaves = [node for node in nodes if not isinstance(node, Operation)]
    places = {node: place for place, node in enumerate([*leaves, *operations])}
    instructions = []
    for each in operations:
        kwargs = tuple((name, _frozen(value, places)) for name, value in each.kwargs.items()) if each.kwargs else ()
        instructions.append(Instruction(each.function, _frozen(each.args, places), kwargs))
    detached = {at for at, each in enumerate(operations) if each.value is not None and not each.value.requires_grad}
    return OwnTerm(Term(tuple(map(_leaf_of, leaves)), tuple(instructions)), coefficient, root.value, leaves, detached)


def _leaf_of(node: Any) -> Leaf:
    if isinstance(node, Number):
        return Leaf(node.join, node.place)
    dtype = torch.float64 if node.value.is_floating_point() else node.value.dtype
    return Leaf(node.join, getattr(node, "place", ""), tuple(node.value.shape), dtype, getattr(node, "column", ()))


def _frozen(value: Any, places: dict[Node, int]) -> Any:
    """An argument in a form that can be hashed. A node or a container becomes a tuple that starts with its kind."""
    if isinstance(value, Node):
        return "node", places[value]
    if isinstance(value, slice):
        return "slice", value.start, value.stop, value.step
    if isinstance(value, list | tuple):
        return type(value).__name__, *[_frozen(each, places) for each in value]
    return value


def _thawed(value: Any, results: list[Any]) -> Any:
    """Undo `_frozen`, with the value in `results` in the place of each node."""
    if not isinstance(value, tuple):
        return value
    kind, *items = value
    if kind == "node":
        return results[items[0]]
    if kind == "slice":
        return slice(*items)
    thawed = [_thawed(each, results) for each in items]
    return thawed if kind == "list" else tuple(thawed)
