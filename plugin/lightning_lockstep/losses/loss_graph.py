"""Reading a loss off its graph as `rest + factor * cross-entropy + ...`.

The walk passes only through sums and products of single numbers, so it ends a few nodes below the loss.
"""

from collections.abc import Mapping
from functools import partial
from graphlib import TopologicalSorter
from math import isclose, prod
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.losses import entropy
from lightning_lockstep.losses.entropy import CrossEntropy, Node, UnreadableError, child, choose, saved, scalar
from lightning_lockstep.losses.weighting import nonzero

_RESHAPES = {"View", "UnsafeView", "ReshapeAlias", "Alias", "Squeeze", "Unsqueeze", "Expand", "Clone", "ToCopy"}
_SAME_ROWS = _RESHAPES | {"LogSoftmax", "Slice", "Transpose", "T", "Permute"}


class _Edge(NamedTuple):
    """An input of a node, which adds `sign * factor ** power` times it to its result."""

    node: Node
    sign: float = 1.0
    factor: Any = None
    power: int = 1

    def divides_by(self, number: int) -> bool:
        factor = 1.0 if self.factor is None else scalar(self.factor, stays_on_device=True)
        if isinstance(factor, torch.Tensor) or not factor:
            return False
        return isclose(self.sign * factor**self.power, 1 / number, rel_tol=1e-6)


class _Summation(NamedTuple):
    """A node that adds up a tensor. `length` is that of its first dimension, or None for a loss function's."""

    length: int | None


class _Product(NamedTuple):
    """A node whose input number `place` is a learned factor or divisor of its other input, which is `value`."""

    node: Node
    place: int
    value: torch.Tensor
    divisor: torch.Tensor | None = None


class Terms(NamedTuple):
    """`factors` has the cross-entropies from left to right. `has_rest` says that the loss holds more than them."""

    factors: dict[CrossEntropy, Scalar]
    has_rest: bool
    is_alone: bool  # the loss is one cross-entropy as it came
    sums: list[int | None]  # if all addends are sums: the `length` of those that have no factor
    products: list[_Product]
    edges: list[_Edge]

    def is_sum_over(self, samples: int) -> bool:
        return any(length is None or (samples > 1 and length % samples == 0) for length in self.sums)

    def has_one_for_each(self, samples: int) -> bool:
        """Whether a loop has made a cross-entropy for each sample, so that the loss is a mean over samples."""
        shapes = [term.target_shape for term in self.factors]
        if self.is_alone or len(shapes) % samples or (samples > 1 and all(s[:1] == (samples,) for s in shapes)):
            return False
        if all(_is_one_row(child(term.nll), samples) for term in self.factors):
            return True
        factors = list(self.factors.values())
        count_alike = all(isinstance(f, float) and isclose(f, factors[0], rel_tol=1e-6) for f in factors)
        is_averaged = count_alike and any(edge.divides_by(samples) for edge in self.edges)
        return is_averaged and len(shapes) == samples and any(prod(shape) % samples for shape in shapes)


NO_TERMS = Terms({}, True, False, [], [], [])


class LossReader:
    """Remembers each node until `forget`, so that a value can be read again once backward has freed its graph."""

    def __init__(self, stays_on_device: bool) -> None:
        self._stays_on_device = stays_on_device
        self._known: dict[Node, list[_Edge] | CrossEntropy | _Summation | None] = {}
        self._products: dict[Node, list[_Product]] = {}

    def read(self, value: torch.Tensor) -> Terms:
        terms = self._walk(value.grad_fn if value.numel() == 1 else None)
        if terms.is_alone:
            next(iter(terms.factors)).note_value(value)
        return terms

    def divide(self, terms: Terms, divisors: Mapping[CrossEntropy, Scalar]) -> list[RemovableHandle]:
        """Until the handles are removed, backward runs as if the cross-entropies had had these divisors."""
        handles = [handle for term, divisor in divisors.items() for handle in term.divide_by(divisor)]
        for product in terms.products if handles else ():  # a learned factor's gradient is what it multiplies
            if factors := self._walk(child(product.node, 1 - product.place)).factors:
                own = sum(factor * term.total / nonzero(term.divisor) for term, factor in factors.items())
                rest = scalar(product.value, self._stays_on_device) - own
                value = sum(factor * term.total / divisors[term] for term, factor in factors.items())
                value = value + choose(rest == rest, rest, 0.0)
                if product.divisor is not None:
                    value = -value / scalar(product.divisor, self._stays_on_device) ** 2
                handles.append(product.node.register_hook(partial(_replace, product.place, value)))
        return handles

    def forget(self) -> None:
        self._known.clear()
        self._products.clear()

    def _walk(self, root: Node) -> Terms:
        found: dict[Node, CrossEntropy] = {}
        inner: dict[Node, list[_Edge]] = {}
        sums: list[int | None] = []
        has_rest, is_all_sums, is_alone = False, True, True
        pending = [(root, False)]
        while pending:
            node, is_scaled = pending.pop()
            if node in inner:
                continue
            reading = None if node is None else self._reading(node)
            if isinstance(reading, list):
                inner[node] = reading
                is_alone &= len(reading) == 1 and reading[0][1:3] == (1, None)
                pending += [(edge.node, is_scaled or edge.factor is not None) for edge in reversed(reading)]
            elif isinstance(reading, CrossEntropy):
                found[node], is_all_sums = reading, False
            else:
                has_rest = True
                is_all_sums &= reading is not None or node is None
                sums += [reading.length] if reading is not None and not is_scaled else []
        is_alone &= bool(found)
        factors = dict.fromkeys(found, 1.0) if is_alone or not found else self._factors(root, inner)
        return Terms(
            {term: factors[node] for node, term in found.items()},
            has_rest,
            is_alone,
            sums if is_all_sums else [],
            [product for node in inner for product in self._products.get(node, ())],
            [edge for edges in inner.values() for edge in edges],
        )

    def _factors(self, root: Node, inner: dict[Node, list[_Edge]]) -> Mapping[Node, Scalar]:
        """The loss's derivative by each node."""
        graph = {node: [edge.node for edge in edges if edge.node is not None] for node, edges in inner.items()}
        factors: dict[Node, Scalar] = {root: 1.0}
        for node in reversed(list(TopologicalSorter(graph).static_order())):
            for edge in inner.get(node, ()):
                factor = factors[node] * edge.sign
                if edge.factor is not None:
                    given = scalar(edge.factor, self._stays_on_device)
                    factor = factor * (given if edge.power > 0 else _reciprocal(given))
                factors[edge.node] = factors.get(edge.node, 0.0) + factor
        return factors

    def _reading(self, node: Node) -> list[_Edge] | CrossEntropy | _Summation | None:
        """What the node is, or None if the walk does not pass it."""
        if node not in self._known:
            try:
                self._known[node] = self._read_node(node)
            except UnreadableError:
                self._known[node] = None
        return self._known[node]

    def _read_node(self, node: Node) -> list[_Edge] | CrossEntropy | _Summation | None:
        nll, smoothing = entropy.match(node) or (None, None)
        reduction = getattr(nll or node, "_saved_reduction", None)
        if nll is not None and reduction == entropy.MEAN:
            return CrossEntropy(nll, smoothing, self._stays_on_device)
        if reduction is not None:
            return _Summation(None) if reduction == entropy.SUM else None
        kind, inputs = _kind(node), [each for each, _ in node.next_functions]
        if kind in _RESHAPES or kind == "NanToNum":
            return [_Edge(inputs[0])]
        if kind == "Neg":
            return [_Edge(inputs[0], -1.0)]
        if kind == "Rsub" and len(inputs) == 1:  # a number less the input
            return [_Edge(inputs[0], -float(node._saved_alpha)), _Edge(None)]
        if kind in ("Add", "Sub"):
            sign = getattr(node, "_saved_alpha", 1) * (1.0 if kind == "Add" else -1.0)
            return [_Edge(inputs[0]), _Edge(inputs[1] if len(inputs) > 1 else None, sign)]
        if kind in ("Mul", "Div") and getattr(node, "_saved_rounding_mode", None) is None:
            return self._read_product(node, kind == "Div", inputs)
        return _read_reduction(node, kind == "Mean") if kind in ("Sum", "Mean") else None

    def _read_product(self, node: Node, divides: bool, inputs: list[Node]) -> list[_Edge] | None:
        left, right = (*inputs, None)[:2]
        if left is not None and right is not None:
            first, second = saved(node, "self"), saved(node, "other")
            if divides:
                self._products[node] = [_Product(node, 1, first, second)]
                return [_Edge(left, 1.0, second, -1)]
            self._products[node] = [_Product(node, 1, first), _Product(node, 0, second)]
            return [_Edge(left, 1.0, second), _Edge(right, 1.0, first)]
        if left is not None:
            return [_Edge(left, 1.0, saved(node, "other"), -1 if divides else 1)]
        return None if divides else [_Edge(right, 1.0, saved(node, "self"))]


def _read_reduction(node: Node, is_mean: bool) -> list[_Edge] | _Summation | None:
    """The walk passes a sum or mean of one number, or of a stack of numbers that may be multiplied by constants."""
    shape, below = node._saved_self_sym_sizes, child(node)
    count, stack, weights = prod(shape), below, None
    if count == 1:
        return [_Edge(below)]
    if _kind(below) == "Mul" and len(inputs := below.next_functions) == 2 and None in (inputs[0][0], inputs[1][0]):
        stack = inputs[0][0] or inputs[1][0]
        weights = partial(saved, below, "other" if inputs[0][0] is not None else "self")
    if _kind(stack) in ("Stack", "Cat") and len(stack.next_functions) == count:
        factors = [1.0 if is_mean else None] * count if weights is None else weights().expand(shape).flatten().unbind()
        sign = 1 / count if is_mean else 1.0
        return [_Edge(each, sign, factor) for (each, _), factor in zip(stack.next_functions, factors, strict=True)]
    # What has been multiplied, divided or filled in term by term before it is added up may well be a mean.
    may_be_mean = is_mean or _kind(below) in ("Mul", "Div", "Mean") or below.name().endswith("CopySlices")
    return None if may_be_mean or not count else _Summation(shape[0])


def _is_one_row(node: Node, samples: int) -> bool:
    """Whether a tensor was taken out of one that has a row, or a piece, for each sample."""
    while (kind := _kind(node)) in _SAME_ROWS:
        node = child(node)
    if kind == "Select":
        return bool(node._saved_dim == 0 and node._saved_self_sym_sizes[0] == samples)
    return kind in ("Unbind", "SplitWithSizes") and node._saved_dim == 0 and len(node._input_metadata) == samples


def _kind(node: Node) -> str:
    """Torch's own nodes are named like "MulBackward1". Any other is of no kind that is known here."""
    stem, _, number = node.name().rpartition("Backward")
    return str(stem) if number.isdigit() else ""


def _reciprocal(value: Scalar) -> Scalar:
    return 1 / value if isinstance(value, torch.Tensor) or value else float("inf")


def _replace(index: int, slope: Scalar, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> tuple[Any, ...]:
    if inputs[index] is None:
        return inputs
    gradient = (outputs[0] * slope).to(inputs[index].dtype).reshape(inputs[index].shape)
    return *inputs[:index], gradient, *inputs[index + 1 :]
