"""This rank's copy of the model in training: its reducer, its optimizers' hooks and its buffers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_lockstep.collectives.batch import Batch
from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.comm.records import Field, Fields, Parts, checksum_field, checksums_differ
from lightning_lockstep.comm.segments import SharedMemoryError
from lightning_lockstep.comm.shared_transport import SharedMemoryTransport
from lightning_lockstep.comm.transient_sum import DeviceTransport
from lightning_lockstep.comm.transport import DistributedTransport, LoneTransport, Transport
from lightning_lockstep.engine.settings import Settings, Training
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.gradients import batch_norm, replication, sparse
from lightning_lockstep.gradients.backward_calls import BackwardCalls
from lightning_lockstep.gradients.buckets import DEFAULT_CAPS_BYTES
from lightning_lockstep.gradients.buffers import BufferSync
from lightning_lockstep.gradients.comm_hooks import HookTransport, keeps_replicas_equal
from lightning_lockstep.gradients.failures import BackwardFailures
from lightning_lockstep.gradients.membership import Membership
from lightning_lockstep.gradients.nonfinite import NonFiniteGuard
from lightning_lockstep.gradients.reducer import Reducer
from lightning_lockstep.gradients.rounds import Rounds
from lightning_lockstep.gradients.running_statistics import RunningStatistics
from lightning_lockstep.gradients.unused import UnusedParameters
from lightning_lockstep.job.notices import Notices
from lightning_lockstep.optim.drift_guard import DriftGuard
from lightning_lockstep.optim.hooks import UpdateHooks, hookable
from lightning_lockstep.optim.sharded_update import ShardedUpdate, obstacle

_UPDATE = "sharded update"


def start_equal(agreement: Agreement, settings: Settings, module: nn.Module) -> None:
    """All ranks call this before a module's first batch, and get rank 0's parameters and buffers."""
    replication.start_equal(agreement, replication.replicated_parameters(module), "Parameter", settings.sync_at_start)
    if settings.sync_buffers_at_start:
        replication.start_equal(agreement, replication.replicated_buffers(module), "Buffer", settings.sync_at_start)


class Replica:
    """Owns everything that keeps this rank's model equal to the others' in training. All ranks make one together.

    Args:
        optimizers: Returns the present optimizers, since a loop may replace them.
        set_phase: The optimizers' hooks call it before and after they change the weights.
        catch_up: The `DriftGuard` calls it before it compares the ranks' weights.
    """

    def __init__(
        self,
        agreement: Agreement,
        notices: Notices,
        settings: Settings,
        training: Training,
        module: nn.Module,
        optimizers: Callable[[], Sequence[torch.optim.Optimizer]],
        set_phase: Callable[[Phase], None],
        catch_up: Callable[[], bool],
        statistics: RunningStatistics,
    ) -> None:
        self.module = module
        self.training = training
        self._agreement = agreement
        self._notices = notices
        self._settings = settings
        self._optimizers = optimizers
        self._set_phase = set_phase
        self._must_stay_equal = training.comm_hook is None or keeps_replicas_equal(training.comm_hook)
        self.updates: list[UpdateHooks] = []
        self.sharded_updates: list[ShardedUpdate] = []
        self._model_may_have_changed = True
        self._buffer_source = 0  # the rank whose buffers the others copy, which is the first that had samples
        self._set_aside: dict[torch.Tensor, torch.Tensor] | None = None
        self._membership = Membership(agreement, notices, module, settings.sync_at_start, training.begins_at_backward)
        self._hooked_optimizers: list[torch.optim.Optimizer] = []

        mode = "ignore" if training.has_scaler else settings.on_nonfinite
        guard = NonFiniteGuard(
            mode, agreement, notices, lossy=training.comm_hook is not None, raises_late=training.watches_loss
        )
        self.reducer = Reducer(agreement.size, self._transport(), guard, settings.caps_bytes)
        self.unused = UnusedParameters(settings.unused_parameters, agreement.rank)
        self.rounds = Rounds(agreement, self.reducer, self.unused, has_comm_hook=training.comm_hook is not None)
        self.backward_calls = BackwardCalls(agreement, self.reducer)
        self.failures = BackwardFailures(agreement, self.reducer)
        self._buffers: BufferSync | None = None
        if settings.sync_buffers and agreement.size > 1:
            self._buffers = BufferSync(agreement, module, notices, statistics)
        self._drift: DriftGuard | None = None
        if self._must_stay_equal and agreement.size > 1:
            self._drift = DriftGuard(agreement, notices, settings.on_drift, module, self.reducer, optimizers, catch_up)

    def begin_step(self, begins_window: bool) -> None:
        """All ranks call this before each step. It takes on whatever the user's hooks have added to the model."""
        self.refresh()
        self.reducer.arrivals.reattach_hooks()
        if self._model_may_have_changed:
            if self.training.sync_batch_norm is not None:
                self.training.sync_batch_norm()
            elif self._agreement.size > 1:
                batch_norm.mention_unsynced(self.module, self._notices)
            self.sync_buffers()
            self._model_may_have_changed = False
        if self._drift is not None:
            self._drift.before_step(begins_window)
        self.backward_calls.reset()

    def end_step(self, updates_next: bool) -> None:
        self.unused.end_step()
        if updates_next and self._drift is not None:
            self._drift.before_update()

    def outgoing(self, batch: Batch) -> Fields:
        """What this rank puts in the record that ends a training batch."""
        if self.reducer.guard.raises_late:
            self.reducer.guard.settle()
        fields: dict[Field, Any] = {}
        if self._buffers is not None:
            counts = batch.plan.counts
            self._buffer_source = 0 if counts[0] else next((rank for rank, count in enumerate(counts) if count), 0)
            fields.update(self._buffers.outgoing(self._buffer_source, batch.is_standing_in))
        for number, update in enumerate(self.sharded_updates):
            if (checksum := update.uncompared_checksum()) is not None:
                fields.update(checksum_field((_UPDATE, number), checksum))
        return fields

    def incoming(self, batch: Batch, parts: Parts) -> None:
        """All ranks call this with the record that ended a training batch."""
        for number, update in enumerate(self.sharded_updates):
            update.settle(are_equal=not checksums_differ(parts, (_UPDATE, number)))
        if self._buffers is not None:
            self._buffers.incoming(self._buffer_source, batch.is_standing_in, parts)
        if self._drift is not None:
            self._drift.end_batch()

    def sync_buffers(self) -> None:
        """All ranks call this before hooks run between batches. Those may add layers, so the next step syncs again."""
        if self._buffers is not None:
            self._buffers.sync(self._buffer_source)
        self._model_may_have_changed = True

    @contextmanager
    def keeping_only_injected_gradients(self) -> Iterator[None]:
        """Wrap the backward of a stand-in, whose loss is multiplied by 0.

        A gradient of zero would still move a weight that has momentum, so it is dropped. Any other gradient was added
        by a layer or a hook, and must count in the ranks' mean.
        """
        with self.reducer.collecting() as gradients:
            yield
        self.reducer.accumulate_all(
            {p: grad for p, grad in gradients.items() if sparse.values_of(grad).any() and sparse.is_finite(grad)}
        )

    def set_aside_unoptimized_gradients(self) -> None:
        """Take `.grad` off the parameters that no optimizer holds, until the window's gradients have been averaged.

        Nothing zeroes those gradients, so `Window.factor` would also rescale what earlier windows have left in them.
        """
        if self._set_aside is None:
            held = {id(p) for optimizer in self._optimizers() for g in optimizer.param_groups for p in g["params"]}
            parameters = self.reducer.arrivals.parameters
            self._set_aside = {p: p.grad for p in parameters if p.grad is not None and id(p) not in held}
            for parameter in self._set_aside:
                parameter.grad = None

    def add_back_unoptimized_gradients(self) -> None:
        for parameter, earlier in (self._set_aside or {}).items():
            parameter.grad = earlier if parameter.grad is None else earlier + parameter.grad
        self._set_aside = None

    def refresh(self) -> None:
        """All ranks call this. It takes on the optimizers and parameters that are new, and lets go of the old."""
        optimizers = list(self._optimizers())
        membership = self._membership
        are_replaced = optimizers != self._hooked_optimizers
        has_changed = are_replaced or membership.is_stale(optimizers)
        if not (has_changed or (self._model_may_have_changed and membership.has_lost_any())):
            return
        for update in self.sharded_updates:
            update.release()
        membership.update(optimizers)
        self._model_may_have_changed = True  # New parameters may have come with new layers.
        self.reducer.track(membership.parameters, sparse.known_sparse(self.module))
        if are_replaced:
            self._drop_update_hooks()
            self._hooked_optimizers = optimizers
            for optimizer in optimizers:
                sharded = self._sharded_update(optimizer)
                if not (stepped := hookable(optimizer)):
                    self.reducer.guard.note_unguarded(optimizer)
                self.updates += [UpdateHooks(each, self.reducer.guard, sharded, self._set_phase) for each in stepped]
                if sharded is not None:
                    self.sharded_updates.append(sharded)

    def hook_new_optimizers(self) -> None:
        """Call this before `optimizer.step`.

        In automatic optimization `begin_step` runs inside that call, which is too late to add the optimizer's hooks.
        """
        if not self.training.is_manual and list(self._optimizers()) != self._hooked_optimizers:
            self.refresh()

    def shared_parameters(self) -> list[torch.Tensor]:
        """The parameters that the ranks keep equal, without the frozen ones that have been found to differ."""
        arrivals = self.reducer.arrivals
        kept = self._drift.kept_apart if self._drift else ()
        return [
            parameter for name, parameter in zip(arrivals.names, arrivals.parameters, strict=True) if name not in kept
        ]

    def check_equal(self, when: str) -> None:
        """All ranks call this, and if their weights differ, all do as `on_drift` says."""
        self.reducer.guard.settle()
        if self._drift is not None:
            self._drift.check(when)

    def show_groups(self) -> None:
        """Give the optimizers back the `param_groups` that a sharded update hides, in case their step has raised."""
        for update in self.updates:
            update.show_groups()

    def why_not_whole(self) -> str | None:
        """After a failure: why this rank's weights and optimizer state must not be saved."""
        self.show_groups()
        if self.reducer.guard.has_spoiled_weights():
            return "a gradient that was not finite has already reached the weights"
        if not all(update.is_whole() for update in self.sharded_updates):
            return "the optimizer is sharded, and a rank failed with its part of the update"
        return None

    @contextmanager
    def graphs_split_at_buckets(self) -> Iterator[None]:
        """Have Dynamo split compiled graphs at bucket boundaries, which it does only if it finds an active DDP module.

        An unsplit graph yields all its gradients at once, so no all-reduce could overlap with its backward.
        """
        before = DistributedDataParallel._active_ddp_module
        if self.reducer.transport.communicates_during_backward and self._agreement.size > 1:
            cap_bytes = max(self._settings.caps_bytes[-1], DEFAULT_CAPS_BYTES[0])  # Dynamo refuses a smaller cap.
            fake_ddp: Any = SimpleNamespace(bucket_bytes_cap=cap_bytes)
            DistributedDataParallel._active_ddp_module = fake_ddp
        try:
            yield
        finally:
            DistributedDataParallel._active_ddp_module = before

    def close(self) -> None:
        try:
            self._drop_update_hooks(to_host=True)
        finally:
            self.reducer.close()

    def _transport(self) -> Transport:
        """Choose how the gradients are summed."""
        agreement = self._agreement
        settings = self._settings
        training = self.training
        # Lending makes `.grad` a view of the buffer, in which the user's own `backward` hook could see unfinished sums.
        lends = not training.wraps_backward
        if training.comm_hook is not None:
            hook = training.comm_wrapper(training.comm_hook) if training.comm_wrapper else training.comm_hook
            return HookTransport(agreement, hook, training.comm_state, self._must_stay_equal, lends)
        on_cpu = agreement.world.device.type == "cpu"
        if settings.transport == "shared_memory" and not on_cpu:
            raise ConfigurationError(
                f"transport='shared_memory' is for CPU ranks, not {agreement.world.device.type}: use 'auto'."
            )
        if agreement.size == 1 and settings.transport != "distributed":
            return LoneTransport(agreement)
        if not on_cpu:
            return DeviceTransport(agreement, lends)
        # A reduce-scatter gives each rank only its shard of the gradients, which is all that a sharded update needs.
        scatter = (
            settings.shard_optimizer is True
            and not self._state_can_be_shared()
            and settings.transport != "shared_memory"
            and not training.reads_gradients
        )
        shares_a_machine = any(len(ranks) > 1 for ranks in agreement.world.machines)
        if shares_a_machine and agreement.shared_memory_works and not scatter:
            try:
                return SharedMemoryTransport(agreement)
            except SharedMemoryError as error:
                agreement.give_up_shared_memory(error)
        return DistributedTransport(agreement, scatter, lends)

    def _sharded_update(self, optimizer: torch.optim.Optimizer) -> ShardedUpdate | None:
        """All ranks call this. None means that each rank makes this optimizer's whole update."""
        option = self._settings.shard_optimizer
        replicated = self.reducer.arrivals.index_of
        if option is False or self._agreement.size == 1:
            return None
        problem = next(filter(None, self._agreement.exchange(Phase.UPDATE, obstacle(optimizer, replicated))), None)
        if not self._must_stay_equal:
            problem = "the communication hook may give each rank a different gradient"
        if option is True and problem:
            raise ConfigurationError(f"shard_optimizer=True cannot be used: {problem}. Pass shard_optimizer='auto'.")
        # Plain SGD is one pass over the weights, which is what fetching the other ranks' parts would cost.
        stateless = type(optimizer) is torch.optim.SGD and not any(g["momentum"] for g in optimizer.param_groups)
        if option == "auto" and (problem or stateless or not self._state_can_be_shared()):
            return None
        assert self._drift is not None
        return ShardedUpdate(
            self._agreement,
            optimizer,
            replicated,
            shared=self._state_can_be_shared(),
            required=option is True,
            cap_bytes=self._settings.caps_bytes[-1],
            gradients_may_be_edited=self.training.edits_gradients,
            resync=self._drift.after_mismatch,
        )

    def _state_can_be_shared(self) -> bool:
        agreement = self._agreement
        return agreement.in_shared_memory and agreement.shared_memory_works and agreement.world.device.type == "cpu"

    def _drop_update_hooks(self, to_host: bool = False) -> None:
        self.sharded_updates = []
        while self.updates:
            self.updates.pop().close(to_host)
