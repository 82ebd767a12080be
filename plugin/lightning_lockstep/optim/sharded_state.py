"""An optimizer's state in pieces, and the way back to the whole of it."""

import mmap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.flat import FlatLayout, copy_all, span
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.comm.segments import aligned, share_memory, tensor_at
from lightning_lockstep.optim.shards import Piece

State = dict[torch.Tensor, dict[str, Any]]

# The state that is one number for a whole parameter. Its shape cannot tell, since a parameter may be one number too.
_SCALAR_KEYS = frozenset({"step", "mu_product", "eta", "mu"})
_READING = "reading a sharded optimizer's state"


class StateOnDemand(MutableMapping[torch.Tensor, dict[str, Any]]):
    """Takes the place of `optimizer.state`. Any use of it first puts the whole state back on the optimizer."""

    def __init__(self, whole: Callable[[], State]) -> None:
        self._whole = whole

    def __getitem__(self, key: torch.Tensor) -> dict[str, Any]:
        return self._whole()[key]

    def __setitem__(self, key: torch.Tensor, value: dict[str, Any]) -> None:
        self._whole()[key] = value

    def __delitem__(self, key: torch.Tensor) -> None:
        del self._whole()[key]

    def __contains__(self, key: object) -> bool:
        return key in self._whole()

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(self._whole())

    def __len__(self) -> int:
        return len(self._whole())

    def __repr__(self) -> str:
        return repr(self._whole())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._whole().__reduce_ex__(protocol)

    # MutableMapping's own versions of these use `__getitem__`, which on a defaultdict would add the key.
    def get(self, key: torch.Tensor, default: Any = None) -> Any:
        return self._whole().get(key, default)

    def pop(self, key: torch.Tensor, *default: Any) -> Any:
        return self._whole().pop(key, *default)

    def setdefault(self, key: torch.Tensor, default: Any = None) -> Any:
        return self._whole().setdefault(key, default)

    def copy(self) -> State:
        return self._whole().copy()


class Changes(NamedTuple):
    """The state tensors that a rank's pieces have gained, with their dtypes, and lost. Keys are (parameter, name)."""

    gained: dict[tuple[int, str], torch.dtype]
    lost: list[tuple[int, str]]


class ShardedState:
    """The state of this rank's pieces, which the optimizer creates and updates as it would any other.

    `publish` moves it into shared memory, where only its owner writes it and any rank can read the whole by itself.
    Without shared memory, all ranks must `gather` the whole together. An *entry* is a parameter's index and a key of
    its state, such as `(3, "exp_avg")`.
    """

    def __init__(self, agreement: Agreement, parameters: Sequence[torch.Tensor], pieces: Sequence[Piece]) -> None:
        self._agreement = agreement
        self._parameters = parameters
        # The user may resize a parameter, and then read the state that it had in order to resize that too.
        self._layouts = [(parameter.shape, parameter.stride()) for parameter in parameters]
        self._mine = [piece for piece in pieces if piece.owner == agreement.rank]
        self._published: dict[tuple[int, str], torch.Tensor] = {}
        # By entry, so that a segment is freed once all that lay in it has been dropped or replaced.
        self._segments: dict[tuple[int, str], mmap.mmap] = {}
        # The tensors that each piece's state had when `changes` last looked, and the size of all those states then.
        self._known_tensors: dict[Piece, dict[str, torch.Tensor]] = {piece: {} for piece in self._mine}
        self._entry_count = 0
        self._unsharded: State = {}  # whatever the user has put in the state that cannot be cut into pieces

    def size_bytes(self) -> int:
        """The size of the state that this rank holds."""
        return sum(v.nbytes for piece in self._mine for v in piece.state.values() if isinstance(v, torch.Tensor))

    def absorb(self, whole: State) -> None:
        """Take this rank's part of a whole state, which the user may have edited or loaded."""
        known = {id(parameter) for parameter in self._parameters}
        self._unsharded = {}
        for parameter, state in whole.items():
            is_known = id(parameter) in known
            if rest := {k: v for k, v in state.items() if not (is_known and _is_shardable(k, v, parameter))}:
                self._unsharded[parameter] = rest
        for piece in self._mine:
            parameter = self._parameters[piece.parameter]
            before = piece.state.copy()
            piece.state.clear()
            for key, value in whole.get(parameter, {}).items():
                if _is_shardable(key, value, parameter):
                    device = value.device if key in _SCALAR_KEYS else parameter.device
                    if key not in _SCALAR_KEYS:
                        value = span(FlatLayout([parameter]).conform(0, value), piece.start, piece.stop)
                    place = before.get(key)
                    fits = isinstance(place, torch.Tensor) and place.dtype == value.dtype
                    value = before[key].copy_(value) if fits else value.to(device, copy=True)
                piece.state[key] = value
        self._entry_count = -1  # so that the next `changes` looks at everything

    def changes(self) -> Changes | None:
        """The state tensors that have come or gone since the last call, as Adam's do in its first step, or None."""
        entries = sum(len(piece.state) for piece in self._mine)
        if entries == self._entry_count:
            return None
        self._entry_count = entries
        changes = Changes({}, [])
        for piece, known in self._known_tensors.items():
            ours = {k: v for k, v in piece.state.items() if self._is_sharded(piece, k, v)}
            changes.gained.update({(piece.parameter, k): v.dtype for k, v in ours.items() if known.get(k) is not v})
            changes.lost.extend((piece.parameter, key) for key in known.keys() - ours.keys())
            self._known_tensors[piece] = ours
        return changes if changes.gained or changes.lost else None

    def publish(self, everyone: Sequence[Changes]) -> None:
        """Move the new state tensors into shared memory. All ranks call this with all ranks' changes."""
        for changes in everyone:
            for entry in changes.lost:
                self._published.pop(entry, None)
                self._segments.pop(entry, None)
        gained = {entry: dtype for changes in everyone for entry, dtype in changes.gained.items()}
        if not gained:
            return
        counts = {(i, key): 1 if key in _SCALAR_KEYS else self._parameters[i].numel() for i, key in gained}
        size_bytes = sum(aligned(counts[entry] * dtype.itemsize) for entry, dtype in gained.items())
        agreement = self._agreement
        offset = 0
        memory = share_memory(agreement.exchange, agreement.rank, agreement.machine, size_bytes)
        self._segments.update(dict.fromkeys(gained, memory))
        for entry, dtype in gained.items():
            self._published[entry] = tensor_at(memory, offset, counts[entry], dtype)
            offset += aligned(counts[entry] * dtype.itemsize)
        for piece, known in self._known_tensors.items():
            for key, value in known.items():
                if (piece.parameter, key) in gained and (key not in _SCALAR_KEYS or piece.start == 0):
                    flat = self._published[piece.parameter, key]
                    place = flat[0] if key in _SCALAR_KEYS else flat[piece.start : piece.stop]
                    known[key] = piece.state[key] = place.copy_(value)
        agreement.exchange(Phase.UPDATE)

    def read_published(self) -> State:
        """A copy of the whole state, which any rank can make alone between two updates."""
        whole = self._assemble(
            sorted(((*entry, flat) for entry, flat in self._published.items()), key=lambda part: part[0])
        )
        for memory in set(self._segments.values()):
            memory.madvise(mmap.MADV_DONTNEED)  # Other ranks' pages would otherwise count in this rank's resident size.
        return whole

    def gather(self, to_host: bool = False, keeps_result: bool = True) -> State:
        """A copy of the whole state, which all ranks make together. Without `keeps_result` a rank only sends its part.

        It travels one tensor at a time, so with `to_host` the device never needs room for more than one.
        """
        mine: dict[tuple[int, str], list[Piece]] = defaultdict(list)
        for piece in self._mine:
            for key, value in piece.state.items():
                if self._is_sharded(piece, key, value) and (key not in _SCALAR_KEYS or piece.start == 0):
                    mine[piece.parameter, key].append(piece)
        # A scalar travels as it is. Of any other entry only the dtype does, and `_add_up` then joins its pieces.
        own = {
            (i, key): p.state[key] if key in _SCALAR_KEYS else p.state[key].dtype for (i, key), (p, *_) in mine.items()
        }
        entries = {
            entry: found for theirs in self._agreement.gather_objects(_READING, own) for entry, found in theirs.items()
        }
        parts = (
            (index, key, found if key in _SCALAR_KEYS else self._add_up(index, key, found, mine[index, key]))
            for (index, key), found in sorted(entries.items(), key=lambda item: item[0][0])
        )
        # Iterating over `parts` makes the collectives, so a rank that keeps nothing must iterate too.
        return self._assemble((part for part in parts if keeps_result), to_host)

    def _add_up(self, index: int, key: str, dtype: torch.dtype, pieces: list[Piece]) -> torch.Tensor:
        """Join the ranks' pieces of one tensor by a sum. Each byte has one owner, and the others give a zero for it."""
        shape, _ = self._layouts[index]
        flat = torch.zeros(shape.numel(), dtype=dtype, device=self._parameters[index].device)
        copy_all([flat[piece.start : piece.stop] for piece in pieces], [piece.state[key] for piece in pieces])
        with self._agreement.calling("weights", _READING) as group:
            dist.all_reduce(flat.view(torch.uint8), group=group)
        return flat

    def _assemble(self, parts: Iterable[tuple[int, str, torch.Tensor]], to_host: bool = False) -> State:
        whole: State = defaultdict(dict)
        for index, key, values in parts:
            parameter = self._parameters[index]
            if key in _SCALAR_KEYS:
                whole[parameter][key] = values.reshape(()).to("cpu" if to_host else self._scalar_device(key), copy=True)
            else:
                copy = values.to("cpu" if to_host else parameter.device, copy=True)
                whole[parameter][key] = copy.as_strided(*self._layouts[index])
        for parameter, rest in self._unsharded.items():
            whole[parameter].update({key: value for key, value in rest.items() if key not in whole[parameter]})
        return whole

    def _scalar_device(self, key: str) -> torch.device | str:
        """Fused optimizers count steps on the accelerator, and the others on the host."""
        return next((piece.state[key].device for piece in self._mine if key in piece.state), "cpu")

    def _is_sharded(self, piece: Piece, key: str, value: Any) -> bool:
        unsharded = self._unsharded.get(self._parameters[piece.parameter], {})
        return isinstance(value, torch.Tensor) and unsharded.get(key) is not value


def split_saved(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> tuple[dict[str, Any], State]:
    """Take the element-wise tensors out of a saved `state_dict`.

    Returns the rest of it, and those tensors by parameter, cast as torch would cast them on loading.
    """
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    parameters = dict(zip(numbers, (p for group in optimizer.param_groups for p in group["params"]), strict=False))
    rest = {}
    tensors = {}
    for number, state in saved["state"].items():
        if (parameter := parameters.get(number)) is not None and parameter.numel():
            large = {
                key for key, value in state.items() if key not in _SCALAR_KEYS and _is_shardable(key, value, parameter)
            }
            tensors[parameter] = {key: state[key].to(parameter.dtype) for key in state if key in large}
            state = {key: value for key, value in state.items() if key not in large}
        rest[number] = state
    return {**saved, "state": rest}, tensors


def _is_shardable(key: str, value: Any, parameter: torch.Tensor) -> bool:
    """Whether a value of a parameter's state is one of the known scalars, or has the parameter's shape."""
    return isinstance(value, torch.Tensor) and value.shape == (() if key in _SCALAR_KEYS else parameter.shape)
