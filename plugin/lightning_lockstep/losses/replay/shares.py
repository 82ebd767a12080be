"""A rank's *share*: the tensor that it differentiates in the place of its loss.

Its value is one process's loss. Its gradient is the world size times what this rank's samples add to one process's
gradient, so the mean that the buckets take is one process's. A gradient that a layer injects is then averaged, as under
ddp. The weighting cannot be left to the buckets, since sync BatchNorm and `gather` send gradients between ranks during
backward.
"""

from typing import Any

import torch
from torch import Tensor

from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.losses.replay.formula import Formula, OwnTerm
from lightning_lockstep.losses.replay.joining import GlobalValue, JoinedLeaf, JoinedTerm
from lightning_lockstep.losses.tags import FOR_DDP, Join, Node, Number, Reduction


class _Substitute(torch.autograd.Function):
    """Has the value of `whole`, and passes its gradient on to each of `own`, times a factor.

    The values of `own` are never read, so it does no harm if they are NaN.
    """

    @staticmethod
    def forward(context: Any, whole: Tensor, factors: list[Scalar], *own: Tensor) -> Tensor:
        context.factors = factors
        context.shapes = [each.shape for each in own]
        return whole.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        sent = []
        for factor, shape in zip(context.factors, context.shapes, strict=True):
            product = gradient if not isinstance(factor, Tensor) and factor == 1 else gradient * factor
            sent.append(product if product.shape == shape else product.reshape(shape))
        return None, None, *sent


def scaled(loss: Tensor, whole: Tensor, factor: Scalar) -> Tensor:
    """A tensor with the value of `whole`, and the gradient of `loss` times `factor`."""
    return _Substitute.apply(whole, [factor], loss) if loss.numel() == 1 else loss * factor


def share_of(formula: Formula, whole: Tensor, joined: GlobalValue, weight: Scalar, ranks: float) -> Tensor | None:
    """The gradient is `ranks` times what this rank's samples add to one process's. None if they add nothing."""
    by_samples = [(coefficient, part) for coefficient, part in formula.rest if getattr(part, "requires_grad", False)]
    parts: list[tuple[Tensor, Scalar]] = []
    for own in formula.terms:
        if not own.value.requires_grad:
            continue
        if (term := joined.exact.get(own.term)) is None:
            by_samples.append((own.coefficient, own.value))
        elif own.term.instructions:
            parts.append((_replayed(own, term, weight, ranks), own.coefficient))
        else:
            parts.append((own.value, _factor(own.leaves[0], term.leaves[0], term, weight, ranks * own.coefficient)))
    for coefficient, part in by_samples:
        parts.append((part, weight * (ranks * coefficient) / joined.divisor))
    if not parts:
        return None
    return _Substitute.apply(whole, [factor for _, factor in parts], *(part for part, _ in parts))


def _replayed(own: OwnTerm, term: JoinedTerm, weight: Scalar, ranks: float) -> Tensor:
    """Run a term again on the joined leaves, each of which passes its gradient on to this rank's own leaf."""
    replay_inputs = []
    for node, joined, value in zip(own.leaves, term.leaves, term.replay_inputs, strict=True):
        # Constants on a device were not compared across the ranks, so this rank uses its own.
        if node.join is Join.CONSTANT and not node.value.is_cpu:
            value = node.value.detach().to(value.dtype)
        if not isinstance(node, Number) and node.value.requires_grad:
            value = _Substitute.apply(value, [_factor(node, joined, term, weight, ranks)], node.value.to(value.device))
        replay_inputs.append(value)
    return own.term.replay(replay_inputs, own.detached)


def _factor(node: Node, joined: JoinedLeaf, term: JoinedTerm, weight: Scalar, ranks: float) -> Scalar:
    """The derivative of a joined leaf with respect to this rank's own, times `ranks`."""
    if not isinstance(node, Reduction):
        return ranks / joined.divisor if node.opaque == FOR_DDP else weight * ranks / term.divisor
    if node.join is Join.LOGSUMEXP:
        return (node.value.detach().double() - joined.value).exp() * ranks
    if node.join in (Join.MAX, Join.MIN):
        return (node.value.detach().double() == joined.value).double() * ranks / joined.divisor
    return node.count * ranks / joined.divisor
