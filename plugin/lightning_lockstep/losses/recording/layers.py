"""Skipping the submodules that only turn rows into rows, so that recording costs the same at any depth.

A submodule's first call is recorded whole. If the step has no use for anything from it but its outputs' rows, later
calls run with the recorder paused, and their outputs get the tags of that first call.
"""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from lightning_lockstep.compiler import keep_from_compiler
from lightning_lockstep.losses.calls import leaves_in
from lightning_lockstep.losses.guesses.clues import Clues
from lightning_lockstep.losses.recording import outputs
from lightning_lockstep.losses.recording.gates import Gate
from lightning_lockstep.losses.recording.outputs import Kind, KnownOutput, MainInput
from lightning_lockstep.losses.recording.tape import Tape
from lightning_lockstep.losses.remarks import Reason, Remark
from lightning_lockstep.losses.sites import calling_site
from lightning_lockstep.losses.tags import Node, Opaque, Piece, Rows, Shared

if TYPE_CHECKING:
    from lightning_lockstep.losses.recording.recorder import Recorder


@dataclass(eq=False)
class _Visit:
    """One call of a module.

    Attributes:
        key: Describes the inputs. `gate.known[key]` has the outputs of such a call, or None if it cannot be skipped.
        outer: The call that this one is within. This and the fields below are only set for a first call.
        calls_before: The tape's number of calls when it began.
        clues_before: A copy of the step's clues when it began. It is None for a call that is skipped.
    """

    gate: Gate
    key: Hashable
    main_input: MainInput
    has_ended: bool = False
    outer: "_Visit | None" = None
    inner: list["_Visit"] = field(default_factory=list)
    calls_before: int = 0
    clues_before: Clues | None = None

    def note_use(self) -> None:
        """The step uses a tensor that was made within this call. If the call has ended, it must never be skipped."""
        visit: _Visit | None = self
        while visit is not None and visit.has_ended:
            visit.gate.known[visit.key] = None
            visit = visit.outer


class Layers:
    """Decides at each module's gate whether its call is recorded or skipped.

    `on_idle_call` is called with any watched module that runs while no step is being recorded.
    """

    def __init__(self, recorder: "Recorder") -> None:
        self.on_idle_call: Callable[[nn.Module], None] | None = None
        self._recorder = recorder
        self._gates: weakref.WeakSet[Gate] = weakref.WeakSet()
        self._roots: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._buffers: set[int] | None = None
        self._first_visits: list[_Visit] = []

    def watch(self, root: nn.Module) -> None:
        self._roots.add(root)
        self._add_gates(root).is_needed = True

    def watch_all(self) -> None:
        """Put the gates back on all submodules, before a step that may call other ones than earlier steps have."""
        for root in self._roots:
            self._add_gates(root)

    def forget_what_is_skipped(self) -> None:
        """Have each skipped module's next call recorded again."""
        for gate in self._gates:
            gate.known = {key: None for key, known in gate.known.items() if known is None}

    def is_buffer(self, tensor: Tensor) -> bool:
        if self._buffers is None:
            self._buffers = {id(buffer) for root in self._roots for buffer in root.buffers()}
        return id(tensor) in self._buffers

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
                gate.remove()
        self._first_visits = []

    def close(self) -> None:
        for gate in [*self._gates]:
            gate.remove()

    # What a gate calls

    def enter(self, gate: Gate, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Visit | None:
        recorder = self._recorder
        if self.on_idle_call is not None and (recorder.is_provisional or not recorder.is_recording):
            self.on_idle_call(gate.module)
        if not recorder.pause():
            return None
        visit = None
        try:
            visit = self._visit(recorder.present_tape(), gate, _tensors_in((args, kwargs)))
        finally:
            if visit is None or visit.clues_before is not None:
                recorder.listen()
        return visit

    def leave(self, visit: _Visit, returned: Any) -> None:
        recorder = self._recorder
        if recorder.tape is None:
            return
        recorder.pause()
        try:
            finish = self._tag_skipped if visit.clues_before is None else self._learn
            finish(recorder.present_tape(), visit, _tensors_in(returned))
        finally:
            recorder.listen()

    def abandon(self, visit: _Visit) -> None:
        """The call has raised, so nothing is learnt from it."""
        if visit.clues_before is None:
            self._recorder.listen()
        elif self._recorder.tape is not None:
            self._recorder.tape.scope = visit.outer

    def _visit(self, tape: Tape, gate: Gate, inputs: list[Tensor]) -> _Visit | None:
        """Begin a call that is to be skipped, or recorded and learnt from. None if it is just to be recorded."""
        if not tape.sizes.real_fractions and inputs and inputs[0].dim():
            tape.sizes.adopt(inputs[0])
        kinds: list[Any] = [gate.module.training]
        main_input = MainInput()
        are_plain = True
        for tensor in inputs:
            tag = tape.tag_of(tensor)
            are_plain &= outputs.are_plain(tag) if isinstance(tag, Rows) else not isinstance(tag, Node)
            kinds.append((tag.axes, tag.per_sample > 0) if isinstance(tag, Rows) else type(tag))
            main_input = main_input.considering(tensor, tag)
        visit = _Visit(gate, tuple(kinds) if are_plain else None, main_input)
        if gate.known.get(visit.key) is not None:
            return visit
        if visit.key in gate.known and not tape.is_given_gathered_rows(main_input.tag):
            return None  # A call on gathered rows is always a scope, since the tape's guesses go by its input.
        if outputs.is_always_skipped(gate.module):
            return visit

        clues = tape.clues
        visit.outer = tape.scope
        visit.calls_before = tape.calls
        visit.clues_before = replace(clues, read={*clues.read}, reduced={*clues.reduced}, escapes=[*clues.escapes])
        if visit.outer is None:
            self._add_gates(gate.module)
        (self._first_visits if visit.outer is None else visit.outer.inner).append(visit)
        tape.scope = visit
        return visit

    def _tag_skipped(self, tape: Tape, visit: _Visit, results: list[Tensor]) -> None:
        known = visit.gate.known.get(visit.key)
        if known is None or [each.dims for each in known] != [*map(Tensor.dim, results)]:
            tape.is_surprised |= known is not None
            tags = [outputs.by_size(result, visit.main_input, tape.sizes) for result in results]
            for result, tag in zip(results, outputs.of_attention(visit.gate.module, results, tags), strict=True):
                tape.put(result, tag)
            return
        visit.has_ended = True
        for result, (_, before) in zip(results, known, strict=True):
            if before is Kind.UNUSED:
                tape.put(result, Opaque(Remark(Reason.HIDDEN, calling_site().place)), scope=visit)
            else:
                tape.put(result, outputs.as_learnt(before, result, visit.main_input, tape.sizes))

    def _learn(self, tape: Tape, visit: _Visit, results: list[Tensor]) -> None:
        """After a module's first call, note the tags of its outputs, and whether later calls can be skipped."""
        clues = tape.clues
        before = visit.clues_before
        assert before is not None
        is_hidden = tape.calls == visit.calls_before  # It ran where the recorder cannot see, as TorchScript does.
        is_first = visit.key not in visit.gate.known
        may_skip = is_first and visit.key is not None and clues.checksum == before.checksum
        tape.scope = visit.outer
        known = []
        for result in results:
            is_known = tape.has_tag(result) or not (is_hidden or result.requires_grad)
            tag = tape.tag_of(result) if is_known else outputs.by_size(result, visit.main_input, tape.sizes)
            is_inherited = isinstance(tag, Opaque | Piece) and tag == visit.main_input.tag
            is_plain = outputs.are_plain(tag) if isinstance(tag, Rows) else tag is None or isinstance(tag, Shared)
            if result.dim() and (is_inherited or is_plain):
                known.append(KnownOutput(result.dim(), Kind.INHERITED if is_inherited else tag))
                tape.put(result, tag)
            else:
                known.append(KnownOutput(result.dim(), Kind.UNUSED))
                tape.put(result, tag, scope=visit)
                may_skip &= not result.requires_grad
        visit.gate.known[visit.key] = known if may_skip else None
        visit.has_ended = True
        visit.main_input = MainInput()
        visit.clues_before = None
        if may_skip and all(each.tag is not Kind.UNUSED for each in known):
            # Later steps will skip the module and miss its clues. This step drops them too, so that all guess alike.
            clues.read = before.read
            clues.reduced = before.reduced
            clues.escapes = before.escapes

    def _add_gates(self, root: nn.Module) -> Gate:
        gates = [Gate.of(module) or Gate(self, module) for module in root.modules()]
        self._gates.update(gates)
        return gates[0]


def _tensors_in(value: Any) -> list[Tensor]:
    return [each for each in leaves_in(value) if isinstance(each, Tensor)]


keep_from_compiler(Layers.enter, with_callees=True)
keep_from_compiler(Layers.leave, with_callees=True)
keep_from_compiler(Layers.abandon, with_callees=True)
