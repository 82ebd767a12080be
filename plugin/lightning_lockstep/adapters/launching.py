"""A call that runs on all ranks, of a Trainer or of `fabric.launch`: finding or starting the ranks, telling them of an
error, and ending them with the call when they should.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.fabric.plugins.environments import ClusterEnvironment

from lightning_lockstep.adapters.namespaces import namespace_of
from lightning_lockstep.errors import ConfigurationError, LockstepError
from lightning_lockstep.job import workers
from lightning_lockstep.job.lifetime import close_world
from lightning_lockstep.job.world import World
from lightning_lockstep.launch import worker_processes
from lightning_lockstep.launch.worker_processes import Origin, Topology, WorkerProcesses

_call: "LaunchedCall | None" = None
_one_call = threading.Lock()


class Launcher:
    """The base of the Trainer's and Fabric's launchers, which find the other ranks or start them.

    The process that makes the call is always a rank itself, so it holds the run's whole state afterwards.
    """

    def __init__(self, strategy: Any, start_method: str) -> None:
        worker_processes.check_start_method(start_method)
        self._strategy = strategy
        self._start_method = start_method

    @property
    def is_interactive_compatible(self) -> bool:
        return self._start_method != "popen"

    def close(self) -> None:
        """All ranks call it. Destroys the process group, unless the user made it."""
        worker_processes.release_ranks()

    def _existing_ranks(self) -> WorkerProcesses | None:
        strategy, environment = self._strategy, self._strategy.cluster_environment
        environment.validate_settings(num_devices=strategy.num_processes, num_nodes=strategy.num_nodes)
        return worker_processes.existing_ranks(strategy.num_processes, lambda: environment.creates_processes_externally)

    def _start_ranks(self, work: Callable[[Origin], object], roots: dict[str, object]) -> WorkerProcesses:
        strategy, environment = self._strategy, self._strategy.cluster_environment
        address, port = environment.main_address, chosen_port(environment)
        topology = Topology(strategy.num_processes, strategy.num_nodes, strategy.node_rank, address, port)
        return worker_processes.start_local_ranks(self._start_method, topology, work, roots)


class LaunchedCall:
    """One rank's part in the call. The Trainer's subclass overrides `_invoke`, `_is_failure` and `_announce`."""

    def __init__(self, ranks: WorkerProcesses) -> None:
        self.ranks = ranks
        self.thread = threading.get_ident()
        self.world: World | None = None
        self._inside = ExitStack()
        self._older_workers = workers.loader_workers()

    def run(self, work: Callable[[], Any]) -> Any:
        global _call
        _call = self
        completed = False
        try:
            self.ranks.set_variables()
            with self._inside:
                result = self._invoke(partial(self._watch, work))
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

    def serve(self, work: Callable[[], Any]) -> None:
        """Run the call on a rank that was started for it alone, and leave it to the caller to show an error."""
        self.ranks.leader_pid = os.getppid()
        local_rank = int(os.environ["LOCAL_RANK"])
        try:
            self.run(work)
        except Exception:
            if self.world is None:
                raise
            # The caller shows the cause, traceback included, unless its own death is the cause.
            cause = self.world.cause
            orphaned = cause and cause.kind == "died" and cause.rank == self.world.rank - local_rank
            raise SystemExit(str(cause) if orphaned else 1) from None

    def enter(self, world: World) -> None:
        """Note that the ranks have met. From here on, an error in the call is told to all of them."""
        if self.world is None:
            self.world = world
            self._inside.enter_context(world.trainer_call())

    def _invoke(self, work: Callable[[], Any]) -> Any:
        return work()

    def _watch(self, work: Callable[[], Any]) -> Any:
        """Tell the other ranks of an error before any callback runs, since a callback may try to communicate."""
        try:
            return work()
        except BaseException as error:
            if not self._is_failure(error):
                raise
            try:
                shown = self._announce(error)
            except BaseException:  # from a signal's handler: torch reports a dead worker both there and in the loader
                shown = self._announce(error)
            # Lightning's teardown would wait 5 s for each busy worker. They exit quietly when their parent asks.
            for worker in workers.loader_workers() - self._older_workers:
                worker.terminate()
            if shown is error:
                raise
            raise shown from None

    def _is_failure(self, error: BaseException) -> bool:
        return True

    def _announce(self, error: BaseException) -> BaseException:
        """Returns the error to show."""
        # After a deliberate sys.exit(0) this rank has merely finished. If the others have not, that shows.
        if self.world is None or (isinstance(error, SystemExit) and not error.code):
            return error
        return self.world.fail(error)

    def _after_error(self, error: BaseException) -> None:
        if (world := self.world) and not isinstance(error, SystemExit):
            world.fail(error)  # it may come from a callback, or from teardown
            # A process that ends with its job prints the first cause as it exits. Here the error must carry it.
            if world.cause and world.size > 1 and not (self.ranks.lasts_for_job or isinstance(error, LockstepError)):
                error.add_note(world.cause.summary)

    def _end(self, completed: bool) -> None:
        world, ranks = self.world, self.ranks
        healthy = completed if world is None else not (world.failed or world.preempted)
        if ranks.lasts_for_job and healthy:
            return
        try:
            if world is not None:
                close_world(world.timeout_s)
        finally:
            ranks.shut_down(joined=world is not None, failed=world is None or world.failed)


def current_call() -> LaunchedCall | None:
    return _call


def is_within_call() -> bool:
    return _call is not None and _call.thread == threading.get_ident()


def ranks_end_with_call() -> bool:
    """Whether the other ranks began as copies of the caller, and end when this call does."""
    return _call is not None and not _call.ranks.lasts_for_job


@contextmanager
def only_call() -> Iterator[None]:
    """Refuse calls from other threads meanwhile. Enter this before starting the ranks, which takes seconds."""
    if not _one_call.acquire(blocking=False):
        raise ConfigurationError(
            "Another thread is in a 'lockstep' Trainer call, and a process has only one default process group. "
            "Run the calls one after the other, or in separate processes."
        )
    try:
        yield
    finally:
        _one_call.release()


def chosen_port(environment: ClusterEnvironment) -> int:
    """The port that the user or the cluster chose, or 0. Lightning's own pick may be taken by now, so is not used."""
    if type(environment) is not namespace_of(environment).environments.LightningEnvironment:
        return environment.main_port
    text = os.environ.get("MASTER_PORT") or "0"
    if not text.isdecimal() or int(text) >= 2**16:
        raise ConfigurationError(f"MASTER_PORT={text!r} is not a port. Use a number up to 65535, or leave it unset.")
    return int(text)
