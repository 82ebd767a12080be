"""Showing the engine the places where a module's state changes without the optimizer."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.engine.drift_guard import DriftGuard
from lightning_lockstep.gradients import lost_updates, replication
from lightning_lockstep.gradients.comm_hooks import keeps_replicas_equal

# Lightning calls the module's hook after the callbacks', and on every rank, whatever callbacks that rank has.
_BETWEEN_BATCHES = (
    *("on_fit_start", "on_train_start", "on_train_epoch_start", "on_train_epoch_end", "on_train_end"),
    *("on_validation_start", "on_validation_epoch_start", "on_validation_epoch_end", "on_validation_end"),
)
_CALLBACKS_ONLY = ("on_sanity_check_start", "on_sanity_check_end")
_IN_BATCH = (
    *("on_train_batch_start", "on_before_zero_grad", "on_before_backward", "on_after_backward"),
    *("on_before_optimizer_step", "on_train_batch_end"),
)
_READ_ONLY_CALLBACKS = ("EarlyStopping", "ModelCheckpoint", "ModelSummary", "ProgressBar", "Timer")


def watch_hooks(context: Context) -> None:
    """Have weights that a hook draws at random taken from rank 0. Under ddp, a common seed makes them equal."""
    guard, module = context.engine.replica.drift, context.module
    if guard is None:
        return
    pl = context.lightning.pl
    read_only = tuple(getattr(pl.callbacks, name) for name in _READ_ONLY_CALLBACKS)
    for name in (*_BETWEEN_BATCHES, *_IN_BATCH):
        if _has_own(module, pl.LightningModule, name):
            context.patches.wrap(module, name, partial(_watched, guard, type(module).__name__, name))
    for name in _BETWEEN_BATCHES:
        context.patches.wrap(module, name, partial(_settled, guard, name))
    # A callback may save its `__dict__`, so it is not patched. The profiler is told of each of its hooks.
    actions = {
        f"[Callback]{callback.state_key}.{name}": (type(callback).__name__, name)
        for callback in context.trainer.callbacks
        for name in (*_BETWEEN_BATCHES, *_CALLBACKS_ONLY, *_IN_BATCH)
        if _has_own(callback, pl.Callback, name) and not isinstance(callback, read_only)
    }

    @contextmanager
    def watched_action(profile: Callable[[str], Any], action: str) -> Iterator[Any]:
        with profile(action) as name, _watching(guard, *actions[action]):
            yield name

    def any_action(profile: Callable[[str], Any], action_name: str) -> Any:
        return watched_action(profile, action_name) if action_name in actions else profile(action_name)

    if actions:
        context.patches.wrap(context.trainer.profiler, "profile", any_action)
    for loop in (context.trainer.fit_loop, context.trainer.fit_loop.epoch_loop.val_loop):
        context.patches.wrap(loop, "on_run_start", partial(_after_loaders_seeds, loop))


def watch_embeddings(context: Context) -> None:
    """Have the rows that `max_norm` shrinks on one rank shrunk on all."""
    engine, module, hook = context.engine, context.module, context.trainer.strategy._ddp_comm_hook
    if context.agreement.size == 1 or (hook is not None and not keeps_replicas_equal(hook)):
        return

    @torch.compiler.disable
    def forward(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with engine.shrunk_rows.watching(name, engine.is_standing_in):
            return original(*args, **kwargs)

    layers = [m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.max_norm is not None]
    names = {id(p): name for name, p in replication.replicated_parameters(module).items() if not p.is_meta}
    others = {id(p) for owner in module.modules() if owner not in layers for p in owner.parameters(recurse=False)}
    for layer in layers:
        if (name := names.get(id(layer._parameters.get("weight")))) is None:
            continue
        engine.shrunk_rows.tables[name] = layer.weight
        context.patches.wrap(layer, "forward", partial(forward, name))
        if id(layer.weight) in others:
            context.notices.once(
                ("tied table", name),
                f"'{name}' has a max_norm and is tied to another layer. Within a step, that layer sees only the rows "
                "shrunk that its own rank has looked up, so the result is not exactly one process's. To make it so, "
                "drop max_norm and call `weight.renorm_` in on_train_batch_end.",
            )


def mention_batch_norm(context: Context, is_synced: bool) -> None:
    """Warn of BatchNorm layers without synced running statistics. The sync of buffers warns of the others."""
    if is_synced or context.agreement.size == 1:
        return

    def after_hook(hook: Callable[[], None]) -> None:
        hook()
        for layer in context.module.modules():
            if not isinstance(layer, _BatchNorm) or isinstance(layer, nn.SyncBatchNorm):
                continue
            if layer.running_mean is None or (layer.training and not context.options.sync_buffers):
                lost_updates.mention_batch_norm(context.notices)

    context.patches.wrap(context.module, "on_train_epoch_start", after_hook)


def _has_own(owner: object, base: type, name: str) -> bool:
    """Unlike Lightning's `is_overridden`, this takes any callable, as a LambdaCallback may hold."""
    hook = inspect.unwrap(getattr(owner, name))
    return callable(hook) and getattr(hook, "__func__", None) is not getattr(base, name)


def _after_loaders_seeds(loop: Any, run_hooks: Callable[[], None]) -> None:
    """One process starts the first epoch's loader and each validation's before the hooks, so draw their seeds first."""
    if loop is not loop.trainer.fit_loop or loop.trainer.current_epoch == 0:
        loop._combined_loader.draw_seeds()
    run_hooks()


def _watching(guard: DriftGuard, owner: str, name: str) -> AbstractContextManager[None]:
    return guard.watching(f"{owner}.{name}", in_batch=name in _IN_BATCH, precedes_step=name == "on_train_batch_start")


def _watched(guard: DriftGuard, owner: str, name: str, hook: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _watching(guard, owner, name):
        return hook(*args, **kwargs)


def _settled(guard: DriftGuard, name: str, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = hook(*args, **kwargs)
    guard.after_hooks(f"the end of {name}")
    return result
