"""The launcher, which wraps each Trainer call: it starts the ranks, and ends them and their world when it should."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.plugins.environments import ClusterEnvironment, LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers.launcher import _Launcher
from lightning.pytorch.trainer.call import _call_and_handle_interrupt
from lightning.pytorch.utilities.exceptions import SIGTERMException, _TunerExitException
from torch.distributed.constants import default_pg_timeout
from typing_extensions import override

from lightning_lockstep.bridge.faults import FaultGuard, current_guard
from lightning_lockstep.bridge.patches import Patches
from lightning_lockstep.errors import ConfigurationError, LockstepError
from lightning_lockstep.group import causes, processes
from lightning_lockstep.group.interrupts import users_ctrl_c_handler
from lightning_lockstep.group.world import World, close_world, current_world, open_world
from lightning_lockstep.launch import crew as crews
from lightning_lockstep.launch import hook_states
from lightning_lockstep.launch.cores import share_cores
from lightning_lockstep.launch.crew import Crew, Layout, Origin

_call: "_Call | None" = None


class LockstepLauncher(_Launcher):
    """The caller is always a rank, so it holds the run's whole state afterwards."""

    def __init__(self, strategy: DDPStrategy, start_method: str) -> None:
        crews.check_start_method(start_method)
        self._strategy = strategy
        self._start_method = start_method

    @property
    @override
    def is_interactive_compatible(self) -> bool:
        return self._start_method != "popen"

    @override
    def launch(self, function: Callable[..., Any], *args: Any, trainer: pl.Trainer | None = None, **kwargs: Any) -> Any:
        work = partial(function, *args, **kwargs)
        if _call is not None and _call.thread == threading.get_ident():
            return work()  # our own pass through Lightning's error handling, or a Trainer call inside a hook
        assert trainer is not None
        on_ctrl_c = users_ctrl_c_handler()
        call = None
        try:
            roots = {"model": kwargs.get("model", args[0] if args else None), **_data_roots(args), "trainer": trainer}
            call = _Call(trainer, self._crew(partial(_serve, trainer, work), roots))
            return call.run(work)
        except BaseException as error:
            # Lightning turns Ctrl-C into sys.exit, which would end a REPL.
            ctrl_c = isinstance(error, KeyboardInterrupt) or bool(call and call.ctrl_c and not call.crew.lasts_for_job)
            _skip_second_handling(trainer, on_ctrl_c, ctrl_c)
            if ctrl_c:
                raise SystemExit(1) from None
            raise

    @override
    def kill(self, signum: int) -> None:
        for child in _call.crew.children.values() if _call else ():
            if child.poll() is None:
                with suppress(ProcessLookupError):
                    os.kill(child.pid, signum)

    def on_exception(self, exception: BaseException) -> None:
        """For `Strategy.on_exception`, which comes after the callbacks have had their chance to save."""
        if _call is not None:
            _call.after_callbacks()

    def close(self) -> None:
        """All ranks call it. Destroys the process group, unless the user made it."""
        crews.release_crew()

    def _crew(self, work: Callable[[Origin], object], roots: dict[str, object]) -> Crew:
        strategy, environment = self._strategy, self._strategy.cluster_environment
        assert environment is not None
        if _call is not None:
            raise ConfigurationError(
                "Another thread is in a 'lockstep' Trainer call, and a process has only one default process group. "
                "Run the calls one after the other, or in separate processes."
            )
        environment.validate_settings(num_devices=strategy.num_processes, num_nodes=strategy.num_nodes)
        if crew := crews.existing_crew(strategy.num_processes, lambda: environment.creates_processes_externally):
            return crew
        layout = Layout(
            strategy.num_processes, strategy.num_nodes, strategy.node_rank, environment.main_address, _port(environment)
        )
        return crews.start_crew(self._start_method, layout, work, roots)


class _Call:
    """One Trainer call on one rank."""

    def __init__(self, trainer: pl.Trainer, crew: Crew) -> None:
        self.trainer = trainer
        self.crew = crew
        self.thread = threading.get_ident()
        self.world: World | None = None
        self.ctrl_c = False
        self._guard: FaultGuard | None = None
        self._handled = False
        self._inside = ExitStack()
        self._older_workers = processes.loader_workers()

    def run(self, work: Callable[[], Any]) -> Any:
        """Lightning handles an error after `launch` has raised, when the group must be gone. So it is asked here."""
        global _call
        _call, completed = self, False
        try:
            self.crew.set_variables()
            with self._inside:
                result = _call_and_handle_interrupt(self.trainer, partial(self._watch, work))
            completed = True
        except BaseException as error:
            self._after_error(error)
            raise
        finally:
            _call = None
            self._end(completed)
        if self.world and self.world.cause:
            self.world.check()  # another rank failed in its last hooks
        return result

    def enter(self, world: World) -> None:
        if self.world is None:
            self.world = world
            self._inside.enter_context(world.trainer_call())

    def after_callbacks(self) -> None:
        self._handled = True
        if self._guard and self.world and self.world.preempted and not self.world.failed:
            self._guard.requeue_if_asked()

    def _watch(self, work: Callable[[], Any]) -> Any:
        """Tell the other ranks of an error before any callback runs, since a callback may try to communicate."""
        try:
            result = work()
            if self.world and (guard := current_guard(self.world)):
                guard.honour_late_signal()
            return result
        except _TunerExitException:
            raise
        except BaseException as error:
            try:
                shown = self._announce(error)
            except BaseException:  # from a signal's handler: torch reports a dead worker both there and in the loader
                shown = self._announce(error)
            # Lightning's teardown would wait 5 s for each busy worker. They exit quietly when their parent asks.
            for worker in processes.loader_workers() - self._older_workers:
                worker.terminate()
            if shown is error:
                raise
            raise shown from None

    def _announce(self, error: BaseException) -> BaseException:
        world = self.world
        if isinstance(error, SIGTERMException):
            error.code = causes.TERMINATED_EXIT_CODE  # Lightning's exits with 0, as if the run were complete
        if world is not None:
            self._guard = current_guard(world)
            # After a deliberate sys.exit(0) this rank has merely finished. If the others have not, that shows.
            agreed = isinstance(error, SIGTERMException) and world.preempted
            if not agreed and not (isinstance(error, SystemExit) and not error.code):
                error = world.fail(error)
        self.ctrl_c = isinstance(error, KeyboardInterrupt)
        return error

    def _after_error(self, error: BaseException) -> None:
        if (world := self.world) and not isinstance(error, SystemExit):
            world.fail(error)  # it may come from a callback, or from teardown
            # A process that ends with its job prints the first cause as it exits. Here the error must carry it.
            if world.cause and world.size > 1 and not (self.crew.lasts_for_job or isinstance(error, LockstepError)):
                error.add_note(world.cause.summary)
        if not self._handled:  # an `on_exception` callback raised, so Lightning skipped its teardown
            with suppress(Exception):
                self.trainer._teardown()

    def _end(self, completed: bool) -> None:
        world, crew = self.world, self.crew
        sound = completed if world is None else not (world.failed or world.preempted)
        if crew.lasts_for_job and sound:
            return
        if not crew.lasts_for_job and isinstance(strategy := self.trainer.strategy, DDPStrategy):
            hook_states.forget_ranks(strategy._ddp_comm_state)
            strategy._model_averager = None  # it holds the process group, and each fit makes its own
        try:
            if world is not None:
                close_world(world.timeout_s)
        finally:
            crew.disband(joined=world is not None, failed=world is None or world.failed)


def ranks_end_with_call() -> bool:
    """Whether the other ranks began as copies of the caller, and end when this Trainer call does."""
    return _call is not None and not _call.crew.lasts_for_job


def join_world(strategy: DDPStrategy, init_method: str | None) -> World:
    """For `setup_distributed`, on all ranks, after `set_world_ranks`."""
    environment = strategy.cluster_environment
    assert environment is not None
    crew = _call.crew if _call else Crew("external")
    size, port = strategy.world_size, _port(environment)
    already_open = current_world()
    if already_open is None and not port and size > 1 and init_method in (None, "env://") and not crews.has_group():
        raise ConfigurationError(
            f"The {size} ranks were not all started by this process, so they cannot agree on a free port. "
            "Set MASTER_ADDR and MASTER_PORT to the same values for all of them, or pass `init_method`."
        )
    listener = crew.take_listener()
    if listener and init_method not in (None, "env://"):
        listener.close()
        listener = None
    world = open_world(
        rank=strategy.global_rank,
        size=size,
        device=strategy.root_device,
        backend=strategy.process_group_backend,
        init_method=init_method,
        timeout=strategy._timeout or default_pg_timeout,
        address=environment.main_address,
        port=port,
        one_machine=strategy.num_nodes == 1,
        node_rank=strategy.node_rank,
        listener=listener,
        children=crew.children,
        leader_pid=crew.leader_pid,
        lasts_for_job=crew.lasts_for_job,
    )
    if world is not already_open:
        share_cores(world)
    if _call is not None:
        _call.enter(world)
    return world


def _serve(trainer: pl.Trainer, work: Callable[[], Any], origin: Origin) -> None:
    """The life of a rank that was started for one call."""
    call = _Call(trainer, Crew(origin, leader_pid=os.getppid()))
    try:
        call.run(work)
    except Exception:
        if call.world is None:
            raise
        # The caller shows the cause, traceback included, unless its own death is the cause.
        cause = call.world.cause
        orphaned = cause and cause.kind == "died" and cause.rank == call.world.rank - trainer.local_rank
        raise SystemExit(str(cause) if orphaned else 1) from None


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
    modules = [arg for arg in args if isinstance(arg, pl.LightningDataModule)]
    names = ("dataloader",) if len(loaders) == 1 else ("train_dataloader", "val_dataloader")
    return dict(zip(names, loaders, strict=False)) | dict(zip(("datamodule",), modules, strict=False))


def _port(environment: ClusterEnvironment) -> int:
    """0 if nobody chose one. Lightning's own choice is a port that was free a moment ago."""
    if type(environment) is not LightningEnvironment:
        return environment.main_port
    text = os.environ.get("MASTER_PORT") or "0"
    if not text.isdecimal() or int(text) >= 2**16:
        raise ConfigurationError(f"MASTER_PORT={text!r} is not a port. Use a number up to 65535, or leave it unset.")
    return int(text)
