"""Following a tail through compiled code, without a graph break.

The first step of each kind runs eagerly, as a *lesson*. It shows which shapes the tail's tensors have, and which tags
go into each call with a small result. From then on the compiler traces `CompiledCalls.trace`, so that its graph also
returns a log of those calls. The tape catches up with the log afterwards, and takes the tags from the lesson.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_lockstep.losses.calls import Call, name_of
from lightning_lockstep.losses.recording.tape import Tape
from lightning_lockstep.losses.remarks import Reason, Remark
from lightning_lockstep.losses.rules.entropies import NAMES as ENTROPIES
from lightning_lockstep.losses.rules.reductions import SPREADS
from lightning_lockstep.losses.rules.tail import MOST_ELEMENTS
from lightning_lockstep.losses.sites import NOWHERE, Site
from lightning_lockstep.losses.tags import Node, Opaque, Order, Piece, Rows, Tag

_NEEDING_COMPILER = ("torch._higher_order_ops.", "torch.nn.attention.")
_MOST_SIGHTINGS = 1024
_MOST_LESSONS = 4  # What this many eager steps have not shown is given up on.

_Signature = tuple[str, tuple[int, ...], tuple[int, ...]]  # a name, the tensors' dimensions, and the result's shape

_functions: list[Any] = []  # The log names a function by its index here.


class _Sighting(NamedTuple):
    """A call in a lesson, with the tags that went into it. Nodes belong to that one step, so they become `Opaque`."""

    site: Site
    tags: list[Tag]


class CompiledCalls:
    """The lesson and the log of one kind of step.

    Attributes:
        is_ahead: Compiled code has run since the tape last caught up.
        is_learning: This step is a lesson.
        has_learnt: There has been one before.
    """

    def __init__(self) -> None:
        self.is_ahead = False
        # A linked list of (earlier log, call) pairs. The compiler would guard on the length of a real list.
        self._log: Any = None
        self.is_learning = True
        self.has_learnt = False
        self._shapes: list[tuple[int, ...]] = [()]  # of the tensors in tails
        self._sightings: dict[_Signature, list[_Sighting]] = {}
        self._turns: dict[_Signature, int] = {}  # how many calls of each signature this step has had
        self._has_run = False
        self._has_read_size = False
        self._lessons = 0
        self._steps_since_lesson = 0

    def begin(self, tape: Tape) -> None:
        self._take_log()
        self._turns.clear()
        if self.is_learning:
            self._sightings.clear()
            tape.on_call = self._learn
        elif self._has_run or self._steps_since_lesson == 0:
            # If no compiled code runs in the step after a lesson, this kind of step has none and needs no counting.
            tape.on_call = self._match_eager_call

    def end(self, tape: Tape) -> None:
        """If the step has used a tensor whose making was not seen, the next one is another lesson."""
        self._take_log()
        if self.is_learning:
            self._lessons += 1
            self._has_read_size = tape.clues.has_read_size
            self._sightings = {key: seen for key, seen in self._sightings.items() if key[2] in self._shapes}
        self._steps_since_lesson = 0 if self.is_learning else self._steps_since_lesson + 1
        self.is_learning = tape.is_surprised and self._lessons < _MOST_LESSONS
        self.has_learnt = True

    def trace(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call, and log it if its result has a shape that tails have. The compiler traces this method.

        A large argument is logged by its shape alone, so that the compiled graph need not keep it.
        """
        number, name, writes = _introduce(function)
        if args and not isinstance(args[0], Tensor) and _is_operator(function):
            torch._dynamo.graph_break()  # Under any mode, the compiler mistakes NumPy's operators for a tensor's.
        is_small_write = writes and isinstance(args[0], Tensor) and self._is_small(args[0])
        before = args[0].clone() if is_small_write else None
        result = function(*args, **kwargs)
        self.is_ahead = True
        results = args[0] if writes else result
        first = results[0] if isinstance(results, tuple) and len(results) else results
        if not isinstance(first, Tensor) or not self._is_small(first):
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
        self._log = self._log, (number, given, named, before, results, copies)
        return result

    def catch_up(self, tape: Tape) -> None:
        """Pass the logged calls to the tape, as if it had seen them itself."""
        log = self._take_log()
        self._has_run = True
        tape.has_compiled_code = True
        if self._has_read_size:
            tape.clues.assume_size_is_read()
        on_call = tape.on_call
        tape.on_call = None
        try:
            with torch._C.DisableTorchFunction():
                for entry in log:
                    self._follow(tape, *entry)
        finally:
            tape.on_call = on_call

    def _take_log(self) -> list[Any]:
        entries = []
        while self._log is not None:
            self._log, entry = self._log
            entries.append(entry)
        self.is_ahead = False
        return entries[::-1]

    def _follow(
        self, tape: Tape, number: int, given: Any, named: Any, before: Tensor | None, results: Any, copies: Any
    ) -> None:
        def tensor(value: Any) -> Any:
            is_logged_shape = isinstance(value, dict) and value.keys() == {"shape", "dtype"}
            return torch.empty(value["shape"], dtype=value["dtype"], device="meta") if is_logged_shape else value

        function = _functions[number]
        args, kwargs = tuple(map(tensor, given)), {key: tensor(each) for key, each in named.items()}
        args, kwargs = _as_a_mode_gets_them(function, args, kwargs)
        call = tape.call_of(function, *name_of(function), args, kwargs, tape.known_tag)
        pairs = [(results, copies)] if isinstance(results, Tensor) else [*zip(results, copies, strict=True)]
        seen = self._next_sighting(call, pairs[0][1])
        call.known_site = seen.site if seen else NOWHERE
        for place, tag in enumerate(call.tags):
            if not isinstance(tag, Node | Opaque):
                call.tags[place] = _as_now(seen.tags[place], tape) if seen else Opaque(Remark(Reason.HIDDEN, ""))
                tape.is_surprised |= seen is None and call.tensors[place].requires_grad
        if before is not None and not isinstance(call.tags[0], Node):
            call.replace_first(before)
        tape.follow(call, copies)
        for result, copy in pairs:
            tape.put(result, tape.known_tag(copy))

    def _is_small(self, tensor: Tensor) -> bool:
        """Whether the tensor has a shape that tails have. Comparing keeps sizes symbolic, where hashing would not."""
        return any(len(shape) == tensor.dim() and tuple(tensor.shape) == shape for shape in self._shapes)

    def _learn(self, call: Call, result: Tensor, tag: Tag) -> Tag:
        if isinstance(tag, Node):
            in_tail = [result, *(call.tensors if any(isinstance(each, Node) for each in call.tags) else ())]
            self._shapes += {tuple(each.shape) for each in in_tail} - set(self._shapes)
        if not result.is_nested and result.numel() <= MOST_ELEMENTS:
            seen = self._sightings.setdefault(_signature(call, result), [])
            if len(seen) < _MOST_SIGHTINGS:
                seen.append(_Sighting(call.site, [_remembered(each, call) for each in call.tags]))
        return tag

    def _match_eager_call(self, call: Call, result: Tensor, tag: Tag) -> Tag:
        """Match an eager call with its sighting, so that the logged calls after it are matched with the right ones.

        A call that is part of a running graph is left out, since it will be logged. The call's rows may come from
        compiled code, where nothing saw that they relate samples, so the lesson's tag for that applies.
        """
        if result.is_nested or result.shape not in self._shapes or call.site.place.startswith("<eval_with_key>"):
            return tag
        seen = self._next_sighting(call, result)
        if seen is None or not self._has_run:
            return tag
        remarks = [each.remark for each in seen.tags if isinstance(each, Opaque) and each.remark is not None]
        related = next((remark for remark in remarks if remark.reason is Reason.RELATES), None)
        return tag if related is None or not any(isinstance(each, Rows) for each in call.tags) else Opaque(related)

    def _next_sighting(self, call: Call, result: Tensor) -> _Sighting | None:
        signature = _signature(call, result)
        seen = self._sightings.get(signature, ())
        turn = self._turns.get(signature, 0)
        self._turns[signature] = turn + 1
        return seen[turn] if turn < len(seen) else None


class _WithoutNaN(torch.autograd.Function):
    """Replaces NaN gradients with 0.

    A compiled backward also runs the step's own tail, on a gradient of 0. That gives NaN if the tail has divided by 0.
    """

    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return torch.where(gradient.isnan(), 0, gradient)


@torch.compiler.assume_constant_result
def _introduce(function: Any) -> tuple[int, str, bool]:
    """A function's index, name and whether it writes. This runs at trace time, as traced code cannot get at those."""
    if function not in _functions:
        _functions.append(function)
    return _functions.index(function), *name_of(function)


@torch.compiler.assume_constant_result
def _is_operator(function: Any) -> bool:
    return getattr(function, "__qualname__", "").startswith(("Tensor.", "TensorBase."))


@contextmanager
def running_eagerly() -> Iterator[None]:
    """Run compiled code eagerly.

    `torch.cond` and `flex_attention` still compile, since that is how they find the tensors in their closures.
    """
    plain_compile = torch.compile

    def compile_in_earnest(*args: Any, **kwargs: Any) -> Any:
        compiled = plain_compile(*args, **kwargs)
        is_torchs = sys._getframe(1).f_globals.get("__name__", "").startswith(_NEEDING_COMPILER)
        return partial(_with_default_stance, compiled) if is_torchs else compiled

    with torch.compiler.set_stance("force_eager"):
        torch.compile = compile_in_earnest
        try:
            yield
        finally:
            torch.compile = plain_compile


def _with_default_stance(compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.compiler.set_stance("default"):
        return compiled(*args, **kwargs)


def _as_a_mode_gets_them(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A logged call's arguments in the form that the recorder gets in eager code.

    There a function of `torch.nn.functional` passes each optional argument by name. The compiler leaves them as the
    user wrote them.
    """
    if not inspect.isfunction(function) or function.__module__ != "torch.nn.functional":
        return args, kwargs
    signature = inspect.signature(function)
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    required = [name for name, each in signature.parameters.items() if each.default is each.empty]
    return tuple(bound.arguments.pop(name) for name in required), bound.arguments


def _signature(call: Call, result: Tensor) -> _Signature:
    return call.name, tuple([each.dim() for each in call.tensors]), tuple(result.shape)


def _remembered(tag: Tag, call: Call) -> Tag:
    """A tag for a sighting, without whatever is true only of the lesson's own batch."""
    is_plain = isinstance(tag, Rows) and tag.scale is None and isinstance(tag.order, Order)
    if isinstance(tag, Node | Piece) or (isinstance(tag, Rows) and not is_plain):
        return call.opaque(Reason.HIDDEN)
    return tag._replace(compared=None) if isinstance(tag, Rows) else tag


def _as_now(tag: Tag, tape: Tape) -> Tag:
    """A sighting's tag, adjusted for whether this step's batch is padded."""
    return tag._replace(real_fraction=tape.sizes.unknown_fraction) if isinstance(tag, Rows) else tag
