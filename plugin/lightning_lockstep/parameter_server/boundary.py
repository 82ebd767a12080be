"""Values on their way between a trainer and the server, in a graph that Distributed Autograd can always finish.

The sender calls `seal` to make a `Message` of a value, and the receiver calls `unseal`.

Distributed Autograd expects a gradient for every tensor that was sent, and waits out its timeout for one that the loss
does not use, such as an LSTM's last state. So `unseal` also returns an *anchor*, a scalar that depends on all of the
message's tensors, and backward starts from all anchors as well as from the loss.

An unused tensor would then get a gradient of zeros, which weight decay and momentum would act on. So a vector, `marks`,
travels with the tensors. Its gradient is 1 for each tensor that really got a gradient, and 0 for the others. It has
one spare element, so that it is never empty.
"""

import io
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from lightning_lockstep.parameter_server.pickling import SkeletonPickler, SkeletonUnpickler, TensorByName


class Message(NamedTuple):
    """`skeleton` is the value without its tensors. Those at the positions in `tracked` need gradients."""

    skeleton: bytes
    tensors: list[Tensor]
    tracked: list[int]
    marks: Tensor | None


def seal(
    value: Any,
    *,
    graph: bool,
    after: Tensor | None = None,
    name_of: Callable[[Tensor], str | None] = lambda _: None,
    on_backward: Callable[[], None] | None = None,
) -> Message:
    """Turn `value` into a message. Without `graph`, no gradient comes back.

    For a reply, `after` is the request's anchor, which backward then reaches by way of the reply. A tensor for which
    `name_of` gives a name is sent as that name. `on_backward` is called when gradients come back.
    """
    buffer = io.BytesIO()
    pickler = SkeletonPickler(buffer, name_of)
    pickler.dump(value)
    tensors = [tensor.cpu() for tensor in pickler.tensors]
    tracked = [index for index, tensor in enumerate(tensors) if tensor.requires_grad and torch.is_grad_enabled()]
    sent = [tensor.detach() for tensor in tensors]
    marks = None
    if graph and (tracked or after is not None):
        marks, *sealed = _Seal.apply(on_backward, after, *(tensors[index] for index in tracked))
        for index, tensor in zip(tracked, sealed, strict=True):
            sent[index] = tensor
    return Message(buffer.getvalue(), sent, tracked, marks)


def unseal(
    message: Message,
    device: torch.device,
    named: TensorByName | None,
    on_backward: Callable[[], None] | None = None,
) -> tuple[Any, Tensor | None]:
    """The value, and the anchor from which backward must start if the message is part of a distributed graph."""
    tensors = list(message.tensors)
    marks = message.marks
    anchor = None
    if marks is None and message.tracked:  # they require gradients as they would in one process, but lead nowhere
        marks = torch.zeros(len(message.tracked) + 1, requires_grad=True)
    if marks is not None:
        anchor, *opened = _Unseal.apply(on_backward, marks, *(tensors[index] for index in message.tracked))
        for index, tensor in zip(message.tracked, opened, strict=True):
            tensors[index] = tensor
    value = SkeletonUnpickler(message.skeleton, [tensor.to(device) for tensor in tensors], named).load()
    return value, None if message.marks is None else anchor


class _Seal(Function):
    @staticmethod
    def forward(
        ctx: Any, on_backward: Callable[[], None] | None, after: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.on_backward = on_backward
        return torch.zeros(len(tensors) + 1), *(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, marks: Tensor, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.on_backward is not None:
            ctx.on_backward()
        real = marks.tolist()
        return None, None, *(gradient if real[index] else None for index, gradient in enumerate(gradients))


class _Unseal(Function):
    @staticmethod
    def forward(
        ctx: Any, on_backward: Callable[[], None] | None, marks: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.on_backward = on_backward
        ctx.marks_dtype = marks.dtype
        return torch.zeros(()), *(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, _: Tensor | None, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.on_backward is not None:
            ctx.on_backward()
        real = [gradient is not None for gradient in gradients]
        return None, torch.tensor([*real, False], dtype=ctx.marks_dtype), *gradients
