"""A mean cross-entropy or NLL in a loss's graph, and giving its backward another divisor."""

from functools import cached_property
from typing import Any

import torch
from torch.nn import functional
from torch.utils.hooks import RemovableHandle

from lightning_lockstep.comm.agreement import Scalar

# A node of the autograd graph. Torch makes each kind's `_saved_*` attributes at build time, and does not type them.
Node = Any

MEAN, SUM = 1, 2  # torch's codes for `reduction`
_NLL = ("NllLossBackward0", "NllLoss2DBackward0")


class UnreadableError(Exception):
    """A node's saved tensor is gone, or could be had only by running the code that saved it."""


def saved(node: Node, name: str) -> Any:
    """What a node has saved for its backward. Unpacking under activation checkpointing would run forward again."""
    raw = getattr(node, f"_raw_saved_{name}", None)
    try:
        if raw is None or raw.unpack_hook is None:
            return getattr(node, f"_saved_{name}")
    except RuntimeError:  # freed by a backward, or changed in place
        pass
    raise UnreadableError


def scalar(value: Any, stays_on_device: bool) -> Scalar:
    """One number as a float, unless reading it would make the host wait."""
    if not isinstance(value, torch.Tensor):
        return float(value)
    return value.detach().reshape(()).double() if stays_on_device and not value.is_cpu else value.item()


def choose(condition: Any, if_true: Scalar, if_false: Scalar) -> Scalar:
    if isinstance(condition, torch.Tensor):
        return torch.where(condition, if_true, if_false)
    return if_true if condition else if_false


def child(node: Node, index: int = 0) -> Node:
    return node.next_functions[index][0]


def follow(node: Node, *kinds: str) -> Node:
    """The node after a chain of these kinds, along first inputs, or None if the graph has others."""
    for kind in kinds:
        if node is None or node.name() != kind:
            return None
        node = child(node)
    return node


def match(node: Node) -> tuple[Node, Node] | None:
    """If `node` ends a cross-entropy or NLL: its NLL node, and the node that ends its label smoothing, if any.

    Torch writes smoothing as `(1 - s) * nll + s / classes * smooth`, where `smooth` has the divisor that `nll` has.
    """
    if (kind := node.name()) in _NLL:
        return node, None
    if kind != "AddBackward0" or (nll := follow(child(node), "MulBackward1")) is None or nll.name() not in _NLL:
        return None
    start = follow(child(node, 1), "MulBackward1", *["DivBackward0"] * (nll._saved_reduction == MEAN))
    is_smoothing = follow(start, "SumBackward0", "MaskedFillBackward0", "NegBackward0", "SumBackward1") is not None
    return (nll, child(node, 1)) if is_smoothing else None


class CrossEntropy:
    """Its value is `total / divisor`. The divisor is the number of labels not ignored, or their classes' weight."""

    def __init__(self, nll: Node, smoothing: Node, stays_on_device: bool) -> None:
        self.nll = nll
        self._smoothing = smoothing
        self._stays_on_device = stays_on_device
        self.divisor = scalar(saved(nll, "total_weight"), stays_on_device)
        self.target_shape: torch.Size = saved(nll, "target").shape
        self._has_class_weights = saved(nll, "weight") is not None
        self._ignore_index = (nll._saved_ignore_index + 2**63) % 2**64 - 2**63  # torch shows it unsigned
        # With both smoothing and class weights, a divisor of 0 does not mean a total of 0.
        self.value_tells_total = smoothing is None or not self._has_class_weights
        self._value: tuple[torch.Tensor, int] | None = None  # with its version, since it may be changed in place

    def note_value(self, value: torch.Tensor) -> None:
        """Keep the cross-entropy's value, from which `total` follows even once backward has freed the graph."""
        if self._value is None and self.value_tells_total:
            self._value = value.detach(), value._version

    @cached_property
    def total(self) -> Scalar:
        """The graph does not keep a node's result, so without a noted value this works it out before backward."""
        if self._value is not None and self._value[0]._version == self._value[1]:
            return choose(self.divisor != 0, scalar(self._value[0], self._stays_on_device) * self.divisor, 0.0)
        scores, target, weight = (saved(self.nll, name) for name in ("self", "target", "weight"))
        with torch.no_grad():
            terms = functional.nll_loss(scores, target, weight, ignore_index=self._ignore_index, reduction="none")
            total = terms.sum(dtype=torch.float64)
            if self._smoothing is not None:
                scores = scores.movedim(1, -1) if scores.dim() > 1 else scores
                terms = (scores if weight is None else scores * weight).sum(-1)
                smooth = -terms.masked_fill(target == self._ignore_index, 0).sum(dtype=torch.float64)
                by_class = self._smoothing._saved_other
                total = total * (1 - by_class * scores.shape[-1]) + smooth * by_class
        return scalar(total, self._stays_on_device)

    def divide_by(self, divisor: Scalar) -> list[RemovableHandle]:
        """Until the handles are removed, backward gives the gradient of `total / divisor`, which must not be 0."""
        own = self.divisor
        if isinstance(own, float) and isinstance(divisor, float) and own == divisor:
            return []
        factor = own / divisor
        handles = [self.nll.register_prehook(lambda outputs: (times(outputs[0], factor),))]
        if self._has_class_weights and (isinstance(own, torch.Tensor) or own == 0):
            # A label that is ignored gets no gradient, but one whose class weighs nothing gets 0 / 0.
            handles.append(self.nll.register_hook(lambda inputs, _: (_unless(own == 0, inputs[0]), *inputs[1:])))
        if self._smoothing is not None:
            division = child(self._smoothing)
            handles.append(division.register_hook(lambda inputs, outputs: (times(outputs[0], 1 / divisor), inputs[1])))
        return handles


def times(gradient: torch.Tensor | None, factor: Scalar) -> torch.Tensor | None:
    return None if gradient is None else (gradient * factor).to(gradient.dtype)


def _unless(is_void: Any, gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else gradient.masked_fill(torch.as_tensor(is_void), 0)
