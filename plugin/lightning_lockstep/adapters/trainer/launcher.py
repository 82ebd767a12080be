"""The launcher, which wraps each Trainer call: it finds or starts the ranks, and lets their error out."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import lightning.pytorch as pl

from lightning_lockstep.adapters.checkpoints import consolidation
from lightning_lockstep.adapters.launching import Launcher, current_call, is_within_call, only_call, ranks_end_with_call
from lightning_lockstep.adapters.namespaces import namespace_of
from lightning_lockstep.adapters.patches import Patches
from lightning_lockstep.adapters.trainer.trainer_call import TrainerCall, serve
from lightning_lockstep.job.interrupts import users_ctrl_c_handler


class LockstepLauncher(Launcher):
    """A launcher for the Trainer of either namespace."""

    def launch(self, function: Callable[..., Any], *args: Any, trainer: pl.Trainer | None = None, **kwargs: Any) -> Any:
        work = partial(function, *args, **kwargs)
        if is_within_call():
            return work()  # our own pass through Lightning's error handling, or a Trainer call inside a hook
        assert trainer is not None
        work = partial(_then_collect, trainer, work)
        on_ctrl_c = users_ctrl_c_handler()
        call = None
        try:
            roots = {"model": kwargs.get("model", args[0] if args else None), **_data_roots(args), "trainer": trainer}
            with only_call():
                ranks = self._existing_ranks() or self._start_ranks(partial(serve, trainer, work), roots)
                call = TrainerCall(trainer, ranks)
                return call.run(work)
        except BaseException as error:
            # Lightning turns Ctrl-C into sys.exit, which would end a REPL.
            ctrl_c = isinstance(error, KeyboardInterrupt) or bool(call and call.ctrl_c and not call.ranks.lasts_for_job)
            if call and not call.ranks.lasts_for_job:
                consolidation.give_up_states(trainer)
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
        if isinstance(call := current_call(), TrainerCall):
            call.after_callbacks()


def _then_collect(trainer: pl.Trainer, work: Callable[[], Any]) -> Any:
    """Do the work, and bring optimizer states to rank 0 if the other ranks are about to end."""
    is_fit, result = trainer.state.fn == "fit", work()
    if is_fit and ranks_end_with_call():
        consolidation.collect_states(trainer)
    return result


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
