"""Beginning a balanced batch again as a plain one, when its step turns out to need equal batches on all ranks.

No rank can know that before the step comes to its collective. All ranks then leave the step there, and take back what
the batch has done so far. It happens at most once in a stage, since the stage is left unbalanced from then on.
"""

import inspect
from collections.abc import Callable
from typing import Any

from lightning_lockstep.adapters.trainer.batches import Batches, users_hooks
from lightning_lockstep.adapters.trainer.combined_reader import CombinedReader, Fetched
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.snapshot import Snapshot
from lightning_lockstep.callers import names_in
from lightning_lockstep.collectives.batch import NeedsEqualBatches, Stage

_COLLECTIVES = ("all_gather", "all_reduce", "all_to_all", "reduce", "broadcast")


def needs_unbalanced_first_batch(context: Context, stage: Stage) -> bool:
    """Whether a collective may come where it is too late to retry: in a batch-end hook or after a manual backward.

    Only the names in those methods can tell. A wrong yes costs one plain batch, and a wrong no may end in an error.
    """
    step = getattr(context.module, stage)
    end_hook = f"on_{stage.removesuffix('_step').replace('training', 'train')}_batch_end"
    late = users_hooks(context, end_hook)
    if stage is Stage.TRAINING and not context.module.automatic_optimization:
        late.append(inspect.unwrap(step))
    names = (name for method in late if hasattr(method, "__code__") for name in names_in(method.__code__))
    return "dataloader_iter" in inspect.signature(step).parameters or any(n.startswith(_COLLECTIVES) for n in names)


class UnbalancedRetry:
    def __init__(self, context: Context, batches: Batches, take_snapshot: Callable[[], Snapshot]) -> None:
        self._context = context
        self._batches = batches
        self._take_snapshot = take_snapshot
        self._saved: tuple[Fetched, Snapshot, list[_PlainAttributes]] | None = None

    def run(self, reader: CombinedReader, run_batch: Callable[[], None]) -> None:
        """All ranks call this. `run_batch` takes its step from `reader`, begins the batch, and then calls `prepare`."""
        try:
            return run_batch()
        except NeedsEqualBatches:
            self._take_back(reader)
        finally:
            self._saved = None
        run_batch()

    def prepare(self, step: Fetched, *progresses: Any) -> None:
        """`progresses` are those of Lightning's counters that a batch advances."""
        if not step.plan.is_balanced:
            return
        trainer = self._context.trainer
        counters = [counter for progress in progresses for counter in (progress.total, progress.current)]
        owners = [self._context.module, *trainer.callbacks, trainer._logger_connector, *counters]
        self._saved = step, self._take_snapshot(), list(map(_PlainAttributes, owners))
        self._context.engine.batch.can_retry = True

    def _take_back(self, reader: CombinedReader) -> None:
        assert self._saved is not None
        step, snapshot, attributes = self._saved
        module = self._context.module
        for parameter, requires_grad in module._param_requires_grad_state.items():  # `toggle_optimizer` has set it.
            parameter.requires_grad = requires_grad  # type: ignore[attr-defined]
        module._param_requires_grad_state = {}
        snapshot.restore()
        for each in attributes:
            each.restore()
        self._batches.leave()
        reader.put_back(step)


class _PlainAttributes:
    """An object's numbers, flags and strings, and the lengths of its lists, such as one of outputs."""

    def __init__(self, owner: object) -> None:
        self._attributes = getattr(owner, "__dict__", {})
        items = self._attributes.items()
        self._values = {name: value for name, value in items if isinstance(value, int | float | str | None)}
        self._lengths = [(value, len(value)) for _, value in items if type(value) is list]

    def restore(self) -> None:
        self._attributes.update((name, value) for name, value in self._values.items() if name in self._attributes)
        for items, length in self._lengths:
            del items[length:]
