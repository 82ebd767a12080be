"""Setting up the reducer and the optimizers' hooks for a fit, and keeping them current as the model changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.core.optimizer import LightningOptimizer, _MockOptimizer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.nn.parallel import DistributedDataParallel

from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.comm.segments import SharedMemoryError
from lightning_lockstep.comm.shared_transport import SharedMemoryTransport
from lightning_lockstep.comm.transport import DistributedTransport, Transport
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.gradients import replication, sparse
from lightning_lockstep.gradients.buckets import DEFAULT_CAPS_BYTES
from lightning_lockstep.gradients.comm_hooks import HookTransport, keeps_replicas_equal
from lightning_lockstep.gradients.drift import check_replicas
from lightning_lockstep.gradients.lone import LoneTransport
from lightning_lockstep.gradients.nonfinite import NonFiniteGuard
from lightning_lockstep.gradients.reducer import Reducer
from lightning_lockstep.gradients.unused import UnusedParameters
from lightning_lockstep.optim.hooks import UpdateHooks
from lightning_lockstep.optim.sharded_update import ShardedUpdate, obstacle

_GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step")
_MODULE_GRADIENT_HOOKS = (*_GRADIENT_HOOKS, "configure_gradient_clipping", "optimizer_step", "backward")


class Averaging:
    """All ranks make one together, once the optimizers exist."""

    def __init__(self, context: Context) -> None:
        self._context, self._agreement = context, context.agreement
        strategy: Any = context.trainer.strategy
        hook = strategy._ddp_comm_hook
        self.has_comm_hook = hook is not None
        self.replicas_must_be_equal = hook is None or keeps_replicas_equal(hook)
        self.updates: list[UpdateHooks] = []
        self._seen: list[tuple[int, list[list[int]]]] = []
        self._tracked: dict[int, torch.Tensor] = {}  # the values keep the ids from being used again

        options, rank = context.options, context.agreement.rank
        # The fp16 scaler finds its own overflows, and leaves those steps out.
        mode = "ignore" if getattr(strategy.precision_plugin, "scaler", None) is not None else options.on_nonfinite
        guard = NonFiniteGuard(mode, self._agreement, context.notices, lossy=self.has_comm_hook)
        unused = UnusedParameters(options.unused_parameters, rank)
        self.reducer = Reducer(self._agreement, self._transport(strategy), guard, unused, options.caps_bytes)
        context.patches.defer(self.reducer.close)
        context.patches.defer(self._drop_update_hooks)
        self._tracked.update((id(parameter), parameter) for parameter in context.module.parameters())
        self.refresh()

    @property
    def sharded_updates(self) -> list[ShardedUpdate]:
        return [update.sharded for update in self.updates if update.sharded is not None]

    def refresh(self) -> None:
        """All ranks call this before each step. Optimizers can be replaced, or gain new layers' parameters."""
        optimizers = [_unwrapped(optimizer) for optimizer in self._context.trainer.optimizers]
        seen = [(id(o), [list(map(id, group["params"])) for group in o.param_groups]) for o in optimizers]
        if seen == self._seen and self.reducer.arrivals.parameters:
            return
        module = self._context.module
        parameters = replication.replicated_parameters(module)
        owned = {id(parameter) for parameter in module.parameters()}
        for number, optimizer in enumerate(o for o in optimizers if not isinstance(o, _MockOptimizer)):
            held = (parameter for group in optimizer.param_groups for parameter in group["params"])
            parameters |= {f"optimizers[{number}][{i}]": p for i, p in enumerate(held) if id(p) not in owned}
        new = {name: parameter for name, parameter in parameters.items() if id(parameter) not in self._tracked}
        replication.start_equal(self._agreement, new, "Parameter", copy=self._context.options.sync_at_start)
        self._tracked.update((id(parameter), parameter) for parameter in new.values())
        self.reducer.track(parameters, sparse.known_sparse(module))
        if [identity for identity, _ in seen] != [identity for identity, _ in self._seen]:
            self._drop_update_hooks()
            hookable = [o for o in optimizers if hasattr(o, "_optimizer_step_pre_hooks")]
            self.updates = [UpdateHooks(o, self.reducer.guard, self._sharded_update(o)) for o in hookable]
        self._seen = seen

    def check_replicas(self, when: str) -> None:
        """All ranks call this."""
        self.reducer.guard.settle()
        if self.replicas_must_be_equal and self._agreement.size > 1:
            arrivals = self.reducer.arrivals
            check_replicas(self._agreement, arrivals.names, arrivals.parameters, when)

    def show_groups(self) -> None:
        for update in self.updates:
            update.show_groups()

    def why_not_whole(self) -> str | None:
        """After a failure: why this rank's weights and optimizer state must not be saved."""
        self.show_groups()
        if self.reducer.guard.weights_may_be_spoiled:
            return "a gradient that was not finite has already reached the weights"
        if not all(update.is_whole() for update in self.sharded_updates):
            return "the optimizer is sharded, and a rank failed with its part of the update"
        return None

    @contextmanager
    def graphs_split_at_buckets(self) -> Iterator[None]:
        """A compiled graph yields all its gradients at once, unless Dynamo believes that it runs under DDP."""
        before = DistributedDataParallel._active_ddp_module
        if self.reducer.transport.communicates_during_backward and self._agreement.size > 1:
            cap_bytes = max(self._context.options.caps_bytes[-1], DEFAULT_CAPS_BYTES[0])  # Dynamo takes no less
            pretence: Any = SimpleNamespace(bucket_bytes_cap=cap_bytes)
            DistributedDataParallel._active_ddp_module = pretence
        try:
            yield
        finally:
            DistributedDataParallel._active_ddp_module = before

    def _transport(self, strategy: Any) -> Transport:
        agreement, options = self._agreement, self._context.options
        if strategy._ddp_comm_hook is not None:
            wrapper = strategy._ddp_comm_wrapper or (lambda hook: hook)
            return HookTransport(agreement, wrapper(strategy._ddp_comm_hook), strategy._ddp_comm_state)
        on_cpu = agreement.world.device.type == "cpu"
        if options.transport == "shared_memory" and not on_cpu:
            raise ConfigurationError(
                f"transport='shared_memory' is for CPU ranks, not {agreement.world.device.type}: use 'auto'."
            )
        if agreement.size == 1 and options.transport != "distributed":
            return LoneTransport(agreement)
        scatter = (
            options.shard_optimizer is True
            and not self._state_can_be_shared()
            and options.transport != "shared_memory"
            and not self._gradients_are_looked_at()
        )
        has_neighbours = any(len(ranks) > 1 for ranks in agreement.world.machines)
        if on_cpu and has_neighbours and agreement.shared_memory_works and not scatter:
            try:
                return SharedMemoryTransport(agreement)
            except SharedMemoryError as error:
                agreement.give_up_shared_memory(error)
        return DistributedTransport(agreement, scatter)

    def _sharded_update(self, optimizer: torch.optim.Optimizer) -> ShardedUpdate | None:
        wish, replicated = self._context.options.shard_optimizer, self.reducer.arrivals.index_of
        if wish is False or self._agreement.size == 1:
            return None
        problem = obstacle(optimizer, replicated)
        if not self.replicas_must_be_equal:
            problem = "the communication hook may give each rank a different gradient"
        if wish is True and problem:
            raise ConfigurationError(f"shard_optimizer=True cannot be used: {problem}. Pass shard_optimizer='auto'.")
        # Plain SGD is one pass over the weights, which is what fetching the other ranks' parts would cost.
        stateless = type(optimizer) is torch.optim.SGD and not any(g["momentum"] for g in optimizer.param_groups)
        if wish == "auto" and (problem or stateless or not self._state_can_be_shared()):
            return None
        return ShardedUpdate(
            self._agreement,
            optimizer,
            replicated,
            shared=self._state_can_be_shared(),
            required=wish is True,
            gradients_may_be_edited=self._gradients_may_be_edited(),
        )

    def _state_can_be_shared(self) -> bool:
        agreement = self._agreement
        return agreement.in_shared_memory and agreement.shared_memory_works and agreement.world.device.type == "cpu"

    def _gradients_may_be_edited(self) -> bool:
        module, callbacks = self._context.module, self._context.trainer.callbacks
        return (
            not module.automatic_optimization
            or any(is_overridden(hook, module) for hook in _MODULE_GRADIENT_HOOKS)
            or any(is_overridden(hook, callback, Callback) for hook in _GRADIENT_HOOKS for callback in callbacks)
        )

    def _gradients_are_looked_at(self) -> bool:
        """Whether anything but the optimizer may read `.grad` before the update, and so needs all of it."""
        trainer = self._context.trainer
        scaled = getattr(trainer.precision_plugin, "scaler", None) is not None
        return scaled or bool(trainer.gradient_clip_val) or self._gradients_may_be_edited()

    def _drop_update_hooks(self) -> None:
        while self.updates:
            self.updates.pop().close()


def _unwrapped(optimizer: Any) -> Any:
    return optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
