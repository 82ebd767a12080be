"""Following a tail through compiled code, without a graph break.

The first step of each kind runs eagerly, and shows what the tensors of each small call are. From then on the compiler
traces `CompiledCalls.trace`, so that its graph also returns those calls. The tape catches up with them afterwards.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy

from lightning_lockstep.losses.calls import Call, name_of
from lightning_lockstep.losses.reductions import ENTROPIES, SPREADS
from lightning_lockstep.losses.remarks import Reason, Remark
from lightning_lockstep.losses.sites import NOWHERE, Site
from lightning_lockstep.losses.tags import Node, Opaque, Order, Piece, Rows, Tag
from lightning_lockstep.losses.tail import MOST_ELEMENTS
from lightning_lockstep.losses.tape import Tape

_MOST_LESSONS = 4  # What is unseen even then is out of sight for good.

_Signature = tuple[str, tuple[int, ...], tuple[int, ...]]  # a name, the tensors' dimensions, and the result's shape


class _Sighting(NamedTuple):
    """A call in the eager step. What was a node there has the tag for a tensor that cannot be followed."""

    site: Site
    tags: list[Tag]


class CompiledCalls:
    """For one kind of step. `log` has what compiled code has returned since the tape last caught up."""

    def __init__(self) -> None:
        self.log: list[Any] = []
        self.is_learning = True
        self.has_learnt = False
        self._shapes: list[tuple[int, ...]] = [()]  # of the tensors in tails
        self._sightings: dict[_Signature, list[_Sighting]] = {}
        self._turns = Counter[_Signature]()
        self._has_read_size = False
        self._lessons = 0

    def begin(self, tape: Tape) -> None:
        self.log.clear()
        self._turns.clear()
        if self.is_learning:
            self._sightings.clear()
        tape.on_call = self._learn if self.is_learning else self._count

    def end(self, tape: Tape) -> None:
        """A step that has used something unseen is followed by one that is learnt anew."""
        self.log.clear()
        if self.is_learning:
            self._lessons += 1
            self._has_read_size = tape.clues.has_read_size
            self._sightings = {key: seen for key, seen in self._sightings.items() if key[2] in self._shapes}
        self.is_learning = tape.is_surprised and self._lessons < _MOST_LESSONS
        self.has_learnt = True

    def trace(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The compiler traces this. Large tensors are logged by their shape alone, so it need not keep them."""
        name = getattr(function, "__name__", "")
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        is_small_write = writes and isinstance(args[0], Tensor) and self._is_small(args[0])
        before = args[0].clone() if is_small_write else None
        result = function(*args, **kwargs)
        if not self.log:
            self.log.append(None)  # The tape must hear that tensors have been made out of its sight.
        results = args[0] if writes else result
        first = results[0] if isinstance(results, tuple) and len(results) else results
        if not isinstance(first, Tensor) or not self._is_small(first) or name == "__get__":
            return result

        def logged(value: Any, is_needed: bool) -> Any:
            is_large = isinstance(value, Tensor) and not self._is_small(value)
            return {"shape": [*value.shape], "dtype": value.dtype} if is_large and not is_needed else value

        given = [logged(each, name in SPREADS or (name in ENTROPIES and at > 0)) for at, each in enumerate(args)]
        named = {key: logged(each, name in ENTROPIES) for key, each in kwargs.items()}
        copies = first.clone() if first is results else [each.clone() for each in results]
        is_reduction = isinstance(args[0], Tensor) and not self._is_small(args[0]) if args else False
        if is_reduction and first is result and first.requires_grad:
            result = results = _WithoutNaN.apply(result)
        self.log.append((function, given, named, before, results, copies))
        return result

    def catch_up(self, tape: Tape) -> None:
        log = [entry for entry in self.log if entry is not None]
        self.log.clear()
        tape.has_compiled_code = True
        if self._has_read_size and not tape.clues.has_read_size:
            tape.clues.read.append(((max(tape.sizes.own_parts, default=1),), (0,)))
        count = tape.on_call
        tape.on_call = None
        try:
            with torch._C.DisableTorchFunction():
                for entry in log:
                    self._follow(tape, *entry)
        finally:
            tape.on_call = count

    def _follow(
        self, tape: Tape, function: Any, given: Any, named: Any, before: Tensor | None, results: Any, copies: Any
    ) -> None:
        def tensor(value: Any) -> Any:
            is_logged_shape = isinstance(value, dict) and value.keys() == {"shape", "dtype"}
            return torch.empty(value["shape"], dtype=value["dtype"], device="meta") if is_logged_shape else value

        args, kwargs = tuple(map(tensor, given)), {key: tensor(each) for key, each in named.items()}
        was_surprised = tape.is_surprised
        call = tape.call_of(function, *name_of(function), args, kwargs, guesses=False)
        pairs = [(results, copies)] if isinstance(results, Tensor) else [*zip(results, copies, strict=True)]
        signature = _signature(call, pairs[0][1])
        seen = self._sightings.get(signature, [])[self._turns[signature] :]
        self._turns[signature] += 1
        call.known_site = seen[0].site if seen else NOWHERE
        for place, tag in enumerate(call.tags):
            if not isinstance(tag, Node | Opaque):
                call.tags[place] = _as_now(seen[0].tags[place], tape) if seen else Opaque(Remark(Reason.HIDDEN, ""))
        tape.is_surprised = was_surprised or (not seen and any(each.requires_grad for each in call.tensors))
        if before is not None and not isinstance(call.tags[0], Node):
            call.args = before, *call.args[1:]
            call.tensors[0] = before
        tape.follow(call, copies)
        for result, copy in pairs:
            tape.put(result, tape.tag_of(copy) if tape.has_tag(copy) else None)

    def _is_small(self, tensor: Tensor) -> bool:
        for shape in self._shapes:  # A comparison keeps a size symbolic, where a hash would not.
            if len(shape) == tensor.dim() and tuple(tensor.shape) == shape:
                return True
        return False

    def _learn(self, call: Call, result: Tensor, tag: Tag) -> None:
        if isinstance(tag, Node):
            in_tail = [result, *(call.tensors if any(isinstance(each, Node) for each in call.tags) else ())]
            self._shapes += {tuple(each.shape) for each in in_tail} - set(self._shapes)
        if not result.is_nested and result.numel() <= MOST_ELEMENTS:
            sighting = _Sighting(call.site, [_remembered(each, call) for each in call.tags])
            self._sightings.setdefault(_signature(call, result), []).append(sighting)

    def _count(self, call: Call, result: Tensor, tag: Tag) -> None:
        """An eager call takes its turn too, unless it is part of a graph that is being run and will be logged."""
        if not result.is_nested and result.shape in self._shapes and not call.site.place.startswith("<eval_with_key>"):
            self._turns[_signature(call, result)] += 1


class _WithoutNaN(torch.autograd.Function):
    """A compiled backward also runs the step's own tail, on a gradient of 0. That gives NaN if it has divided by 0."""

    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return torch.where(gradient.isnan(), 0, gradient)


def keep_from_compiler(function: Callable[..., Any], with_callees: bool) -> None:
    """The compiler may trace through it, but does not compile it when eager code within a compiled step calls it."""
    callees = FrameAction.SKIP if with_callees else FrameAction.DEFAULT
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, callees))


def _signature(call: Call, result: Tensor) -> _Signature:
    return call.name, tuple([each.dim() for each in call.tensors]), tuple(result.shape)


def _remembered(tag: Tag, call: Call) -> Tag:
    """Only what holds for any batch is kept."""
    is_plain = isinstance(tag, Rows) and tag.scale is None and isinstance(tag.order, Order)
    if isinstance(tag, Node | Piece) or (isinstance(tag, Rows) and not is_plain):
        return call.opaque(Reason.HIDDEN)
    return tag._replace(compared=None) if isinstance(tag, Rows) else tag


def _as_now(tag: Tag, tape: Tape) -> Tag:
    return tag._replace(own=tape.sizes.unknown_part) if isinstance(tag, Rows) else tag
