"""A process per device, for a loop that is written with Fabric."""

import sys
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from lightning.fabric.accelerators import Accelerator
from lightning.fabric.plugins import CheckpointIO, ClusterEnvironment, Precision
from lightning.fabric.strategies import DDPStrategy
from torch import nn
from torch.distributed.constants import default_pg_timeout
from torch.optim import Optimizer
from typing_extensions import override

from lightning_lockstep.adapters import namespaces
from lightning_lockstep.adapters.checkpoints.writing import save_whole
from lightning_lockstep.adapters.fabric.launcher import FabricLauncher, calling_fabric
from lightning_lockstep.adapters.fabric.run import FabricRun, not_running, open_run
from lightning_lockstep.adapters.joining import join_world
from lightning_lockstep.adapters.options import Options, check_ddp_strategy_arguments, refuse_mps
from lightning_lockstep.adapters.peers import Peers
from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.job.stacks import is_users
from lightning_lockstep.timing.step_times import StepTimes

T = TypeVar("T")

# The mixin has all the code. Each namespace's class adds that namespace's own DDPStrategy.
if TYPE_CHECKING:
    _Base = DDPStrategy
else:
    _Base = object


class FabricMixin(_Base):
    """The code of Fabric's `LockstepStrategy`, which the classes for both of Lightning's namespaces share."""

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision: Precision | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = default_pg_timeout,
        start_method: Literal["auto", "popen", "spawn", "fork", "forkserver"] = "auto",
        *,
        init_method: str | None = None,
        last_batch: Literal["auto", "pad"] = "auto",
        transport: Literal["auto", "shared_memory", "distributed"] = "auto",
        unused_parameters: Literal["report", "ignore", "raise"] = "report",
        split_batches: bool = False,
        shard_iterables: bool = False,
        on_nonfinite: Literal["raise", "skip", "ignore"] = "raise",
        on_drift: Literal["raise", "warn", "resync"] = "raise",
        shard_optimizer: Literal["auto", False] = "auto",
        balance_by: str | Callable[[Any], Any] | None = None,
        batch_cost: Literal["padded", "sum"] = "padded",
        print_step_times: bool = False,
        **kwargs: Any,
    ) -> None:
        namespaces.check_version(self)
        self.options = Options.checked(
            kwargs,
            init_method=init_method,
            last_batch=last_batch,
            transport=transport,
            unused_parameters=unused_parameters,
            split_batches=split_batches,
            shard_iterables=shard_iterables,
            on_nonfinite=on_nonfinite,
            on_drift=on_drift,
            shard_optimizer=shard_optimizer,
            balance_by=balance_by,
            batch_cost=batch_cost,
            print_step_times=print_step_times,
        )
        if self.options.shard_optimizer is True:
            raise ConfigurationError(
                "shard_optimizer=True cannot be used with Fabric, which has no end of training at which the ranks "
                "could gather the optimizer's state. Use 'auto'."
            )
        check_ddp_strategy_arguments(None, None, None, None, timeout)
        super().__init__(
            accelerator,
            parallel_devices,
            cluster_environment,
            checkpoint_io,
            precision,
            process_group_backend,
            timeout,
            start_method,  # type: ignore[arg-type]
            **kwargs,
        )
        self._launcher: FabricLauncher = FabricLauncher(self, start_method)  # type: ignore[assignment]
        self._backward_sync_control = None
        self._run: FabricRun | None = None
        self._peers = Peers()
        self._step_times = StepTimes()

    @property
    def is_standing_in(self) -> bool:
        """Whether this rank has no samples in the current batch, and runs the step on a copy of another rank's."""
        held = self._run.steps.held.current if self._run else []
        return bool(held) and not any(each.plan.count for each in held)

    @property
    def unused_parameter_names(self) -> list[str]:
        """The trainable parameters that no rank had a gradient for in some step since the latest `setup`."""
        return list(self._run.engine.replica.unused.names) if self._run and self._run.engine.trains else []

    @property
    def step_times(self) -> list[dict[str, float]]:
        """A dict for each rank of the mean seconds that a training step spent in each of its parts.

        It is brought up to date when a loop over a training loader ends or is left, and in `fabric.save`.
        """
        return (self._run.steps.times.read() if self._run else self._step_times).as_list()

    def gather_objects(self, value: T) -> list[T]:
        """Return a list of every rank's `value`. All ranks must call this. Tensors arrive on the CPU."""
        agreement = self._peers.agreement_for("gather_objects")
        return agreement.gather_objects("gather_objects", value) if agreement else [value]

    def close(self) -> None:
        """End the process group now, rather than at exit. All ranks must call this."""
        self._launcher.close()

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        if "lockstep" not in strategy_registry:
            strategy_registry.register("lockstep", cls, description="A process per device, in lockstep")

    @override
    def _configure_launcher(self) -> None:
        refuse_mps(self)

    @override
    def _setup_distributed(self) -> None:
        self._set_world_ranks()
        world = join_world(self, self.options.init_method)
        self._process_group_backend = world.backend
        if self._run is None:
            open_run(calling_fabric(self), self.options, Agreement.of(world, self.options.transport))

    @override
    def setup_module(self, module: nn.Module) -> nn.Module:  # type: ignore[override]
        """There is no wrapper around the model."""
        self._running("`setup`").add_module(module)
        return module

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._running("`setup`").add_optimizer(optimizer)
        return optimizer

    @override
    def process_dataloader(self, dataloader: Any) -> Any:
        """While the ranks last, loaders are set up by `FabricRun` and do not come here."""
        raise not_running("`setup_dataloaders`")

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        closure = kwargs.pop("closure", None)
        step = partial(super().optimizer_step, optimizer, **kwargs)
        return self._running("`optimizer.step`").steps.update(optimizer, step, closure)

    @override
    def clip_gradients_norm(self, module: nn.Module, optimizer: Optimizer, *args: Any, **kwargs: Any) -> torch.Tensor:
        self._running("`clip_gradients`").steps.average(optimizer)
        return super().clip_gradients_norm(module, optimizer, *args, **kwargs)

    @override
    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float) -> None:
        self._running("`clip_gradients`").steps.average(optimizer)
        super().clip_gradients_value(module, optimizer, clip_val)

    @override
    def save_checkpoint(
        self,
        path: str | Path,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        if self._run is None or self._run.prepare_to_save(path):
            save_whole(self, self._convert_stateful_objects_in_state(state, filter or {}), path, storage_options)

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        """Once the other ranks are gone, the user's barrier raises, and the one in `fabric.save` is left out."""
        # The user calls either this method, or `fabric.barrier`, which puts one frame in between.
        if is_users(sys._getframe(1)) or is_users(sys._getframe(2)):
            self._peers.require("barrier")
        self._peers.barrier(by_user=True)

    @override
    def broadcast(self, obj: T, src: int = 0) -> T:
        self._peers.require("broadcast")
        return self._peers.broadcast(obj, src, by_user=True)

    @override
    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        self._peers.require("all_reduce")
        return super().all_reduce(tensor, group, reduce_op)

    @override
    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        self._peers.require("all_gather")
        gather = partial(super().all_gather, group=group, sync_grads=sync_grads)
        return self._run.all_gather.tensor(gather, tensor, group) if self._run else gather(tensor)

    @override
    def __repr__(self) -> str:
        return namespaces.describe_for_fabric(self)

    @override
    def __getstate__(self) -> dict[str, Any]:
        """A model holds its strategy, and a copy of it takes no part in the run."""
        return {**vars(self), "_run": None, "_backward_sync_control": None}

    def _join_run(self, run: FabricRun | None) -> None:
        """`FabricRun` calls this with itself when it begins, and with None when it ends."""
        if self._run is not None:
            self._step_times = self._run.steps.times.read()
        self._run = run
        self._backward_sync_control = None if run is None else run.models  # type: ignore[assignment]

    def _running(self, name: str) -> FabricRun:
        if self._run is None:
            raise not_running(name)
        return self._run
