"""The CombinedLoader that Lightning's loops iterate, with a reader in the place of each loader."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch.utils._pytree import tree_unflatten
from torch.utils.data import DataLoader, SequentialSampler

from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.comm.records import Fields, Parts
from lightning_lockstep.data import randomness
from lightning_lockstep.data.balancing import LoaderLengths
from lightning_lockstep.data.partition import BatchPlan, ranks_in_proportion
from lightning_lockstep.data.readers import LoaderState, Reader
from lightning_lockstep.data.sampler_reader import SamplerReader

if TYPE_CHECKING:
    from lightning.pytorch.utilities.combined_loader import CombinedLoader
else:
    CombinedLoader = object  # `combine` adds that of the Trainer's namespace


class Fetched(NamedTuple):
    """One step's batch and plan, and each loader's item. A loader that has ended has None for one."""

    batch: Any
    plan: BatchPlan
    items: list[Any]
    readers: list[Reader]


class CombinedReader(CombinedLoader):
    """`flattened` and `iterables` stay real loaders, which users' hooks may iterate on one rank alone.

    Nothing starts until the first batch is asked for. Lightning calls `iter` before it has set the sampler's epoch,
    and sometimes before it has restored a checkpoint.
    """

    def __init__(self, iterables: Any, mode: Any, context: Context, make_reader: Callable[[Any], Reader]) -> None:
        super().__init__(iterables, mode)
        self._fetched: deque[tuple[list[Reader], list[Any]]] = deque()
        # While this is true the loader yields nothing, since a resumed fit has yet to say where it goes on.
        self.on_hold: Callable[[], bool] = lambda: False
        self._on_fetch: Callable[[], Any] | None = None
        self._in_use: list[Reader] = []
        self.on_readers: Callable[[], None] | None = None
        self.held_states: list[dict[str, Any]] = []
        self._context = context
        self._make_reader = make_reader
        self._readers: list[Reader] | None = None
        self._reading_ahead: dict[tuple[str, int], Reader] = {}  # by the name of its field in the record
        self._started = self._ended = self._has_drawn_seeds = False
        self._next_start: tuple[list[LoaderState | None] | None, bool] = (None, False)

    @property
    def readers(self) -> list[Reader]:
        if self._readers is None:
            self._readers = [self._make_reader(loader) for loader in self.flattened]
            self._keep_in_proportion(self._readers)
            self._keep_pairs(self._readers)
            if self.on_readers is not None:
                self.on_readers()
        return self._readers

    def __iter__(self) -> Self:
        for reader in self.readers:
            reader.cycle = -1
        modes = self._context.lightning.combined_loader._SUPPORTED_MODES
        self._iterator = modes[self._mode]["iterator"](list(self.readers), self._limits)
        (states, self._ended) = self._next_start
        self._next_start = (None, False)
        self._started = self._has_drawn_seeds = False
        self._fetched.clear()
        if states is not None:
            self._resume(states)
        return self

    def __next__(self) -> tuple[Any, int, int]:
        if self._ended or self.on_hold():
            raise StopIteration
        assert self._iterator is not None
        if not self._started:
            self.start()
        try:
            items, batch_idx, dataloader_idx = next(self._iterator)
        except StopIteration:
            for reader in self.readers:
                reader.end_pass()
            raise
        items = [items] if self._mode == "sequential" else items
        self._in_use = self.readers[dataloader_idx : dataloader_idx + 1] if self._mode == "sequential" else self.readers
        self._fetched.append((self._in_use, items))
        batch = self._batch_of(items) if self._on_fetch is None else self._on_fetch()
        return batch, batch_idx, dataloader_idx

    def take(self) -> Fetched:
        """The step that the loop runs now. It is padded only here, since it may have been fetched a step early."""
        readers, items = self._fetched.popleft()
        plans = [reader.make_ready(item) for reader, item in zip(readers, items, strict=True) if item is not None]
        step = Fetched(self._batch_of(items), BatchPlan.joined(plans), items, readers)
        if len(items) > 1:
            self._check_proportions(step)
        return step

    def put_back(self, step: Fetched) -> None:
        """Have the next `take` return this step again."""
        self._fetched.appendleft((step.readers, step.items))

    def _batch_of(self, items: list[Any]) -> Any:
        batches = [item and item.batch for item in items]
        is_single = self._mode == "sequential" or self._spec.is_leaf()
        return batches[0] if is_single else tree_unflatten(batches, self._spec)

    def start(self) -> None:
        """All ranks call this, to do what `iter` has put off."""
        if self._iterator is not None and not (self._started or self._ended or self.on_hold()):
            self._prepare()
            common = self._context.engine.random.common()
            with common, torch.random.fork_rng(devices=[], enabled=self._has_drawn_seeds):
                iter(self._iterator)

    def draw_seeds(self) -> None:
        """Draw now what `start` would, for hooks that one process runs after it has started its loaders.

        Without workers, that is one seed a loader, which nothing uses.
        """
        readers = self.readers[:1] if self._mode == "sequential" else self.readers
        if self._started or self._has_drawn_seeds or self._ended or self.on_hold():
            return
        if all(
            type(r.loader) is DataLoader and isinstance(r, SamplerReader) and not r.loader.num_workers for r in readers
        ):
            self._has_drawn_seeds = True
            for _ in (reader for reader in readers if reader.loader.generator is None):
                randomness.draw_loader_seed()

    @contextmanager
    def calling(self, on_fetch: Callable[[], Any]) -> Iterator[None]:
        """For a step that fetches for itself: `on_fetch` must `take` each batch, and return it."""
        self._on_fetch = on_fetch
        try:
            yield
        finally:
            self._on_fetch = None

    @property
    def can_read_ahead(self) -> bool:
        return any(reader.can_read_ahead for reader in self._in_use)

    def outgoing(self) -> Fields:
        self._reading_ahead = {("ahead", index): each for index, each in enumerate(self._in_use) if each.can_read_ahead}
        by_reader = [reader.outgoing(name) for name, reader in self._reading_ahead.items()]
        return {field: value for fields in by_reader for field, value in fields.items()}

    def incoming(self, parts: Parts) -> None:
        for name, reader in self._reading_ahead.items():
            reader.incoming(name, parts)

    def start_next_at(self, states: list[LoaderState | None] | None, at_end: bool) -> None:
        """Have the next `iter` yield nothing, or go on from states. A loader that had ended has None for one."""
        self._next_start = (states, at_end)

    def end_here(self, is_over: bool) -> None:
        self._ended = is_over

    def _resume(self, states: list[LoaderState | None]) -> None:
        self._prepare()
        assert self._iterator is not None
        for reader, state in zip(self.readers, states, strict=True):
            if state is not None:
                reader.resume(state)
        iter(self._iterator)
        for index, state in enumerate(states):
            if state is None:
                self._iterator.iterators[index] = iter(())
            elif state["lap"] > 0:
                self._iterator._consumed[index] = True  # type: ignore[attr-defined]

    def reset(self) -> None:
        super().reset()
        for reader in self._readers or ():
            reader.close()
        self._fetched.clear()

    def plain(self) -> CombinedLoader:
        """For after the call: the user's own loaders, with nothing of this rank or its world in them."""
        loaders = [getattr(loader, "__dict__", {}).get("_unsharded", loader) for loader in self.flattened]
        plain = self._context.lightning.combined_loader.CombinedLoader(tree_unflatten(loaders, self._spec), self._mode)
        plain.limits = self.limits
        return plain

    def _load_state_dicts(self, states: list[dict[str, Any]]) -> None:
        # Lightning saved these states on rank 0 alone. Whether they are wanted depends on where the run resumes.
        if self.on_hold():
            self.held_states = states
        else:
            super()._load_state_dicts(states)

    def _prepare(self) -> None:
        self._started = True
        fit = self._context.trainer.fit_loop
        epoch, follows_training = fit.epoch_progress.current.processed, fit.total_batch_idx >= 0
        for index, reader in enumerate(self.readers):
            limits = self._limits and (self._limits[index : index + 1] if self._mode == "sequential" else self._limits)
            most = max(limits) if limits else float("inf")
            reader.prepare(epoch, follows_training, None if most == float("inf") else int(most))

    def _keep_in_proportion(self, readers: list[Reader]) -> None:
        """One weight a rank is right only if the rank has the same share of each loader's batch.

        So a ragged step goes to as many ranks as divide all its batches, which may be one. An accelerator may not
        have the memory for that.
        """
        size = self._context.agreement.size
        sampled = [r for r in readers if isinstance(r, SamplerReader) and r.steps and r.global_batch_size()]
        if self._mode == "sequential" or len(readers) < 2 or len(sampled) < len(readers):
            return
        if self._context.agreement.world.device.type != "cpu":
            return
        if any(reader.shard.batches.batch_size % size for reader in sampled):  # type: ignore[attr-defined]
            return

        def sizes(step: int) -> Iterator[int]:
            for reader in sampled:
                if step < len(reader) or self._mode == "max_size_cycle":
                    yield reader.global_batch_size(step % len(reader)) or 0

        for reader in sampled:
            reader.ranks_used = lambda step: ranks_in_proportion(sizes(step), size)

    def _keep_pairs(self, readers: list[Reader]) -> None:
        """Loaders that go through equally long data sets in order may hold pairs, so they are balanced as one."""
        alike: dict[tuple[Any, ...], list[LoaderLengths]] = {}
        for reader in readers if self._mode != "sequential" else ():
            if not isinstance(reader, SamplerReader) or (lengths := reader.shard.lengths) is None:
                continue
            if type(reader.shard.sampler) is SequentialSampler and reader.global_batch_size():
                lengths.paired = alike.setdefault((reader.shard.samples, reader.global_batch_size()), [])
                lengths.paired.append(lengths)

    def _check_proportions(self, step: Fetched) -> None:
        plans = [item.plan for item in step.items if item is not None]
        if any(0 in plan.counts for plan in plans) and not all(plan.is_proportional_to(step.plan) for plan in plans):
            self._context.notices.once(
                "proportions",
                "In a step that combines several loaders, the ranks' shares differ by loader, so its gradient is "
                "not exactly one process's. A rank that has nothing from one loader is padded with another rank's "
                "batch. drop_last=True on each loader avoids this.",
            )
