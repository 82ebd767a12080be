"""A process per device, with gradients all-reduced."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import lightning.pytorch as pl
import torch
from lightning.fabric.plugins import CheckpointIO, ClusterEnvironment
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.constants import default_pg_timeout
from typing_extensions import override

from lightning_lockstep.adapters import batch_norm, namespaces
from lightning_lockstep.adapters.checkpoints import optimizer_state
from lightning_lockstep.adapters.checkpoints.amendment import Amendment
from lightning_lockstep.adapters.checkpoints.entry import KEY
from lightning_lockstep.adapters.checkpoints.writing import save_whole
from lightning_lockstep.adapters.joining import follow_torchrun, join_world
from lightning_lockstep.adapters.options import Options, check_ddp_strategy_arguments, refuse_mps
from lightning_lockstep.adapters.peers import Peers
from lightning_lockstep.adapters.trainer.launcher import LockstepLauncher
from lightning_lockstep.adapters.trainer.meta import meta_left_alone
from lightning_lockstep.adapters.trainer.run import TrainerRun
from lightning_lockstep.collectives.batch import Stage
from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.errors import LockstepError
from lightning_lockstep.job.stacks import is_users
from lightning_lockstep.timing.step_times import StepTimes

T = TypeVar("T")

# The mixin has all the code. Each namespace's class adds that namespace's own DDPStrategy.
if TYPE_CHECKING:
    _Base = DDPStrategy
else:
    _Base = object


class LockstepMixin(_Base):
    """The code of `LockstepStrategy`, which the classes for both of Lightning's namespaces share."""

    strategy_name = "lockstep"

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        ddp_comm_state: object | None = None,
        ddp_comm_hook: Callable[..., Any] | None = None,
        ddp_comm_wrapper: Callable[..., Any] | None = None,
        model_averaging_period: int | None = None,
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
        gather_predictions: bool = True,
        on_nonfinite: Literal["raise", "skip", "ignore"] = "raise",
        on_drift: Literal["raise", "warn", "resync"] = "raise",
        shard_optimizer: bool | Literal["auto"] = "auto",
        loss_weight: Callable[[Any], float | torch.Tensor] | None = None,
        on_oom: Literal["raise", "split"] = "raise",
        rescue_dir: str | Path | None = None,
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
            gather_predictions=gather_predictions,
            on_nonfinite=on_nonfinite,
            on_drift=on_drift,
            shard_optimizer=shard_optimizer,
            loss_weight=loss_weight,
            on_oom=on_oom,
            rescue_dir=rescue_dir,
            balance_by=balance_by,
            batch_cost=batch_cost,
            print_step_times=print_step_times,
        )
        check_ddp_strategy_arguments(ddp_comm_state, ddp_comm_hook, ddp_comm_wrapper, model_averaging_period, timeout)
        super().__init__(
            accelerator,
            parallel_devices,
            cluster_environment,
            checkpoint_io,
            precision_plugin,
            ddp_comm_state,
            ddp_comm_hook,
            ddp_comm_wrapper,
            model_averaging_period,
            process_group_backend,
            timeout,
            start_method,  # type: ignore[arg-type]
            **kwargs,
        )
        self._launcher: LockstepLauncher = LockstepLauncher(self, start_method)  # type: ignore[assignment]
        self._run: TrainerRun | None = None
        self._peers = Peers()
        self._unused_names: list[str] = []
        self._step_times = StepTimes()
        # Where the latest fit stood at its end, for a `trainer.save_checkpoint` that comes after it.
        self._state_after_fit: Amendment | None = None

    @property
    def unused_parameter_names(self) -> list[str]:
        """The trainable parameters that got no gradient on any rank in some step of the latest fit."""
        return list(self._unused_names)

    @property
    def step_times(self) -> list[dict[str, float]]:
        """After a fit, a dict for each rank with the mean seconds that a training step spent in each of its parts.

        The keys are `data`, `forward`, `backward`, `update`, `exchange`, `waiting` and `other`.
        """
        return self._step_times.as_list()

    @property
    def waited_s(self) -> float:
        """The seconds that this rank has spent waiting for the others."""
        return self._peers.waited_s

    @property
    def is_standing_in(self) -> bool:
        """Whether this rank has no samples in the current batch, and runs the step on a copy of another rank's."""
        return self._run is not None and self._run.engine.is_standing_in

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
        if cls.strategy_name not in strategy_registry:
            strategy_registry.register(cls.strategy_name, cls, description="A process per device, in lockstep")

    @override
    def _configure_launcher(self) -> None:
        refuse_mps(self)
        follow_torchrun(self)
        self._launcher = LockstepLauncher(self, self._start_method)

    @override
    def setup_distributed(self) -> None:
        assert self.lightning_module is not None
        self.set_world_ranks()
        world = join_world(self, self.options.init_method)
        self._process_group_backend = world.backend
        agreement = Agreement.of(world, self.options.transport)
        self._run = TrainerRun(self.lightning_module, self.options, agreement)
        self._peers.attach(self._run.engine)

    @override
    def setup(self, trainer: pl.Trainer) -> None:
        assert self._run is not None
        with batch_norm.kept_from_lightning(self) as syncs_batch_norm:
            super().setup(trainer)
        self._run.begin(syncs_batch_norm)
        if self._run.is_fit:
            self._unused_names = self._run.engine.replica.unused.names
            self._state_after_fit = None

    @override
    def model_to_device(self) -> None:
        super().model_to_device()
        if self._run is not None and not self._run.engine.trains:
            self._run.start_equal()

    @override
    def configure_ddp(self) -> None:
        """There is no wrapper around the model."""

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(Stage.TRAINING, super().training_step, *args, **kwargs)

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(Stage.VALIDATION, super().validation_step, *args, **kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(Stage.TEST, super().test_step, *args, **kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(Stage.PREDICTION, super().predict_step, *args, **kwargs)

    def _step(self, stage: Stage, run_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._run.step(stage, run_step, *args, **kwargs) if self._run else run_step(*args, **kwargs)

    @override
    def backward(self, closure_loss: torch.Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Gradients are averaged before the plugin calls `on_after_backward`, so that the hook sees global ones."""
        assert self.lightning_module is not None
        run = self._fit
        with run.engine.random.common(), run.engine.losses.recorder.paused():
            share, backward = run.begin_backward(closure_loss)
            with run.engine.replica.failures.watching():
                self.pre_backward(share)
                scaled = self.precision_plugin.pre_backward(share, self.lightning_module)
            backward(scaled, lambda loss: self._run_backward(loss, optimizer, *args, **kwargs))
            scaled = self.precision_plugin.post_backward(scaled, self.lightning_module)
            self.post_backward(scaled)
        return scaled

    def _run_backward(self, loss: torch.Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        """Run autograd itself. The parameter server's strategy runs Distributed Autograd instead."""
        assert self.lightning_module is not None
        self.precision_plugin.backward(loss, self.lightning_module, optimizer, *args, **kwargs)

    @override
    def block_backward_sync(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return self._fit.blocking_sync()

    @override
    def process_dataloader(self, dataloader: object) -> object:
        if self._run is not None:
            self._run.signals.guard_workers(dataloader)
        return dataloader

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._fit.context.trainer.fit_loop.epoch_loop.agree_on_ending_epoch()

    @override
    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        step: Callable[..., Any] = partial(super().optimizer_step, optimizer, model=model, **kwargs)
        return self._run.update(optimizer, closure, step) if self._run and self._run.engine.trains else step(closure)

    @override
    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        with optimizer_state.gathered_for_saving(self._run, optimizer):
            return super().optimizer_state(optimizer)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        optimizer_state.load(self._run, self.optimizers, checkpoint, super().load_optimizer_state_dict)

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._peers.barrier(by_user=is_users(sys._getframe(1)))

    @override
    def broadcast(self, obj: T, src: int = 0) -> T:
        return self._peers.broadcast(obj, src, by_user=is_users(sys._getframe(1)))

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        agreement = self._peers.agreement_for("reduce_boolean_decision")
        votes = agreement.exchange("reduce_boolean_decision", bool(decision)) if agreement else [bool(decision)]
        return sum(votes) == len(votes) if all else any(votes)

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        self._peers.require("reduce")
        return super().reduce(tensor, group, reduce_op)

    @override
    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        self._peers.require("all_gather")
        gather = partial(super().all_gather, group=group, sync_grads=sync_grads)
        return self._run.all_gather.tensor(gather, tensor, group) if self._run else gather(tensor)

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        if self._state_after_fit is not None and "optimizer_states" in checkpoint and KEY not in checkpoint:
            self._state_after_fit.apply_to(checkpoint)
        save_whole(self, checkpoint, filepath, storage_options)

    @override
    def on_exception(self, exception: BaseException) -> None:
        self._launcher.on_exception(exception)

    @override
    def teardown(self) -> None:
        run = self._run
        self._run = None
        self._peers.detach()
        try:
            if run is not None:
                self._step_times = run.step_times if run.is_fit else self._step_times
                self._state_after_fit = run.end() or self._state_after_fit
        finally:
            with batch_norm.kept_from_lightning(self), meta_left_alone(self.lightning_module):
                super().teardown()

    @override
    def __repr__(self) -> str:
        return namespaces.describe(self)

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_run": None}

    @property
    def _fit(self) -> TrainerRun:
        if self._run is None or not self._run.engine.trains:
            raise LockstepError("Gradients are averaged only during `trainer.fit`, and no fit is running.")
        return self._run


class LockstepStrategy(LockstepMixin, DDPStrategy):
    """Runs a process for each device. N ranks at batch size B compute what one process does at batch size N times B.

    `strategy="lockstep"` is this class with its defaults. It takes the arguments of Lightning's `DDPStrategy`, most of
    those of torch's `DistributedDataParallel`, and the ones below.

    Args:
        timeout: How long the ranks wait for a rank that is still working.
        start_method: How the other ranks are started if no launcher has done so. `"auto"` is `"popen"` in a script,
            which runs the script again. In a notebook, a test or a sweep it is `"spawn"`, which sends the work to new
            interpreters.
        init_method: Where the ranks meet: `"env://"`, `"tcp://host:port"` or `"file:///shared/path"`.
        last_batch: `"pad"` repeats samples so that all ranks get batches of one size. `"auto"` does so only if your
            own collective calls are seen to need it.
        transport: `"shared_memory"` sums gradients in memory that the CPU ranks of one machine share, and
            `"distributed"` uses torch's collectives. `"auto"` takes shared memory where it can.
        unused_parameters: What to do about trainable parameters that get no gradient on any rank. `"report"` names
            them once.
        split_batches: Treat the loader's batch size as that of all ranks together, so that the result does not depend
            on the number of devices.
        shard_iterables: Have rank 0 read an `IterableDataset` and hand out its batches. Leave it off for a stream that
            shards itself.
        gather_predictions: Have `predict` return all ranks' predictions, in the order of the data. With `False`, each
            rank gets only its own.
        on_nonfinite: What to do when a gradient holds NaN or infinity. `"skip"` leaves out that update. Under
            `precision="16-mixed"` the loss scaler decides instead.
        on_drift: What to do when the ranks' weights differ. `"warn"` leaves them apart, and `"resync"` gives all ranks
            the weights and optimizer state of rank 0.
        shard_optimizer: Have each rank update 1/N of the weights and hold 1/N of the optimizer's state. `"auto"` does
            so among the CPU ranks of one machine. `True` also does so on GPUs and networks, and raises where it cannot.
        loss_weight: A function that takes the batch and returns the number of units, such as tokens, that the loss is
            a mean over. It is needed only for a loss whose divisor Lockstep cannot see.
        on_oom: With `"split"`, a rank that runs out of memory runs its batch again in smaller parts.
        rescue_dir: A folder or URL that all ranks share. When a rank is lost, a survivor saves the last finished step
            there, and the next fit resumes from it.
        balance_by: The samples' lengths, by which each global batch is divided so that the ranks have equal work. Give
            a function that takes the data set and returns them, or the name of its attribute or column that has them.
        batch_cost: How `balance_by` estimates a rank's work. `"padded"` is its number of samples times its longest
            one. `"sum"` is the sum of its lengths, which suits graphs and packed sequences.
        print_step_times: Print `step_times` as a table at the end of a fit.
    """
