"""`fabric.launch`, with a function or without."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_lockstep import callers
from lightning_lockstep.adapters.launching import LaunchedCall, Launcher, is_within_call, only_call
from lightning_lockstep.adapters.namespaces import namespace_of
from lightning_lockstep.errors import ConfigurationError, LockstepError
from lightning_lockstep.launch import worker_processes
from lightning_lockstep.launch.worker_processes import Origin, WorkerProcesses


class FabricLauncher(Launcher):
    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`function` is Fabric's partial of a wrapper, whose first argument is the user's function."""
        work = partial(function, *args, **kwargs)
        if is_within_call():
            return work()
        users_function = getattr(function, "args", (function,))[0]
        with only_call():
            ranks = self._existing_ranks()
            if ranks is None and users_function is namespace_of(self._strategy).fabric.fabric._do_nothing:
                ranks = self._ranks_without_function()
            roots = {"function": users_function, "args": args, "kwargs": kwargs}
            return LaunchedCall(ranks or self._start_ranks(partial(_serve, work), roots)).run(work)

    def _ranks_without_function(self) -> WorkerProcesses | None:
        """Only copies of the script can run the lines after `fabric.launch()`. None tells the caller to start those."""
        if worker_processes.choose_origin(self._start_method) == "script":
            return None
        if self._strategy.num_processes == 1:
            return WorkerProcesses("external")
        raise ConfigurationError(
            "`fabric.launch()` without a function runs the script again. That works only from the first launch of a "
            "plain script, with start_method='auto' or 'popen': not in a notebook, a test, a Hydra sweep or "
            "`python -c`. Put the loop in a function `train(fabric)`, and call `fabric.launch(train)`."
        )


def calling_fabric(strategy: object) -> Any:
    """The Fabric that has called this strategy. It is found on the stack, since a strategy has no reference to it."""
    kind = namespace_of(strategy).fabric.Fabric
    for frame in callers.frames():
        if isinstance(fabric := frame.f_locals.get("self"), kind) and fabric.strategy is strategy:
            return fabric
    raise LockstepError("This strategy is set up by `Fabric(strategy=...).launch()`, and cannot be used by itself.")


def _serve(work: Callable[[], Any], origin: Origin) -> None:
    LaunchedCall(WorkerProcesses(origin)).serve(work)
