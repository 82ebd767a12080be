"""The optimizer step, with each rank doing 1/N of it."""

import inspect
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import optim

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.flat import is_dense, span
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.comm.segments import SharedMemoryError, share_memory
from lightning_lockstep.errors import LockstepError
from lightning_lockstep.gradients.drift import joint_checksum, words
from lightning_lockstep.job.notices import warn
from lightning_lockstep.optim.sharded_state import ShardedState, State, StateOnDemand
from lightning_lockstep.optim.shards import GatheredWeights, Piece, SharedWeights, cut

# These treat each element by itself, so updating a tensor in pieces gives the same result. A subclass may not.
ELEMENT_WISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
)
_PLAIN_SETTINGS = (int, float, tuple, np.number)
# An unfused optimizer makes ten passes over a piece, its state and its temporaries, all of which should stay in cache.
_PIECE_ELEMENTS = 1 << 18


def obstacle(optimizer: Any, replicated: Collection[int]) -> str | None:
    """Why this optimizer cannot be sharded. `replicated` holds the ids of parameters that are equal on all ranks."""
    if type(optimizer) not in ELEMENT_WISE:
        return f"{type(optimizer).__name__} is not one of the element-wise optimizers of torch.optim"
    if any(group.get("differentiable") or group.get("capturable") for group in optimizer.param_groups):
        return "the optimizer is differentiable or capturable"
    parameters = [p for group in optimizer.param_groups for p in group["params"] if p.numel()]
    for parameter in parameters:
        if id(parameter) not in replicated and parameter.requires_grad:
            return "it holds a parameter that is not kept equal across ranks"
        if not is_dense(parameter):
            return "it holds a parameter that is sparse or has gaps in memory"
    if len({parameter.data_ptr() for parameter in parameters if parameter.is_cpu}) < sum(p.is_cpu for p in parameters):
        return "two of its parameters share their memory"
    return None


class _Summary(NamedTuple):
    """What must be equal on all ranks for a sharded update to be the update that each would have made alone."""

    settings: list[Any]
    has_gradient: bytes
    checksums: list[int]
    obstacle: str | None


class _Plan:
    """How one set of parameters is cut into pieces, and who updates which. All ranks make one together.

    Attributes:
        groups: For each of `parameters`, the index of its parameter group.
        chunks: This rank's pieces, in lists that each take one call of the optimizer. The pieces of a chunk are of one
            group, and on the CPU they fit in the cache together.
        theirs: The pieces that other ranks update.
        words: By id, each CPU parameter's memory as integers, for checksums.
        begun: How many updates each rank has begun. It is in shared memory if the state is, so that a rank which reads
            the state can tell that it has changed meanwhile.
        finished: How many updates this rank has finished.
    """

    def __init__(
        self, agreement: Agreement, optimizer: optim.Optimizer, whole: State, shared: bool, cap_bytes: int
    ) -> None:
        members = [
            (number, parameter)
            for number, group in enumerate(optimizer.param_groups)
            for parameter in group["params"]
            if parameter.numel() and (parameter.requires_grad or parameter.grad is not None or whole.get(parameter))
        ]
        self.groups = [number for number, _ in members]
        self.parameters = [parameter for _, parameter in members]
        self.ids = {id(parameter) for parameter in self.parameters}
        self.addresses = _addresses(optimizer)
        most = [_PIECE_ELEMENTS if parameter.is_cpu else parameter.numel() for parameter in self.parameters]
        pieces = cut(self.parameters, agreement, not shared, most)
        self.theirs = [piece for piece in pieces if piece.owner != agreement.rank]
        self.chunks: list[list[Piece]] = []
        room = 0
        for piece in (piece for piece in pieces if piece.owner == agreement.rank):
            if room <= 0 or self.groups[piece.parameter] != self.groups[self.chunks[-1][0].parameter]:
                self.chunks.append([])
                room = _PIECE_ELEMENTS if piece.weights.is_cpu else 1 << 62
            self.chunks[-1].append(piece)
            room -= piece.stop - piece.start
        self.piece_states = defaultdict(dict, {p.weights: p.state for pieces in self.chunks for p in pieces})
        self.state = ShardedState(agreement, self.parameters, pieces)
        self.exchange = SharedWeights(agreement, pieces) if shared else GatheredWeights(agreement, pieces, cap_bytes)
        self.words = {id(p): words(p).numpy() for p in self.parameters if p.is_cpu}
        self.begun = np.zeros(agreement.size, np.int64)
        if shared:
            memory = share_memory(agreement.exchange, agreement.rank, agreement.machine, self.begun.nbytes)
            self.begun = np.frombuffer(memory, np.int64, agreement.size)
        self.finished = 0
        self._pieces = pieces
        self._layouts = _layouts(optimizer)

    def follow_moves(self, optimizer: optim.Optimizer) -> None:
        """If parameters have only moved in memory, as by `.data = ...`, point the pieces there with no exchange."""
        if self.addresses != _addresses(optimizer) and self._layouts == _layouts(optimizer):
            for piece in self._pieces:
                piece.weights = span(self.parameters[piece.parameter].detach(), piece.start, piece.stop)
            self.piece_states = defaultdict(dict, {p.weights: p.state for pieces in self.chunks for p in pieces})
            self.words = {id(p): words(p).numpy() for p in self.parameters if p.is_cpu}
            self.addresses = _addresses(optimizer)


class ShardedUpdate:
    """Runs the optimizer's own `step` on this rank's pieces of the weights, and fetches the other pieces.

    Between updates `optimizer.state` is a placeholder. Using it swaps in a whole, private copy, and the next update
    takes this rank's pieces from that copy. Reading, editing and loading state therefore work as they always do.

    Args:
        replicated: The ids of the parameters that are kept equal on all ranks.
        shared: The state lives in shared memory, where any rank can read it alone. Otherwise reading is a collective.
        required: The user has asked for sharding. `.grad` may then hold only this rank's part of the average, so there
            is no plain step to fall back on.
        resync: All ranks call it when their weights or gradients differ. It returns whether it has changed any.
    """

    def __init__(
        self,
        agreement: Agreement,
        optimizer: optim.Optimizer,
        replicated: Collection[int],
        *,
        shared: bool,
        required: bool,
        cap_bytes: int,
        gradients_may_be_edited: bool,
        resync: Callable[[], bool],
    ) -> None:
        self._resync = resync
        self._agreement = agreement
        self._optimizer = optimizer
        self._replicated = replicated
        self._shared = shared
        self._required = required
        self._check_gradients = gradients_may_be_edited
        self._cap_bytes = cap_bytes
        self._plan: _Plan | None = None
        self._uncompared: list[_Summary] = []
        self._lazy_state = StateOnDemand(self._whole_state)
        self._step = inspect.unwrap(type(optimizer).step)  # without the step hooks, which the real call runs
        self._lacks_shared_memory = False
        self._is_paused = False
        self.awaits_others = False  # It is waiting for other ranks, in a step that has changed nothing yet.

    @torch.no_grad()
    def step(self) -> bool:
        """All ranks call this once the gradients are final. False means that the caller must make a plain step."""
        if self._lacks_shared_memory or self._is_paused:
            return False
        plan, optimizer = self._plan, self._optimizer
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        with_gradient = [(p, gradient) for p in parameters if (gradient := p.grad) is not None]
        if plan is not None and self._agreement.world.defers_collectives:
            plan.follow_moves(optimizer)
        if plan is not None and (
            plan.addresses != _addresses(optimizer)
            or any(id(p) not in plan.ids and p.numel() for p, _ in with_gradient)
        ):
            plan = None
        own = self._summarise(plan, parameters, with_gradient)
        if self._agreement.world.defers_collectives and plan is not None and not own.obstacle:
            # Here a difference could only end the run, so it is compared at the batch's end, which saves an exchange.
            self._uncompared.append(own)
            replies = [(False, own)]
        else:
            self.awaits_others = True
            needs_new_plan = plan is None
            replies = self._agreement.exchange(Phase.UPDATE, (needs_new_plan, own))
            self.awaits_others = False
        summaries = [summary for _, summary in replies]
        if any(summary.checksums != summaries[0].checksums for summary in summaries) and self._resync():
            return self.step()
        if summaries[0].obstacle or summaries.count(summaries[0]) != len(summaries):
            return self._decline(summaries)
        try:
            if plan is None or any(needs_new_plan for needs_new_plan, _ in replies):
                self.release()
                plan = self._plan = _Plan(self._agreement, optimizer, optimizer.state, self._shared, self._cap_bytes)
            with self._agreement.world.uninterrupted():
                self._update(plan)
        except SharedMemoryError as error:
            self._give_up_sharding(error)
            return False
        return True

    def uncompared_checksum(self) -> int | None:
        """A checksum of the summaries that `step` has put off comparing, for the record that ends the batch."""
        return zlib.crc32(repr(self._uncompared).encode()) if self._uncompared else None

    def settle(self, are_equal: bool) -> None:
        """All ranks call this once they have compared their `uncompared_checksum`, and raise if those differ."""
        own = self._uncompared
        self._uncompared = []
        if are_equal:
            return
        for summaries in zip(*self._agreement.exchange(Phase.UPDATE, own), strict=True):
            if summaries.count(summaries[0]) != len(summaries):
                self._decline(list(summaries))

    @contextmanager
    def state_on_host(self) -> Iterator[None]:
        """All ranks enter this to save the state. Within it `optimizer.state` is a whole copy on the CPU.

        On accelerators only rank 0 gets that copy. The state itself stays sharded.
        """
        plan = self._plan
        optimizer = self._optimizer
        world = self._agreement.world
        if plan is None or self._shared or optimizer.state is not self._lazy_state or not self.is_whole():
            yield
            return
        keeps_result = world.rank == 0 or world.device.type == "cpu"
        optimizer.state = plan.state.gather(to_host=True, keeps_result=keeps_result)  # type: ignore[assignment]
        try:
            yield
        finally:
            optimizer.state = self._lazy_state  # type: ignore[assignment]

    def is_whole(self) -> bool:
        """Whether the weights and the state are all of the same step, and this rank can read all of them."""
        plan = self._plan
        if plan is None:
            return True
        if plan.begun[self._agreement.rank] != plan.finished:
            return False
        if self._optimizer.state is not self._lazy_state:
            return True
        return plan.begun.max() == plan.finished if self._shared else not self._agreement.world.failed

    def pause(self) -> None:
        """Make plain steps until `resume`, since not every rank is there to do its part."""
        if self._required:
            raise LockstepError(
                "shard_optimizer=True needs every rank in every optimizer step, but a rank left training_step early. "
                "Take the same path on all ranks, or pass shard_optimizer='auto'."
            )
        self.release()
        self._is_paused = True

    def resume(self) -> None:
        self._is_paused = False

    def release(self, to_host: bool = False) -> None:
        """Make the optimizer a plain one again. Without shared memory, all ranks call this."""
        if self.is_whole():
            self._whole_state(to_host)
        else:
            self._optimizer.state = defaultdict(dict)
            warn(self._agreement.rank, "A rank failed and took its part of the optimizer state along, so it is reset.")
        self._plan = None

    def _summarise(self, plan: _Plan | None, parameters: list[Any], with_gradient: list[tuple[Any, Any]]) -> _Summary:
        settings = [
            value.tolist() if isinstance(value, torch.Tensor) else value
            for group in self._optimizer.param_groups
            for value in group.values()
            if isinstance(value, _PLAIN_SETTINGS) or (isinstance(value, torch.Tensor) and value.is_cpu)
        ]
        problem = obstacle(self._optimizer, self._replicated) if plan is None else None
        if any(gradient.is_sparse or gradient.stride() != p.stride() for p, gradient in with_gradient):
            problem = "a gradient is sparse, or laid out differently from its parameter"
        # Pieces from other ranks would overwrite an edit made on one rank, and hide that the replicas had drifted.
        on_host = [] if problem else [p for p, _ in with_gradient if p.is_cpu and p.numel()]
        sums = [joint_checksum([words(p).numpy() if plan is None else plan.words[id(p)] for p in on_host])]
        if self._check_gradients:
            sums.append(joint_checksum([words(p.grad).numpy() for p in on_host]))
        return _Summary([repr(s) for s in settings], bytes([p.grad is not None for p in parameters]), sums, problem)

    def _decline(self, summaries: list[_Summary]) -> bool:
        """Fall back on a plain step, or raise if there is none to fall back on."""
        if self._required:
            reason = next((summary.obstacle for summary in summaries if summary.obstacle), None)
            raise LockstepError(
                f"shard_optimizer=True cannot be used: {reason or self._difference(summaries)}. "
                "Mend that, or pass shard_optimizer='auto'."
            )
        self.release()
        return False

    def _difference(self, summaries: list[_Summary]) -> str:
        rank, other = next((rank, summary) for rank, summary in enumerate(summaries) if summary != summaries[0])
        what = "optimizer settings" if other.settings != summaries[0].settings else "weights or gradients"
        return f"rank 0 and rank {rank} have different {what}, so the replicas would drift apart"

    def _update(self, plan: _Plan) -> None:
        optimizer = self._optimizer
        plan.begun[self._agreement.rank] += 1
        if optimizer.state is not self._lazy_state:
            plan.state.absorb(optimizer.state)
            optimizer.state = self._lazy_state  # type: ignore[assignment]
        # This is a shallow copy of the optimizer, whose parameters are this rank's pieces.
        piece_optimizer = object.__new__(type(optimizer))
        vars(piece_optimizer).update(vars(optimizer), state=plan.piece_states)
        gradients = [parameter.grad for parameter in plan.parameters]
        for pieces in plan.chunks:
            due = []
            for piece in pieces:
                if (gradient := gradients[piece.parameter]) is not None:
                    piece.weights.grad = span(gradient, piece.start, piece.stop)
                    due.append(piece)
            if due:
                weights = [piece.weights for piece in due]
                piece_optimizer.param_groups = [
                    {**optimizer.param_groups[plan.groups[due[0].parameter]], "params": weights}
                ]
                self._step(piece_optimizer)
                plan.exchange.offer(due)
                for tensor in weights:
                    tensor.grad = None
        changes = self._agreement.exchange(Phase.UPDATE, plan.state.changes()) if self._shared else []
        plan.exchange.deliver([piece for piece in plan.theirs if gradients[piece.parameter] is not None])
        if any(changes):
            try:
                plan.state.publish([change for change in changes if change])
            except SharedMemoryError as error:
                optimizer.state = plan.state.gather()  # type: ignore[assignment]
                self._give_up_sharding(error)
        plan.finished += 1

    def _give_up_sharding(self, error: SharedMemoryError) -> None:
        if self._required:
            raise error
        self._plan = None
        self._lacks_shared_memory = True
        warn(self._agreement.rank, f"Every rank makes the whole optimizer step, which is slower: {error}.")

    def _whole_state(self, to_host: bool = False) -> State:
        if self._plan is not None and self._optimizer.state is self._lazy_state:
            whole = None
            if self.is_whole():
                whole = self._plan.state.read_published() if self._shared else self._plan.state.gather(to_host)
            if whole is None or not self.is_whole():
                raise LockstepError("The optimizer state cannot be read whole, since a rank failed with a part of it.")
            self._optimizer.state = whole  # type: ignore[assignment]
        return self._optimizer.state


def _layouts(optimizer: optim.Optimizer) -> list[Any]:
    return [[(id(p), p.shape, p.stride(), p.dtype, p.device) for p in g["params"]] for g in optimizer.param_groups]


def _addresses(optimizer: optim.Optimizer) -> list[list[int]]:
    return [[parameter.data_ptr() for parameter in group["params"]] for group in optimizer.param_groups]
