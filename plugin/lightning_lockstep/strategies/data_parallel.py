"""One process, a thread a device: `lockstep_dp` and `lockstep_dp_output`."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import CheckpointIO, Precision
from lightning.pytorch.strategies import ParallelStrategy, SingleDeviceStrategy
from typing_extensions import override

from lightning_lockstep.adapters import namespaces
from lightning_lockstep.adapters.options import refuse_mps
from lightning_lockstep.adapters.patches import Patches
from lightning_lockstep.adapters.trainer.data_parallel import adapt_replica, refuse_several_processes, syncs_batch_norm
from lightning_lockstep.adapters.trainer.meta import meta_left_alone
from lightning_lockstep.adapters.trainer.timed_loop import TimedLoop
from lightning_lockstep.data_parallel.batch_dims import Choices, list_of_names
from lightning_lockstep.data_parallel.busy import BusyMeter
from lightning_lockstep.data_parallel.call import ReplicaRunner, output_index
from lightning_lockstep.data_parallel.splitter import Splitter
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.job.notices import Notices
from lightning_lockstep.timing.advice import report
from lightning_lockstep.timing.clock import Part, StepClock
from lightning_lockstep.timing.step_times import StepTimes, pool

# The mixin has all the code. Each namespace's class adds that namespace's own ParallelStrategy.
if TYPE_CHECKING:
    _Base = ParallelStrategy
else:
    _Base = object


class DataParallelMixin(_Base):
    """The code of `DataParallelStrategy`, which the classes for both of Lightning's namespaces share."""

    strategy_name = "lockstep_dp"

    def __init__(
        self,
        output_device: int | None = None,
        parallelize: Sequence[str] | None = None,
        *,
        batch_dim: int | Mapping[str, int] = 0,
        unbatched: Sequence[str] = (),
        measure_busy: bool = False,
        print_step_times: bool = False,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
    ) -> None:
        namespaces.check_version(self)
        super().__init__(accelerator, parallel_devices, None, checkpoint_io, precision_plugin)
        if output_device is not None and type(output_device) is not int:
            raise ConfigurationError(
                f"output_device={output_device!r} is not a position among the Trainer's devices. "
                "Give an integer, such as -1 for the last."
            )
        self.output_device = output_device
        self.parallelize = None if parallelize is None else list_of_names("parallelize", parallelize)
        if self.parallelize == []:
            raise ConfigurationError("parallelize=[] would split nothing. Name a module, or leave the option out.")
        self.measure_busy = measure_busy
        self.print_step_times = print_step_times
        self.num_nodes = 1
        self._choices = Choices(batch_dim, unbatched)
        self._notices = Notices()
        self._meter: BusyMeter | None = None
        self._splitter: Splitter | None = None
        self._clock = StepClock(torch.device("cpu"))  # `setup` makes one for the root device.
        self._step_times = StepTimes()
        self._patches = Patches()

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register("lockstep_dp", cls, description="A thread a device", override=True)
        strategy_registry.register(
            "lockstep_dp_output", cls, description="The same, with an output device", override=True, output_device=-1
        )

    @property
    def step_times(self) -> list[dict[str, float]]:
        """After a fit, the mean seconds that a training step spent in each of its parts, as a list of one dict.

        `exchange` is the time that forward calls spent copying the model, splitting inputs and joining outputs.
        """
        return self._step_times.as_list()

    @property
    def busy_seconds(self) -> list[float]:
        """How long each of `parallel_devices` has computed: forward, backward and, on the root, loss and update."""
        if not self.measure_busy:
            raise ConfigurationError("busy_seconds was not measured. Pass DataParallelStrategy(measure_busy=True).")
        return self._busy.seconds()

    def reset_busy(self) -> None:
        """Start `busy_seconds` again from zero."""
        self._busy.reset()

    @property
    @override
    def root_device(self) -> torch.device:
        return self._devices[self._output_index or 0]

    # A cluster's variables describe processes, and this strategy is one process whatever they say.
    global_rank = local_rank = node_rank = property(lambda self: 0)  # type: ignore[assignment]
    world_size = property(lambda self: 1)  # type: ignore[assignment]

    # Outside the split calls it is a strategy of one device, with no other process to talk to.
    model_to_device = SingleDeviceStrategy.model_to_device
    reduce = SingleDeviceStrategy.reduce
    all_gather = SingleDeviceStrategy.all_gather
    reduce_boolean_decision = SingleDeviceStrategy.reduce_boolean_decision
    barrier = SingleDeviceStrategy.barrier
    broadcast = SingleDeviceStrategy.broadcast

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": 1, "rank": 0}

    @override
    def _configure_launcher(self) -> None:
        refuse_mps(self)

    @override
    def setup_environment(self) -> None:
        refuse_several_processes(self, self.num_nodes)
        super().setup_environment()

    @override
    def setup(self, trainer: "pl.Trainer") -> None:
        super().setup(trainer)
        assert self.lightning_module is not None
        self._end_call()
        self._clock = StepClock(self.root_device)
        if trainer.state.fn == "fit":
            self._step_times = StepTimes()
            self._patches.subclass(trainer.fit_loop.epoch_loop, TimedLoop, self._clock)
        adapt = partial(adapt_replica, namespaces.namespace_of(self))
        runner = ReplicaRunner(
            self._devices,
            self._output_index,
            self._busy,
            self._clock,
            self._notices,
            adapt,
            syncs_batch_norm=syncs_batch_norm(self),
        )
        self._splitter = Splitter(self.lightning_module, runner, self._choices, self.parallelize)

    @override
    def batch_to_device(self, *args: Any, **kwargs: Any) -> Any:
        with self._clock.during(Part.DATA):
            return super().batch_to_device(*args, **kwargs)

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step("training_step", args), self._clock.during(Part.FORWARD):
            return super().training_step(*args, **kwargs)

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step("validation_step", args):
            return super().validation_step(*args, **kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step("test_step", args):
            return super().test_step(*args, **kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step("predict_step", args):
            return super().predict_step(*args, **kwargs)

    @override
    def backward(self, closure_loss: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        self._busy.claim_graph(closure_loss)
        # Activation checkpointing repeats a step's calls here, and they must be split as they were.
        intercepting = self._splitter.intercepting() if self._splitter else nullcontext()
        with intercepting, self._busy.root(working=False), self._clock.during(Part.BACKWARD):
            return super().backward(closure_loss, *args, **kwargs)

    @override
    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._busy.root(working=True), self._clock.during(Part.UPDATE):
            return super().optimizer_step(*args, **kwargs)

    @override
    def on_train_end(self) -> None:
        super().on_train_end()
        self._step_times = pool([self._clock.tally()])
        report(self._step_times, self.print_step_times)

    @override
    def on_exception(self, exception: BaseException) -> None:
        self._end_call()

    @override
    def teardown(self) -> None:
        self._end_call()
        with meta_left_alone(self.lightning_module):
            # ParallelStrategy's would also clear the variables of a cluster that we do not use.
            namespaces.namespace_of(self).strategies.Strategy.teardown(self)

    @override
    def __repr__(self) -> str:
        return namespaces.describe(self)

    def __getstate__(self) -> dict:
        idle = {"_clock": StepClock(torch.device("cpu")), "_patches": Patches()}
        return {**super().__getstate__(), "_meter": None, "_splitter": None, **idle}

    def _step(self, name: str, args: tuple) -> AbstractContextManager:
        return self._splitter.step(name, args[0] if args else None) if self._splitter else nullcontext()

    def _end_call(self) -> None:
        self._patches.undo()
        splitter, self._splitter = self._splitter, None
        if splitter is not None:
            splitter.close()

    @property
    def _busy(self) -> BusyMeter:
        if self._meter is None:
            self._meter = BusyMeter(self._devices, self._output_index or 0, enabled=self.measure_busy)
        return self._meter

    @property
    def _devices(self) -> list[torch.device]:
        if not self.parallel_devices:
            raise ConfigurationError("DataParallelStrategy has no devices yet. Pass it to a Trainer first.")
        return [torch.device("cpu") if device.type == "cpu" else device for device in self.parallel_devices]

    @property
    def _output_index(self) -> int | None:
        return output_index(self.output_device, len(self._devices))


class DataParallelStrategy(DataParallelMixin, ParallelStrategy):
    """Runs each step once, in one process and on the whole batch, and splits its forward calls over the devices.

    `strategy="lockstep_dp"` is this class with its defaults, and `"lockstep_dp_output"` adds `output_device=-1`.

    A name in `batch_dim` or `unbatched` is a parameter of `forward` (`"mask"`), a field of one (`"batch.mask"`) or an
    output (`"output.1"`). It may begin with a module's name.

    Args:
        output_device: The position, among the Trainer's devices, of one that runs no forward call and holds the batch,
            outputs, loss, weights and optimizer state. A negative number counts from the end. By default all devices
            compute, and the first holds those too.
        parallelize: The submodules whose calls are split, such as `["encoder", "heads.0"]`. `"self"` is the
            LightningModule's own `forward`, and a `ModuleList` stands for its members. By default the outermost call
            is split, unless a trial on a few samples shows that this changes its result. Then its submodules are.
        batch_dim: The dimension that holds the samples, or a dict that gives it for named arguments, outputs or
            modules, such as `{"decoder": 1}`. Torch's recurrent and attention layers need no entry when the step calls
            them itself.
        unbatched: The arguments that go whole to every replica, and the outputs that are taken from the first replica.
        measure_busy: Fill `busy_seconds`, which slows each step a little.
        print_step_times: Print `step_times` as a table at the end of a fit.
    """
