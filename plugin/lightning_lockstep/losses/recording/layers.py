"""Skipping the submodules that only turn rows into rows, so that recording costs the same at any depth.

A submodule's first call is recorded whole. If nothing came of it but its outputs' rows, later calls run with the
recorder paused, and their outputs get the tags of that first call.
"""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_lockstep.losses.calls import leaves_in
from lightning_lockstep.losses.recording.compiled import keep_from_compiler
from lightning_lockstep.losses.recording.tape import Tape
from lightning_lockstep.losses.remarks import Reason, Remark
from lightning_lockstep.losses.rules.axes import axis_by_size
from lightning_lockstep.losses.sites import calling_site
from lightning_lockstep.losses.tags import Node, Opaque, Order, Piece, Rows, Shared, Tag

if TYPE_CHECKING:
    from lightning_lockstep.losses.recording.recorder import Recorder

# Torch calls this attribute in the place of a module's hooks and `forward`. Unlike a hook, it leaves fused paths on.
_ATTRIBUTE = "_compiled_call_impl"
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)
_INHERITS = "the tag of the input"
_UNUSED = "no rows, but the step has had no use for it, as for the value that a Metric returns"

Outputs = list[tuple[int, Any]]  # each output's number of dimensions, and its tag


class _Gate:
    """Stands in front of one module. `known` has its outputs for each kind of input, or None if it must be recorded."""

    def __init__(self, layers: "Layers", module: nn.Module) -> None:
        self.module = module
        self.before = vars(module).get(_ATTRIBUTE)
        self.known: dict[Hashable, Outputs | None] = {}
        self.is_needed = False
        is_fused = isinstance(module, _FUSED) and all(_is_torchs(each) for each in module.modules())
        self.is_always_skipped = is_fused or isinstance(module, _BatchNorm)  # BatchNorm has a notice of its own.
        self._layers = layers

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = self.before or self.module._call_impl
        visit = None if torch.compiler.is_dynamo_compiling() else self._layers.enter(self, args, kwargs)
        if visit is None:
            return run(*args, **kwargs)
        try:
            output = run(*args, **kwargs)
        except BaseException:
            self._layers.abandon(visit)
            raise
        self._layers.leave(visit, output)
        return output

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module has no gate."""
        return type(None), ()

    def open(self) -> None:
        vars(self.module)[_ATTRIBUTE] = self

    def close(self) -> None:
        if vars(self.module).get(_ATTRIBUTE) is self:
            del vars(self.module)[_ATTRIBUTE]
            if self.before is not None:
                vars(self.module)[_ATTRIBUTE] = self.before


@dataclass(eq=False)
class _Visit:
    """One call of a module. `source` is the input that its outputs take after, with its tag."""

    gate: _Gate
    key: Hashable
    source: tuple[int, Tag]
    is_skipped: bool
    outer: "_Visit | None" = None
    inner: list["_Visit"] = field(default_factory=list)
    state: Any = None
    has_ended: bool = False

    def note_use(self) -> None:
        """The step uses a tensor from within this call. If it has ended, the module cannot be skipped."""
        visit: _Visit | None = self
        while visit is not None and visit.has_ended:
            visit.gate.known[visit.key] = None
            visit = visit.outer


class Layers:
    """`on_idle_call` is called when a watched module is, while nothing is being recorded."""

    def __init__(self, recorder: "Recorder") -> None:
        self.on_idle_call: Callable[[], None] | None = None
        self._recorder = recorder
        self._gates: weakref.WeakSet[_Gate] = weakref.WeakSet()
        self._roots: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._buffers: set[int] | None = None
        self._first_visits: list[_Visit] = []

    def watch(self, root: nn.Module) -> None:
        self._roots.add(root)
        self._open_gates(root)
        vars(root)[_ATTRIBUTE].is_needed = True

    def is_buffer(self, tensor: Tensor) -> bool:
        if self._buffers is None:
            self._buffers = {id(buffer) for root in self._roots for buffer in root.buffers()}
        return id(tensor) in self._buffers

    def forget_skipping(self, is_surprised: bool) -> None:
        """Before a step that is learnt. After a surprise, any module that was skipped may be its cause."""
        for root in self._roots:
            self._open_gates(root)
        for gate in self._gates if is_surprised else ():
            gate.known = {key: None for key, outputs in gate.known.items() if outputs is None}

    def end_step(self) -> None:
        """Take the gates off the modules that are only ever called within a skipped one."""
        self._buffers = None
        pending = [(visit, False) for visit in self._first_visits]
        hidden = []
        while pending:
            visit, is_hidden = pending.pop()
            if is_hidden:
                hidden.append(visit.gate)
            else:
                visit.gate.is_needed = True
            is_skipped = visit.gate.known.get(visit.key) is not None
            pending += [(inner, is_hidden or is_skipped) for inner in visit.inner]
        for gate in hidden:
            if not gate.is_needed:
                gate.close()
        self._first_visits = []

    def close(self) -> None:
        for gate in [*self._gates]:
            gate.close()

    def enter(self, gate: _Gate, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Visit | None:
        recorder = self._recorder
        if not recorder.is_recording and self.on_idle_call is not None:
            self.on_idle_call()
        if (tape := recorder.tape) is None or not recorder.pause():
            return None
        visit = None
        try:
            if recorder.compiled.is_ahead:
                recorder.compiled.catch_up(tape)
            visit = self._visit(tape, gate, [each for each in leaves_in((args, kwargs)) if isinstance(each, Tensor)])
        finally:
            if visit is None or not visit.is_skipped:
                recorder.listen()
        return visit

    def abandon(self, visit: _Visit) -> None:
        """A call that has raised teaches nothing."""
        if visit.is_skipped:
            self._recorder.listen()
        elif self._recorder.tape is not None:
            self._recorder.tape.scope = visit.outer

    def leave(self, visit: _Visit, returned: Any) -> None:
        recorder, tape = self._recorder, self._recorder.tape
        if tape is None:
            return
        recorder.pause()
        try:
            outputs = [each for each in leaves_in(returned) if isinstance(each, Tensor)]
            if not visit.is_skipped:
                if recorder.compiled.is_ahead:
                    recorder.compiled.catch_up(tape)
                self._learn(tape, visit, outputs)
                return
            known = visit.gate.known.get(visit.key)
            if known is not None and [dims for dims, _ in known] == [each.dim() for each in outputs]:
                for output, (_, tag) in zip(outputs, known, strict=True):
                    if tag is _UNUSED:
                        visit.has_ended = True
                        tape.put(output, Opaque(Remark(Reason.HIDDEN, calling_site().place)), scope=visit)
                    else:
                        tape.put(output, _like_before(tag, output, visit.source, tape))
            else:
                tape.is_surprised |= known is not None
                for output in outputs:
                    tape.put(output, _by_size(output, visit.source, tape))
        finally:
            recorder.listen()

    def _visit(self, tape: Tape, gate: _Gate, inputs: list[Tensor]) -> _Visit | None:
        """None if the call must simply be recorded."""
        kinds: list[Any] = [gate.module.training]
        source: tuple[int, Tag] = 0, None
        are_plain = True
        if not tape.sizes.own_parts and inputs and inputs[0].dim():
            tape.sizes.adopt(inputs[0])
        for tensor in inputs:
            tag = tape.tag_of(tensor)
            if isinstance(tag, Node) or (isinstance(tag, Rows) and not _are_plain(tag)):
                are_plain = False
            kinds.append((tag.axes, tag.per_sample > 0) if isinstance(tag, Rows) else type(tag))
            if _RANKING.get(type(tag), 0) > _RANKING.get(type(source[1]), 0):
                source = (tensor.shape[tag.axes[0]] if isinstance(tag, Rows) and tag.axes else 0), tag
        key = tuple(kinds) if are_plain else None
        if gate.is_always_skipped and _attends_over_samples(gate.module, inputs[0], source[1]):
            source = 0, Opaque(Remark(Reason.RELATES, calling_site().place))
        if gate.is_always_skipped or gate.known.get(key) is not None:
            return _Visit(gate, key, source, is_skipped=True)
        if key in gate.known:
            return None

        visit = _Visit(gate, key, source, is_skipped=False, outer=tape.scope)
        if visit.outer is None:
            self._open_gates(gate.module)
        (self._first_visits if visit.outer is None else visit.outer.inner).append(visit)
        visit.state = tape.calls, tape.clues.settings, {*tape.clues.read}, {*tape.clues.reduced}, [*tape.clues.escapes]
        tape.scope = visit
        return visit

    def _learn(self, tape: Tape, visit: _Visit, outputs: list[Tensor]) -> None:
        calls, settings, *clues = visit.state
        is_hidden = tape.calls == calls  # It ran where the recorder cannot see, as TorchScript does.
        tape.scope = visit.outer
        known: Outputs = []
        may_skip = visit.key is not None and settings == tape.clues.settings
        for output in outputs:
            if tape.has_tag(output) or not (is_hidden or output.requires_grad):
                tag = tape.tag_of(output)
            else:
                tag = _by_size(output, visit.source, tape)
            is_inherited = isinstance(tag, Opaque | Piece) and tag == visit.source[1]
            is_plain = tag is None or isinstance(tag, Shared) or (isinstance(tag, Rows) and _are_plain(tag))
            if output.dim() and (is_inherited or is_plain):
                known.append((output.dim(), _INHERITS if is_inherited else tag))
                tape.put(output, tag)
            else:
                known.append((output.dim(), _UNUSED))
                tape.put(output, tag, scope=visit)
                may_skip &= not output.requires_grad
        visit.has_ended = True
        visit.state = None
        visit.source = 0, None
        visit.gate.known[visit.key] = known if may_skip else None
        if may_skip and all(tag is not _UNUSED for _, tag in known):
            # Later steps will not see what it did, so this one must not go by that either.
            tape.clues.read, tape.clues.reduced, tape.clues.escapes = clues

    def _open_gates(self, root: nn.Module) -> None:
        for module in root.modules():
            if not isinstance(vars(module).get(_ATTRIBUTE), _Gate):
                self._gates.add(gate := _Gate(self, module))
                gate.open()


_RANKING = {Shared: 1, Rows: 2, Piece: 3, Opaque: 4}


def _like_before(tag: Any, output: Tensor, source: tuple[int, Tag], tape: Tape) -> Tag:
    length, given = source
    if tag is _INHERITS or (isinstance(tag, Shared) and isinstance(given, Shared)):
        return given
    if not isinstance(tag, Rows):
        return tag
    is_same = isinstance(given, Rows) and output.shape[tag.axes[0]] == length
    if is_same and (tag.per_sample > 0) == (given.per_sample > 0):  # type: ignore[union-attr]
        return Rows(tag.axes, given.per_sample, given.order if tag.order is Order.OWN else tag.order, given.own)  # type: ignore[union-attr]
    if tag.per_sample and (by_size := tape.sizes.own_parts.get(output.shape[tag.axes[0]])) is not None:
        return Rows(tag.axes, 1, Order.ANY, by_size)
    return Rows(tag.axes, 0, Order.ANY, tape.sizes.unknown_part)


def _by_size(output: Tensor, source: tuple[int, Tag], tape: Tape) -> Tag:
    length, given = source
    if not isinstance(given, Rows) or output.is_nested:
        return given or (Shared.CONSTANT if output.requires_grad else None)
    if len(given.axes) > 1:
        return Opaque(Remark(Reason.RELATES, given.place))
    if given.axes and length in output.shape:
        axis = axis_by_size(output.shape, length, given.axes[0])
        return Rows((axis,), given.per_sample, given.order, given.own)
    return tape.sizes.rows_by_size(output, comes_from_model=True) or Opaque(Remark(Reason.HIDDEN, ""))


def _are_plain(rows: Rows) -> bool:
    has_count = rows.scale is not None and getattr(rows.scale.node, "place", "") == ""
    return len(rows.axes) == 1 and isinstance(rows.order, Order) and not has_count and rows.compared is None


def _attends_over_samples(module: nn.Module, first: Tensor, tag: Tag) -> bool:
    if not isinstance(module, _FUSED) or not isinstance(tag, Rows) or first.is_nested or first.dim() != 3:
        return False
    attention = next(each for each in module.modules() if isinstance(each, nn.MultiheadAttention))
    return tag.axes == (int(attention.batch_first),) and tag.per_sample == 1 and first.shape[0] != first.shape[1]


def _is_torchs(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.")


keep_from_compiler(_Gate.__call__, with_callees=False)
keep_from_compiler(Layers.enter, with_callees=True)
keep_from_compiler(Layers.abandon, with_callees=True)
keep_from_compiler(Layers.leave, with_callees=True)
