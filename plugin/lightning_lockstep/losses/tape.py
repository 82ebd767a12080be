"""The tags of one step's tensors, and the choice of the rule that gives a call's results theirs."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.losses import reductions
from lightning_lockstep.losses.calls import CASTS, RESHAPES, Call, leaves_in, name_of
from lightning_lockstep.losses.guesses.counts import Clues, Escape
from lightning_lockstep.losses.indexing import TALLIES, Indexing, is_tally, written_rows
from lightning_lockstep.losses.pieces import follow_pieces, sum_of
from lightning_lockstep.losses.remarks import Reason, Remark
from lightning_lockstep.losses.rows import follow_rows
from lightning_lockstep.losses.sites import calling_site
from lightning_lockstep.losses.tags import Join, Node, Opaque, Operation, Order, Piece, Reduction, Rows, Shared, Tag
from lightning_lockstep.losses.tail import MOST_ELEMENTS, follow_tail

_IGNORED = {"dim", "ndim", "dtype", "device", "grad", "grad_fn", "is_floating_point", "_set_grad_enabled", "__set__"}
_SIZE_READS = {"shape", "size", "__len__", "numel", "nelement"}
_ESCAPES = {"item", "__float__", "__int__", "tolist", "numpy", "__array__", "__bool__"}
_ONLY_FIRST_COUNTS = {"to", "type_as", "view_as", "reshape_as"}
_RANDOM = {"rand", "randn", "randint", "normal", "normal_", "uniform"}
_IN_PLACE_RESHAPES = {*RESHAPES, "t", "transpose"}
_MOST_ESCAPES = 16
_MOST_SETTINGS = 1024


class Scope(Protocol):
    def note_use(self) -> None: ...


class _Entry(NamedTuple):
    reference: Callable[[], Tensor | None]
    tag: Tag
    version: int | None  # of a node's tensor, which could be changed through a view
    scope: Scope | None


class Tape:
    """It holds no tensor of the step's, but copies of those in a tail for as long as the step has theirs.

    Attributes:
        scope: It is kept with each new tag, and is told when that tag is read.
        is_surprised: The step has used a tensor that was computed out of sight.
        differentiated: The tag of the last tensor on which the step itself has called `backward`.
        settings: The sum of the floats that have gone into rows since a reduction was first turned into a number.
    """

    def __init__(self, clues: Clues, is_buffer: Callable[[Tensor], bool]) -> None:
        self.clues = clues
        self.sizes = clues.sizes
        self.scope: Any = None
        self.on_call: Callable[[Call, Tensor, Tag], Tag] | None = None
        self.is_surprised = False
        self.has_compiled_code = False
        self.settings = 0.0
        self.differentiated: Tag = None
        self.calls = 0
        self._rows_left_at = ""  # where the step has first turned rows into a list or an array
        self._detour: Remark | None = None  # Something has come back from there that may be rows.
        self._is_buffer = is_buffer
        self._entries: dict[int, _Entry] = {}
        self._indexing = Indexing(self.sizes)

    def add_batch(self, batch: Any, plan: BatchPlan) -> None:
        self.sizes.add(plan)
        for tensor, tag in self.sizes.tags_in(batch):
            self.put(tensor, tag)
            self._indexing.has_taken_last |= type(tag) is Piece

    def put(self, tensor: Tensor, tag: Tag, scope: Scope | None = None) -> None:
        scope = scope or self.scope
        if isinstance(tag, Node):
            reference = weakref.ref(tensor, partial(self._entries.pop, id(tensor)))
            self._entries[id(tensor)] = _Entry(reference, tag, _version(tensor), scope)
        else:
            self._entries[id(tensor)] = _Entry(weakref.ref(tensor), tag, None, scope)

    def close(self) -> None:
        self._entries.clear()
        self.clues.escapes.clear()

    def has_tag(self, tensor: Tensor) -> bool:
        entry = self._entries.get(id(tensor))
        return entry is not None and entry.reference() is tensor

    def tag_of(self, tensor: Tensor) -> Tag:
        entry = self._entries.get(id(tensor))
        if entry is None or entry.reference() is not tensor:
            return self._guess(tensor)
        if entry.scope is not None:
            entry.scope.note_use()
        node = entry.tag
        if not isinstance(node, Node):
            return node
        if tensor.grad_fn is not None and not node.value.requires_grad and isinstance(node, Reduction):
            node.value = tensor.clone()  # A custom autograd function has returned it.
        is_intact = entry.version == _version(tensor) and (tensor.grad_fn is None or node.value.requires_grad)
        return node if is_intact else Opaque(Remark(Reason.HIDDEN, getattr(node, "place", "")))

    def value_of(self, tensor: Tensor) -> Tag:
        """The tag of a tensor that is used as a whole, such as a loss. A loop's sum has become a reduction by then."""
        tag = self.tag_of(tensor)
        if not isinstance(tag, Piece):
            return tag
        is_whole = self._indexing.has_taken_last and (len(tag.keys) > 1 or self.sizes.has_one_sample)
        if tag.is_sum and (is_whole or tag.scale is not None):
            self.put(tensor, node := sum_of(tensor, tag, self.clues))
            return node
        return None if self.sizes.has_one_sample else Opaque(Remark(Reason.HIDDEN, "")) if len(tag.keys) > 1 else tag

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make one of the step's calls, and tag its results."""
        name, writes = name_of(function)
        if name in _IGNORED or getattr(function, "namespace", None) in ("aten", "prims"):  # A compiler calls those.
            return function(*args, **kwargs)
        if name in _SIZE_READS or name in _ESCAPES:
            result = function(*args, **kwargs)
            if name in _ESCAPES:
                self._note_escape(name, args[0], result)
            elif not args[0].is_nested:
                self._note_size(name, args, kwargs)
            return result

        call = self.call_of(function, name, writes, args, kwargs)
        if name in reductions.ENTROPIES and kwargs.get("weight") is not None and _has_own_divisor(call):
            return self._weighted_entropy(call)
        target = args[0] if writes and args and isinstance(args[0], Tensor) else None
        if name == "backward":
            self.differentiated = call.tags[0]
        if target is not None:
            self._keep_target(call, target)
        result = function(*args, **kwargs)
        if getattr(function, "__module__", None) == "torch.distributed.distributed_c10d":
            self._note_collective(call)
        elif isinstance(result if target is None else target, Tensor | tuple | list):
            self.follow(call, result if target is None else target)
        return result

    def call_of(self, function: Any, name: str, writes: bool, args: Any, kwargs: dict[str, Any], guesses: bool = True) -> Call:
        tensors: list[Tensor] = []
        for value in args[:1] if name in _ONLY_FIRST_COUNTS else (*args, *kwargs.values()):
            if isinstance(value, Tensor):
                tensors.append(value)
            elif isinstance(value, tuple | list) and value and type(value[0]) is not float:
                tensors += [each for each in value if isinstance(each, Tensor)]
        if name.startswith("new_"):
            tensors = []
        tags = [self.tag_of(each) if guesses or self.has_tag(each) else None for each in tensors]
        return Call(function, name, writes, args, kwargs, tensors, tags)

    def follow(self, call: Call, results: Any) -> None:
        self.calls += 1
        for position, result in enumerate([results] if isinstance(results, Tensor) else results):
            if not isinstance(result, Tensor):
                continue
            try:
                tag = self._tag_for(call, result, None if result is results else position)
            except Exception:  # Whatever the rules cannot cope with must not stop the step. The user will be told.
                if _DEBUG: raise
                tag = call.opaque(Reason.HIDDEN)
            if self.on_call is not None and not position:
                tag = self.on_call(call, result, tag)
            if tag is not None:
                self.put(result, tag)
                if call.writes and isinstance(tag, Rows | Piece) and result._base is not None:
                    self._tag_base(result._base)

    def _tag_for(self, call: Call, result: Tensor, position: int | None) -> Tag:
        kinds = {Node if isinstance(tag, Node) else type(tag) for tag in call.tags}
        if call.name.endswith("_like"):
            first = call.tags[0]
            return Rows(first.axes, first.per_sample, Order.ANY, first.own) if isinstance(first, Rows) else None
        if call.name == "grad":
            return self._gradient(call, position)
        if (self._rows_left_at or self.clues.has_read_numbers) and not kinds & {Node, Piece}:
            self._note_settings(call, result, Rows in kinds)

        if Opaque in kinds and (Node not in kinds or Rows in kinds or Piece in kinds):
            return self._entropy_of_unknown(call, result) or next(tag for tag in call.tags if type(tag) is Opaque)
        if Piece in kinds:
            return self._follow_pieces(call, result, position, kinds)
        if Rows in kinds:
            return self._follow_rows(call, result, position)
        if Node in kinds:
            return None if call.name in ("arange", "nonzero") else follow_tail(call, result, position, self.clues)
        return self._entropy_of_unknown(call, result) or self._follow_shared(call, result)

    def _note_settings(self, call: Call, result: Tensor, has_rows: bool) -> None:
        """What Python has made of the batch may come back as a number or a small tensor, such as class weights."""
        is_new = call.name in ("tensor", "as_tensor") and self.sizes.rows_by_size(result) is None
        for value in leaves_in((call.args, call.kwargs)) if has_rows or is_new or call.name == "to" else ():
            if isinstance(value, Tensor):
                is_small = value.is_cpu and value.numel() <= _MOST_SETTINGS and call.tag_of(value) is None
                value = value.detach().numpy() if is_small and _is_from_numpy(value) else None
            if isinstance(value, float | np.ndarray) and np.asarray(value).dtype.kind == "f":
                self.settings += float(np.nan_to_num(np.abs(value), posinf=0).sum())

    def _follow_rows(self, call: Call, result: Tensor, position: int | None) -> Tag:
        if call.name in ("__setitem__", "index_put", "masked_scatter") and call.writes:
            value = call.tag_of(call.args[-1])
            is_statistic = isinstance(value, Node) or isinstance(call.tags[0], Node)
            return call.opaque(Reason.RELATES) if is_statistic else written_rows(call, result, self.sizes)
        if call.name in TALLIES and is_tally(call, result, self.sizes):
            return reductions.tally_of(call, result, self.sizes.kept)
        if not isinstance(call.tags[0], Node) and (tag := self._indexing.follow(call, result, position)) is not None:
            return tag
        tag = follow_rows(call, result, position, self.clues)
        if isinstance(tag, Reduction):
            tag.setting += self.settings
            tag.remark = self._detour
        return tag if not isinstance(tag, Opaque) else self._entropy_of_unknown(call, result, tag) or tag

    def _follow_pieces(self, call: Call, result: Tensor, position: int | None, kinds: set[type]) -> Tag:
        def as_tail() -> Tag:
            for index, (tensor, tag) in enumerate(zip(call.tensors, call.tags, strict=True)):
                if isinstance(tag, Piece):
                    self.put(tensor, tag._replace(is_sum=tag.is_sum or call.name == "div"))
                    whole = self.value_of(tensor)
                    call.tags[index] = call.opaque(Reason.HIDDEN) if isinstance(whole, Piece) else whole
            return self._tag_for(call, result, position)

        if call.name == "__setitem__" and not isinstance(call.tags[0], Node | Piece):
            return written_rows(call, result, self.sizes)
        if Rows in kinds:
            is_index = not any(t.is_floating_point() and type(tag) is Piece for t, tag in zip(call.tensors, call.tags))
            if not (is_index or self.sizes.has_one_sample):
                return call.opaque(Reason.RELATES)
            call.tags = [None if type(tag) is Piece else tag for tag in call.tags]
            return self._follow_rows(call, result, position)
        if Node in kinds:
            return as_tail() if result.numel() == 1 or call.name == "stack" else call.opaque(Reason.RELATES)
        return follow_pieces(call, result, self.clues, as_tail)

    def _follow_shared(self, call: Call, result: Tensor) -> Tag:
        if call.name == "arange":
            return Shared.POSITIONS if len(call.args) == 1 or call.args[:1] == (0,) and len(call.args) == 2 else None
        if call.name in _RANDOM and not any(call.tags):
            return self.sizes.rows_by_size(result)
        if call.name in ("tensor", "as_tensor") and not call.tensors and self._rows_left_at:
            return self._returned(result)
        shared = max((tag for tag in call.tags if isinstance(tag, Shared)), default=None)
        if shared is Shared.POSITIONS:
            keeps_order = call.name in (*CASTS, *RESHAPES, "expand", "expand_as", "__getitem__", "repeat_interleave")
            return shared if keeps_order else None
        if shared is Shared.SENT:
            is_product = call.name in ("mul", "div", "__rdiv__")
            has_ranks = is_product and self.clues.is_world_size(call.argument(1, "other"), call.site)
            return Shared.AVERAGED if has_ranks or call.name == "mean" else shared
        return shared or (Shared.CONSTANT if result.requires_grad else None)

    def _guess(self, tensor: Tensor) -> Tag:
        if isinstance(tensor, nn.Parameter):
            return Shared.CONSTANT
        if tensor.is_nested:
            return None
        if tensor.grad_fn is not None:
            rows = self.sizes.rows_by_size(tensor, comes_from_model=True)
            self.is_surprised |= rows is None or not self.has_compiled_code
            self.put(tensor, tag := rows or Opaque(Remark(Reason.HIDDEN, calling_site().place)))
            return tag
        if self.sizes.has_loose_data or self.has_compiled_code:
            rows = self.sizes.rows_by_size(tensor, comes_from_model=self.has_compiled_code and tensor.dim() > 1)
            if rows is not None and not self._is_buffer(tensor):
                return self._returned(tensor) if self._rows_left_at and _is_from_numpy(tensor) else rows
        return Shared.CONSTANT if not tensor.is_cpu and not tensor.dim() and self._is_buffer(tensor) else None

    def _returned(self, tensor: Tensor) -> Rows | None:
        """For a tensor from Python or NumPy, where the batch has been. Nothing says how its values were made."""
        rows = self.sizes.rows_by_size(tensor)
        if rows is not None and tensor.is_floating_point():
            self._detour = Remark(Reason.HIDDEN, self._rows_left_at)
        return rows

    def _keep_target(self, call: Call, target: Tensor) -> None:
        """The rules look at a call afterwards, so give them its first argument as it was."""
        tags = [tag for tag in call.tags if isinstance(tag, Node)]
        if call.name == "__setitem__" and isinstance(entry := self._entries.get(id(target)), _Entry):
            # `terms[0] *= gain` has changed the target through a view, and now writes that view back.
            if isinstance(entry.tag, Node) and getattr(call.args[2], "_base", None) is target:
                call.tags[0] = entry.tag
        may_be_tally = call.name in TALLIES and target.numel() <= MOST_ELEMENTS
        is_leaf = (bool(tags) or may_be_tally) and not isinstance(call.tags[0], Node | Rows)
        is_loops_sum = isinstance(call.tags[0], Piece) and call.tags[0].is_sum and call.name != "add"
        if is_leaf or is_loops_sum or call.name in _IN_PLACE_RESHAPES:
            before = target.clone() if is_leaf or is_loops_sum else target.detach()
            call.args = before, *call.args[1:]
            call.tensors[0] = before

    def _tag_base(self, base: Tensor) -> None:
        """A tensor has been filled through a view of it."""
        if not isinstance(self.tag_of(base) if self.has_tag(base) else None, Rows | Piece | Opaque):
            self.put(base, self.sizes.rows_by_size(base, comes_from_model=True))

    def _gradient(self, call: Call, position: int | None) -> Tag:
        """The gradient of a sum over the samples has a row for each, as in a gradient penalty."""
        outputs = [self.tag_of(each) for each in leaves_in(call.args[0])]
        wanted = self.tag_of(leaves_in(call.args[1])[position or 0])
        if all(isinstance(tag, Shared) or tag is None for tag in outputs):
            return Shared.CONSTANT
        if isinstance(outputs[0], Piece | Opaque):
            return outputs[0]
        are_sums = all(isinstance(tag, Rows) or getattr(tag, "join", None) is Join.SUM for tag in outputs)
        return wanted if are_sums and isinstance(wanted, Rows) else call.opaque(Reason.HIDDEN)

    def _entropy_of_unknown(self, call: Call, result: Tensor, opaque: Opaque | None = None) -> Reduction | None:
        """A mean over labels joins by their number, whatever its scores are made of."""
        if (weights := reductions.label_weights(call)) is None:
            return None
        opaque = opaque or next((tag for tag in call.tags if isinstance(tag, Opaque)), None)
        count = reductions.count_of(weights) * self.sizes.kept
        remark = None if opaque is None else opaque.remark
        return Reduction(value=result.clone(), join=Join.MEAN, place=call.site.place, count=count, remark=remark)

    def _weighted_entropy(self, call: Call) -> Tensor:
        """Take the mean as a sum and a division, since a rank whose labels all weigh 0 would get NaN gradients."""
        weights = reductions.label_weights(call)
        assert weights is not None
        self.put(weights, call.tags[1])
        summing = {**call.kwargs, "reduction": "sum", "size_average": None, "reduce": None}
        total = self.run(call.function, call.args, summing)
        count = self.run(torch.sum, (weights,), {})
        result = total / count.to(total.dtype)
        nodes = self.tag_of(total), self.tag_of(count)
        are_sums = isinstance(nodes[0], Reduction) and isinstance(nodes[1], Reduction)
        tag = reductions.mean_of(*nodes) if are_sums else call.opaque(Reason.HIDDEN)  # type: ignore[arg-type]
        self.put(result, tag)
        return result

    def _note_size(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tensor, tag = args[0], self.tag_of(args[0]) if self.has_tag(args[0]) else None
        shape, axes = tensor.shape, tag.axes if isinstance(tag, Rows) else ()
        dim = 0 if name == "__len__" else args[1] if len(args) > 1 else kwargs.get("dim")
        if dim is not None:
            shape, axes = (shape[dim],), (0,) * (dim % len(shape) in axes)
        elif name in ("numel", "nelement"):
            shape, axes = (tensor.numel(),), (0,) * bool(axes)
        self.clues.read.add((shape, axes))

    def _note_escape(self, name: str, tensor: Tensor, result: Any) -> None:
        tag, clues = self.tag_of(tensor), self.clues
        if isinstance(tag, Piece) and len(tag.keys) > 1:
            tag = self.value_of(tensor)
        if isinstance(tag, Rows) and name in ("tolist", "numpy", "__array__"):
            self._rows_left_at = self._rows_left_at or calling_site().place
            self.sizes.has_loose_data = True
        elif isinstance(tag, Operation) and name == "__bool__":
            clues.escapes += [Escape(each, None) for each in tag.inputs if each.holds_sum and each.value.numel() == 1]
        elif isinstance(tag, Node | Opaque) and type(result) in (int, float):
            clues.escapes.append(Escape(tag, result))
        elif tag is Shared.SENT and type(result) in (int, float):
            clues.totals.append(result)
        del clues.escapes[:-_MOST_ESCAPES]

    def _note_collective(self, call: Call) -> None:
        self.clues.has_communicated = True
        is_average = call.kwargs.get("op") == torch.distributed.ReduceOp.AVG
        # A gather leaves its input as it is.
        for tensor in leaves_in(call.args[:1]):
            if isinstance(tensor, Tensor) and call.name not in ("send", "isend"):
                self.put(tensor, Shared.AVERAGED if is_average else Shared.SENT)


def _has_own_divisor(call: Call) -> bool:
    is_mean = reductions.loss_reduction(call.kwargs) == "mean" and not call.args[1].is_floating_point()
    has_rows = all(isinstance(tag, Rows) and len(tag.axes) == 1 for tag in call.tags[:2])
    return is_mean and has_rows and call.kwargs["weight"].dtype != torch.float16 and not reductions.is_in_checkpoint()


def _is_from_numpy(tensor: Tensor) -> bool:
    """A mode does not see `torch.from_numpy`, but its result borrows its memory."""
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.untyped_storage().resizable()


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


import os; _DEBUG = os.environ.get("TAPE_DEBUG")
