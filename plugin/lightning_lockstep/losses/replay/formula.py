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
    join: Join
    place: str = ""
    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float64
    column: tuple[int | None, ...] = ()


class Step(NamedTuple):
    """One operation. Its arguments are `_frozen`."""

    function: functions.Name
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]


class Term(NamedTuple):
    """It holds no number that may change from step to step. `repeat` tells equal terms of one value apart."""

    leaves: tuple[Leaf, ...]
    steps: tuple[Step, ...] = ()
    repeat: int = 0

    @property
    def place(self) -> str:
        return next((leaf.place for leaf in self.leaves if leaf.place), "")

    def replay(self, leaves: Sequence[Any], detached: Collection[int] = ()) -> Tensor:
        """The term's value for these leaves. No gradient passes through the steps that are `detached`."""
        results = [*leaves]
        for number, step in enumerate(self.steps):
            function = functions.named(step.function)
            args = [*_thawed(step.args, results)]
            kwargs = {name: _thawed(value, results) for name, value in step.kwargs} if step.kwargs else {}
            _, writes = name_of(function)
            if writes:
                args[0] = args[0].clone()
            result = function(*args, **kwargs)
            result = args[0] if writes else result
            results.append(result.detach() if number in detached else result)
        return results[-1].reshape(()) if results[-1].dim() else results[-1]


class OwnTerm(NamedTuple):
    """A term on this rank, with the nodes of its leaves and so with their autograd graphs."""

    term: Term
    coefficient: float
    value: Tensor
    leaves: list[Any]
    detached: Collection[int] = ()

    @property
    def has_count(self) -> bool:
        return any(leaf.join in (Join.COUNT, Join.INVERSE) for leaf in self.leaves)

    def is_mean_over(self, samples: int) -> bool:
        """As far as this rank can tell without waiting for a device."""
        first, last = self.leaves[0], self.leaves[-1]
        if not self.term.steps:
            count = getattr(first, "count", 0)
            return not first.holds_sum and (isinstance(count, Tensor) or count % samples == 0)
        is_quotient = [step.function[1] for step in self.term.steps] == ["div"]
        return is_quotient and isinstance(last, Number) and last.evidence.looks_like_count > 0


@dataclass
class Formula:
    """A value is the sum of its `terms` and of its `rest`, whose parts count by samples and have a coefficient each."""

    terms: list[OwnTerm] = field(default_factory=list)
    rest: list[tuple[float, Any]] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)
    has_world_size: bool = False  # as a factor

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
    """Take a value of one element apart. With a tag that says nothing of the batch it is all rest."""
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
    if penalties:  # As a term they count once even if only some ranks have them.
        formula.add_term(1.0, Constant(value=sum(penalties[1:], penalties[0]), join=Join.MEAN))
    return formula


def _summands(root: Node, formula: Formula) -> list[tuple[float, Node]]:
    """A summand with a literal factor of 0, which only keeps parameters in the graph, goes to the rest."""
    found = []
    pending = [(1.0, root)]
    while pending:
        coefficient, node = pending.pop()
        if not (isinstance(node, Operation) and _may_be_opened(node)):
            found.append((coefficient, node))
            continue
        name, first, last = node.function[1], node.inputs[0], node.inputs[-1]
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
    """It must have no further arguments, and must not have cut the gradient, as one under `no_grad` has."""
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
    steps = []
    for each in operations:
        kwargs = tuple((name, _frozen(value, places)) for name, value in each.kwargs.items()) if each.kwargs else ()
        steps.append(Step(each.function, _frozen(each.args, places), kwargs))
    detached = {at for at, each in enumerate(operations) if each.value is not None and not each.value.requires_grad}
    return OwnTerm(Term(tuple(map(_leaf_of, leaves)), tuple(steps)), coefficient, root.value, leaves, detached)


def _leaf_of(node: Any) -> Leaf:
    if isinstance(node, Number):
        return Leaf(node.join, node.place)
    dtype = torch.float64 if node.value.is_floating_point() else node.value.dtype
    return Leaf(node.join, getattr(node, "place", ""), tuple(node.value.shape), dtype, getattr(node, "column", ()))


def _frozen(value: Any, places: dict[Node, int]) -> Any:
    """An argument that can be hashed. Whatever was a node or a container is a tuple that starts with its kind."""
    if isinstance(value, Node):
        return "node", places[value]
    if isinstance(value, slice):
        return "slice", value.start, value.stop, value.step
    if isinstance(value, list | tuple):
        return type(value).__name__, *[_frozen(each, places) for each in value]
    return value


def _thawed(value: Any, results: list[Any]) -> Any:
    if not isinstance(value, tuple):
        return value
    kind, *items = value
    if kind == "node":
        return results[items[0]]
    if kind == "slice":
        return slice(*items)
    thawed = [_thawed(each, results) for each in items]
    return thawed if kind == "list" else tuple(thawed)
