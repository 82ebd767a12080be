"""Writing a value's tail down as a sum of terms, in a form that the ranks can compare and any of them can replay."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_lockstep.losses.calls import name_of
from lightning_lockstep.losses.remarks import Reason, Remark
from lightning_lockstep.losses.rules.tail import NAMESPACES
from lightning_lockstep.losses.tags import Constant, Join, Node, Number, Opaque, Operation, Piece, Tag


class Leaf(NamedTuple):
    join: Join
    place: str = ""
    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float64


class Step(NamedTuple):
    """One operation. Its arguments are `_frozen`."""

    function: tuple[str, str]
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]


class Term(NamedTuple):
    """It holds no number that may change from step to step. `repeat` tells equal terms of one value apart."""

    leaves: tuple[Leaf, ...]
    steps: tuple[Step, ...]
    repeat: int = 0

    @property
    def place(self) -> str:
        return next((leaf.place for leaf in self.leaves if leaf.place), "")

    def replay(self, leaves: Sequence[Any], detached: Collection[int] = ()) -> Tensor:
        """The term's value for these leaves. No gradient passes through the steps that are `detached`."""
        results = [*leaves]
        for number, step in enumerate(self.steps):
            function = getattr(NAMESPACES[step.function[0]], step.function[1])
            args = [*_thawed(step.args, results)]
            _, writes = name_of(function)
            if writes:
                args[0] = args[0].clone()
            with torch.set_grad_enabled(torch.is_grad_enabled() and number not in detached):
                result = function(*args, **{name: _thawed(value, results) for name, value in step.kwargs})
            results.append(args[0] if writes else result)
        return results[-1].reshape(())


class OwnTerm(NamedTuple):
    """A term on this rank, with the nodes of its leaves and so with their autograd graphs."""

    term: Term
    coefficient: float
    value: Tensor
    leaves: list[Node]
    detached: set[int]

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
    rest: list[tuple[float, Tensor | float]] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)


def formula_of(tensor: Tensor | float, tag: Tag) -> Formula:
    """Take a value of one element apart. With a tag that says nothing of the batch it is all rest."""
    formula = Formula()
    if isinstance(tag, Piece):
        tag = Opaque(Remark(Reason.HIDDEN, ""))
    if isinstance(tag, Opaque):
        tag = Constant(
            value=tensor if isinstance(tensor, Tensor) else torch.tensor(tensor, dtype=torch.float64),
            join=Join.MEAN,
            opaque=tag,
        )
    if not isinstance(tag, Node):
        formula.rest.append((1.0, tensor))
        return formula

    penalties = []
    repeats = Counter[Term]()
    for coefficient, node in _summands(tag, formula):
        if isinstance(node, Number) or (isinstance(node, Constant) and node.opaque != Opaque(None)):
            formula.remarks += filter(None, [node.remark if node.opaque is None else node.opaque.remark])
            if node.opaque is None and getattr(node.value, "requires_grad", False):
                penalties.append((coefficient, node.value))
            else:
                formula.rest.append((coefficient, node.value))
            continue
        own = _own_term(coefficient, node, formula.remarks)
        repeats[own.term] += 1
        if repeats[own.term] > 1:
            own = own._replace(term=own.term._replace(repeat=repeats[own.term]))
        formula.terms.append(own)
    if penalties:
        total = sum(value.reshape(()) * coefficient for coefficient, value in penalties)
        formula.terms.append(_own_term(1.0, Constant(value=total, join=Join.MEAN), formula.remarks))
    return formula


def _summands(root: Node, formula: Formula) -> list[tuple[float, Node]]:
    """A summand with a literal factor of 0, which only keeps parameters in the graph, goes to the rest."""
    found = []
    pending = [(1.0, root)]
    while pending:
        coefficient, node = pending.pop()
        is_plain = isinstance(node, Operation) and not node.kwargs and len(node.args) == len(node.inputs) <= 2
        if (
            not is_plain
            or any(each.value.requires_grad for each in node.inputs if type(each) is not Number)
            > node.value.requires_grad
        ):  # type: ignore[attr-defined]
            found.append((coefficient, node))
            continue
        assert isinstance(node, Operation)
        name, first, last = node.function[1], node.inputs[0], node.inputs[-1]
        if name in ("add", "sub", "__rsub__"):
            pending.append((-coefficient if name == "sub" else coefficient, last))
            pending.append((-coefficient if name == "__rsub__" else coefficient, first))
        elif name == "neg":
            pending.append((-coefficient, first))
        elif (
            name in ("mul", "div")
            and type(last) is Number
            and last.join is Join.NUMBER
            and (last.value or name == "mul")
        ):
            formula.remarks += filter(None, [last.remark])
            if last.value == 0 and last.is_literal:
                formula.rest.append((coefficient, node.value))
            else:
                pending.append((coefficient * last.value if name == "mul" else coefficient / last.value, first))
        else:
            found.append((coefficient, node))
    return found


def _own_term(coefficient: float, root: Node, remarks: list[Remark]) -> OwnTerm:
    nodes = _upstream(root) if isinstance(root, Operation) else [root]
    operations = [node for node in nodes if isinstance(node, Operation)]
    leaves = [node for node in nodes if not isinstance(node, Operation)]
    places = {node: place for place, node in enumerate([*leaves, *operations])}
    steps = [
        Step(
            each.function,
            _frozen(each.args, places),
            tuple((name, _frozen(value, places)) for name, value in each.kwargs.items()),
        )
        for each in operations
    ]
    remarks += filter(None, [leaf.remark if leaf.opaque is None else leaf.opaque.remark for leaf in leaves])
    return OwnTerm(
        term=Term(tuple(map(_leaf_of, leaves)), tuple(steps)),
        coefficient=coefficient,
        value=root.value,
        leaves=leaves,
        detached={at for at, each in enumerate(operations) if each.value is not None and not each.value.requires_grad},
    )


def _upstream(root: Node) -> list[Node]:
    """Each node after those that it depends on. A loop over time steps makes a tail too deep for recursion."""
    done: dict[Node, None] = {}
    pending = [root]
    while pending:
        missing = [each for each in getattr(pending[-1], "inputs", ()) if each not in done]
        if missing:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return [*done]


def _leaf_of(node: Node) -> Leaf:
    if isinstance(node, Number):
        return Leaf(node.join, node.place)
    dtype = torch.float64 if node.value.is_floating_point() else node.value.dtype
    return Leaf(node.join, getattr(node, "place", ""), tuple(node.value.shape), dtype)


def _frozen(value: Any, places: dict[Node, int]) -> Any:
    """An argument that can be hashed. Whatever was a node or a container is a tuple that starts with its kind."""
    if isinstance(value, Node):
        return "node", places[value]
    if isinstance(value, slice):
        return "slice", value.start, value.stop, value.step
    if isinstance(value, list | tuple):
        return type(value).__name__, *(_frozen(each, places) for each in value)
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
