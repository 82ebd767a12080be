"""The tags of one step's tensors."""

import logging
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeGuard

import torch
from torch import Tensor, nn

from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.losses.calls import RESHAPES, Call, leaves_in, name_of
from lightning_lockstep.losses.guesses.clues import ESCAPES, SIZE_READS, Clues
from lightning_lockstep.losses.remarks import Reason, Remark
from lightning_lockstep.losses.rules import choice, entropies
from lightning_lockstep.losses.rules.indexing import TALLIES
from lightning_lockstep.losses.rules.pieces import as_whole
from lightning_lockstep.losses.rules.tail import MOST_ELEMENTS
from lightning_lockstep.losses.sites import calling_site
from lightning_lockstep.losses.tags import Constant, Node, Opaque, Operation, Piece, Reduction, Rows, Shared, Tag

log = logging.getLogger("lightning.pytorch.lockstep")

_IGNORED = {"dim", "ndim", "dtype", "device", "stored_grad", "grad_fn", "is_floating_point", "_set_grad_enabled"}
_ONLY_FIRST_COUNTS = {"to", "type_as", "view_as", "reshape_as"}
_CHANGING_SHAPE = {*RESHAPES, "t", "transpose"}


class Scope(Protocol):
    """The call of a module in which a tensor was made. It is told when the step uses that tensor."""

    def note_use(self) -> None: ...


class _Entry(NamedTuple):
    reference: Callable[[], Tensor | None]
    tag: Tag
    state: object  # for a node, the `_state_of` its tensor, which shows if that was later changed through a view
    scope: Scope | None


class Tape:
    """Maps the step's tensors to their tags.

    It keeps none of those tensors alive. A node has a copy of its tensor, which is dropped when the step drops its own.

    Attributes:
        scope: The module call that is running. It is stored with each new tag.
        on_call: Gets each call with its first result and that result's tag, and returns the tag to use.
        calls: How many calls have been followed.
        is_surprised: The step has used a tensor whose computation was not recorded.
        has_compiled_code: Compiled code has run, so such tensors are to be expected.
        differentiated: The tag of the last tensor on which the step itself has called `backward`.
    """

    def __init__(self, clues: Clues, is_buffer: Callable[[Tensor], bool]) -> None:
        self.clues = clues
        self.sizes = clues.sizes
        self.scope: Any = None
        self.on_call: Callable[[Call, Tensor, Tag], Tag] | None = None
        self.calls = 0
        self.is_surprised = False
        self.has_compiled_code = False
        self.differentiated: Tag = None
        self._is_buffer = is_buffer
        self._entries: dict[int, _Entry] = {}

    def add_batch(self, batch: Any, plan: BatchPlan) -> None:
        self.sizes.add(plan)
        for tensor, tag in self.sizes.tags_in(batch):
            self.put(tensor, tag)
            self.clues.has_taken_last |= type(tag) is Piece

    def close(self) -> None:
        self._entries.clear()
        self.clues.escapes.clear()

    # Tags

    def put(self, tensor: Tensor, tag: Tag, scope: Scope | None = None) -> None:
        if isinstance(tag, Node):
            reference = weakref.ref(tensor, partial(self._entries.pop, id(tensor)))
            self._entries[id(tensor)] = _Entry(reference, tag, _state_of(tensor), scope or self.scope)
        else:
            self._entries[id(tensor)] = _Entry(weakref.ref(tensor), tag, None, scope or self.scope)

    def has_tag(self, tensor: Tensor) -> bool:
        entry = self._entries.get(id(tensor))
        return entry is not None and entry.reference() is tensor

    def known_tag(self, tensor: Tensor) -> Tag:
        """Like `tag_of`, but None for a tensor that has no tag, where that would guess one."""
        return self.tag_of(tensor) if self.has_tag(tensor) else None

    def tag_of(self, tensor: Tensor) -> Tag:
        entry = self._entries.get(id(tensor))
        if entry is None or entry.reference() is not tensor:
            return self._guess(tensor)
        if entry.scope is not None:
            entry.scope.note_use()
        node = entry.tag
        if not isinstance(node, Node):
            return node
        is_intact = entry.state == _state_of(tensor)
        if tensor.grad_fn is not None and not node.value.requires_grad and isinstance(node, Reduction):
            # The reduction ran inside a custom autograd function, which has since given it a graph. Such a backward
            # cannot be replayed, but a leaf's never is, so the node can simply take the new tensor.
            node.value = tensor.clone()
            self.put(tensor, node, entry.scope)
            return node
        return node if is_intact else Opaque(Remark(Reason.HIDDEN, calling_site().place))

    def value_of(self, tensor: Tensor) -> Tag:
        """The tag of a tensor that is used as a finished value, such as a loss. A loop's sum becomes a reduction."""
        tag = self.tag_of(tensor)
        if isinstance(tag, Piece) and isinstance(tag := as_whole(tensor, tag, self.clues), Node):
            self.put(tensor, tag)
        return tag

    def is_given_gathered_rows(self, main_input: Tag) -> TypeGuard[Shared]:
        """Whether a module with this main input has none of this rank's own rows, in a step that has gathered some."""
        return isinstance(main_input, Shared) and bool(self.sizes.gathered_lengths)

    def _guess(self, tensor: Tensor) -> Tag:
        """The tag for a tensor that was made before the step, or where the recorder could not see."""
        if isinstance(tensor, nn.Parameter):
            return Shared.CONSTANT
        if tensor.is_nested:
            return None
        if tensor.grad_fn is not None:
            self.put(tensor, tag := self._guess_computed(tensor))
            return tag
        if self.sizes.has_loose_data or self.has_compiled_code:
            rows = self.sizes.rows_by_size(tensor, comes_from_model=self.has_compiled_code and tensor.dim() > 1)
            if rows is not None and not self._is_buffer(tensor):
                self.clues.note_rows_from_numpy(tensor)
                return rows
        # A scalar on a device cannot be read to see whether it is a count, but a buffer is known not to be one.
        is_scalar_on_device = not tensor.is_cpu and tensor.dim() == 0
        return Shared.CONSTANT if is_scalar_on_device and self._is_buffer(tensor) else None

    def _guess_computed(self, tensor: Tensor) -> Tag:
        """The tag for what TorchScript, a kernel or the parameter server has computed out of the recorder's sight.

        Gathered rows must not pass for this rank's own, or a sum over them would count once for each rank.
        """
        given = self.scope.main_input.tag if self.scope is not None else None
        if self.is_given_gathered_rows(given):
            return max(given, Shared.CONSTANT)
        rows = None if self.sizes.may_be_gathered(tensor) else self.sizes.rows_by_size(tensor, comes_from_model=True)
        self.is_surprised |= rows is None or not self.has_compiled_code
        return rows or Opaque(Remark(Reason.HIDDEN, calling_site().place))

    # Calls

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make one of the step's calls, and tag its results."""
        name, writes = name_of(function)
        if name in _IGNORED or getattr(function, "namespace", None) in ("aten", "prims"):  # A compiler calls those.
            return function(*args, **kwargs)
        if name in SIZE_READS or name in ESCAPES:
            result = function(*args, **kwargs)
            if name in ESCAPES:
                self.clues.note_escape(name, self.value_of(args[0]) if self.has_tag(args[0]) else None, result)
            else:
                self.clues.note_size(name, args, kwargs, self.known_tag(args[0]))
            return result

        call = self.call_of(function, name, writes, args, kwargs, self.tag_of)
        if name in entropies.NAMES and entropies.has_class_weights(call):
            result, tag = entropies.run_weighted(call, self.clues)
            self.put(result, tag)
            return result
        if name == "backward":
            self.differentiated = call.tags[0]
        target = args[0] if writes and args and isinstance(args[0], Tensor) else None
        if target is not None:
            self._keep_target(call, target)
        result = function(*args, **kwargs)
        if getattr(function, "__module__", None) == "torch.distributed.distributed_c10d":
            self._note_collective(call)
        elif target is not None or isinstance(result, Tensor | tuple | list):
            self.follow(call, result if target is None else target)
        return result

    def call_of(
        self, function: Any, name: str, writes: bool, args: Any, kwargs: Any, tag_of: Callable[[Tensor], Tag]
    ) -> Call:
        tensors: list[Tensor] = []
        if not name.startswith("new_"):
            for value in args[:1] if name in _ONLY_FIRST_COUNTS else (*args, *kwargs.values()):
                if isinstance(value, Tensor):
                    tensors.append(value)
                elif isinstance(value, tuple | list) and value and type(value[0]) is not float:
                    tensors += filter(torch.is_tensor, value)
        return Call(function, name, writes, args, kwargs, tensors, [*map(tag_of, tensors)])

    def follow(self, call: Call, results: Any) -> None:
        """Tag the results of a call that has been made."""
        self.calls += 1
        for position, result in enumerate([results] if isinstance(results, Tensor) else results):
            if not isinstance(result, Tensor):
                continue
            try:
                tag = choice.tag_for(call, result, None if result is results else position, self.clues)
            except Exception as error:
                tag = self.give_up(call, error)
            if self.on_call is not None and not position:
                tag = self.on_call(call, result, tag)
            if tag is not None or call.writes:
                self.put(result, tag)
            if call.writes and result._base is not None:
                self._write_through(result._base, tag)

    def give_up(self, call: Call, error: Exception) -> Tag:
        """A call that the rules cannot cope with must not stop the step. The user is told if its result is used."""
        log.debug("A call of %s at %s could not be followed.", call.name, call.site.place, exc_info=error)
        return call.opaque(Reason.HIDDEN)

    def _keep_target(self, call: Call, target: Tensor) -> None:
        """Before a call in place, keep its first argument as it is now, since the rules look at the call afterwards."""
        tag = call.tags[0]
        if call.name == "__setitem__" and isinstance(tag, Opaque) and getattr(call.args[2], "_base", None) is target:
            # `terms[0] *= gain` has changed the target through a view, and now writes that view back.
            tag = call.tags[0] = self._entries[id(target)].tag
        joins_tail = any(isinstance(each, Node) for each in call.tags)
        joins_tail |= call.name in TALLIES and target.numel() <= MOST_ELEMENTS
        joins_tail |= isinstance(tag, Piece) and tag.is_sum and call.name != "add"
        if joins_tail and not isinstance(tag, Node | Rows):
            call.replace_first(target.clone())
            if tag is None and (base := target._base) is not None and base.numel() <= MOST_ELEMENTS:
                self.put(base, Constant(value=base.clone()))
        elif call.name in _CHANGING_SHAPE:
            call.replace_first(target.detach())

    def _write_through(self, base: Tensor, tag: Tag) -> None:
        """A tensor has been changed through a view of it, which now has this tag."""
        if isinstance(tag, Opaque) and not isinstance(base, nn.Parameter):
            self.put(base, tag)
        elif isinstance(tag, Rows | Piece) and not isinstance(self.known_tag(base), Rows | Piece | Opaque):
            self.put(base, self.sizes.rows_by_size(base, comes_from_model=True))

    def _note_collective(self, call: Call) -> None:
        """Tag the first argument of a call to torch.distributed, which now holds what the other ranks have sent."""
        self.clues.has_communicated = True
        before = call.tags[0] if call.tags else None
        is_average = call.kwargs.get("op") == torch.distributed.ReduceOp.AVG or before is Shared.AVERAGED
        is_average |= isinstance(before, Operation) and getattr(before.inputs[-1], "is_world_size", False)
        if call.name in ("send", "isend"):
            return
        if "gather" in call.name:
            self.sizes.gathered_lengths.update(size * self.clues.ranks for size in self.sizes.real_fractions)
        for tensor in leaves_in(call.args[:1]):
            # Autograd does not see a collective in place. A loss that is all-reduced only to be shown still has its own
            # gradient, so it keeps its tag.
            if isinstance(tensor, Tensor) and not (tensor.grad_fn is not None and isinstance(before, Node)):
                self.put(tensor, Shared.AVERAGED if is_average else Shared.SENT)


def _state_of(tensor: Tensor) -> object:
    """Something that changes whenever the tensor is changed in place, as far as autograd can see."""
    return tensor.grad_fn or (None if tensor.is_inference() else tensor._version)
