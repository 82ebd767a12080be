"""The launcher, which wraps each Trainer call: it finds or starts the ranks, and lets their error out."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.strategies import DDPStrategy

from lightning_lockstep.adapters.namespaces import namespace_of
from lightning_lockstep.adapters.patches import Patches
from lightning_lockstep.adapters.trainer import sharded_optimizers
from lightning_lockstep.adapters.trainer.joining import chosen_port
from lightning_lockstep.adapters.trainer.trainer_call import TrainerCall, current_call, ranks_end_with_call, serve
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.health.interrupts import users_ctrl_c_handler
from lightning_lockstep.launch import worker_processes
from lightning_lockstep.launch.worker_processes import Origin, Topology, WorkerProcesses

_one_call = threading.Lock()


class LockstepLauncher:
    """A launcher for either namespace. The caller is always a rank, so it holds the run's whole state afterwards."""

    def __init__(self, strategy: DDPStrategy, start_method: str) -> None:
        worker_processes.check_start_method(start_method)
        self._strategy = strategy
        self._start_method = start_method

    @property
    def is_interactive_compatible(self) -> bool:
        return self._start_method != "popen"

    def launch(self, function: Callable[..., Any], *args: Any, trainer: pl.Trainer | None = None, **kwargs: Any) -> Any:
        work = partial(function, *args, **kwargs)
        if (outer := current_call()) and outer.thread == threading.get_ident():
            return work()  # our own pass through Lightning's error handling, or a Trainer call inside a hook
        assert trainer is not None
        work = partial(_then_collect, trainer, work)
        on_ctrl_c = users_ctrl_c_handler()
        call = None
        try:
            roots = {"model": kwargs.get("model", args[0] if args else None), **_data_roots(args), "trainer": trainer}
            with _only_call():
                call = TrainerCall(trainer, self._find_or_start_ranks(partial(serve, trainer, work), roots))
                return call.run(work)
        except BaseException as error:
            # Lightning turns Ctrl-C into sys.exit, which would end a REPL.
            ctrl_c = isinstance(error, KeyboardInterrupt) or bool(call and call.ctrl_c and not call.ranks.lasts_for_job)
            if call and not call.ranks.lasts_for_job:
                sharded_optimizers.give_up_states(trainer)
            _skip_second_handling(trainer, on_ctrl_c, ctrl_c)
            if ctrl_c:
                raise SystemExit(1) from None
            raise

    def kill(self, signum: int) -> None:
        call = current_call()
        for child in call.ranks.children.values() if call else ():
            if child.poll() is None:
                with suppress(ProcessLookupError):
                    os.kill(child.pid, signum)

    def on_exception(self, exception: BaseException) -> None:
        """For `Strategy.on_exception`, which comes after the callbacks have had their chance to save."""
        if call := current_call():
            call.after_callbacks()

    def close(self) -> None:
        """All ranks call it. Destroys the process group, unless the user made it."""
        worker_processes.release_ranks()

    def _find_or_start_ranks(self, work: Callable[[Origin], object], roots: dict[str, object]) -> WorkerProcesses:
        strategy, environment = self._strategy, self._strategy.cluster_environment
        assert environment is not None
        environment.validate_settings(num_devices=strategy.num_processes, num_nodes=strategy.num_nodes)
        if ranks := worker_processes.existing_ranks(
            strategy.num_processes, lambda: environment.creates_processes_externally
        ):
            return ranks
        address, port = environment.main_address, chosen_port(environment)
        topology = Topology(strategy.num_processes, strategy.num_nodes, strategy.node_rank, address, port)
        return worker_processes.start_local_ranks(self._start_method, topology, work, roots)


def _then_collect(trainer: pl.Trainer, work: Callable[[], Any]) -> Any:
    is_fit, result = trainer.state.fn == "fit", work()
    if is_fit and ranks_end_with_call():
        sharded_optimizers.collect_states(trainer)
    return result


@contextmanager
def _only_call() -> Iterator[None]:
    """It covers the start of the ranks too, which takes seconds."""
    if not _one_call.acquire(blocking=False):
        raise ConfigurationError(
            "Another thread is in a 'lockstep' Trainer call, and a process has only one default process group. "
            "Run the calls one after the other, or in separate processes."
        )
    try:
        yield
    finally:
        _one_call.release()


def _skip_second_handling(trainer: pl.Trainer, on_ctrl_c: Any, ctrl_c: bool) -> None:
    """Lightning is about to handle the error that leaves `launch`. Give it nothing to do until its last step."""
    patches = Patches()

    def last_step() -> None:
        patches.undo()
        # Lightning leaves Ctrl-C ignored for good.
        if signal.getsignal(signal.SIGINT) is signal.SIG_IGN and on_ctrl_c not in (None, signal.SIG_IGN):
            signal.signal(signal.SIGINT, on_ctrl_c)
        if ctrl_c:
            trainer.state.stage = None
            raise KeyboardInterrupt from None

    patches.set(trainer, "callbacks", [])
    patches.set(trainer, "datamodule", None)
    patches.set(trainer, "_loggers", [])
    patches.set(trainer.strategy, "on_exception", lambda exception: None)
    patches.set(trainer, "_teardown", last_step)


def _data_roots(args: tuple[Any, ...]) -> dict[str, object]:
    """Names for a Trainer call's data, so that an unpicklable part can be found."""
    loaders = [arg for arg in args[1:] if hasattr(arg, "__iter__") and not isinstance(arg, str)]
    modules = [arg for arg in args if isinstance(arg, namespace_of(arg).pl.LightningDataModule)]
    names = ("dataloader",) if len(loaders) == 1 else ("train_dataloader", "val_dataloader")
    return dict(zip(names, loaders, strict=False)) | dict(zip(("datamodule",), modules, strict=False))
