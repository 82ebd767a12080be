"""The reader of a DataLoader that has a sampler.

If the collate function drops all of a rank's batch, the rank loads another's to stand in, which calls that
function again.
"""

import inspect
from collections.abc import Callable, Hashable, Iterator, Sized
from functools import partial
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, default_collate
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_lockstep.comm.records import Fields, Parts
from lightning_lockstep.data import randomness
from lightning_lockstep.data.counting import Counted, collate_and_count
from lightning_lockstep.data.epoch_plan import EpochPlan, PlannedStep
from lightning_lockstep.data.order import Draws
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.data.readers import ENDED, Item, LoaderState, Padding, Ranks, Reader
from lightning_lockstep.data.rows import count_rows
from lightning_lockstep.data.shard import Shard
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.timing.clock import Part

_NO_MORE = object()


class SamplerReader(Reader):
    """The counts follow from the indices, unless the loader leaves the batching to its data set.

    A rank without samples loads the fullest rank's indices, so its collate function runs as often as everyone's.
    """

    def __init__(
        self,
        loader: Any,
        shard: Shard,
        ranks: Ranks,
        padding: Padding,
        draws_for: Callable[[Any], Draws],
        *,
        training: bool,
        sends_order: bool,
    ) -> None:
        super().__init__(loader, shard.rule, ranks, padding)
        self.shard = shard
        self.counts_ahead = loader._auto_collation
        self.draws_for = draws_for
        self.sends_order = sends_order  # Otherwise each rank reads the order for itself, as `shared_order` explains.
        # A subclass's own `__iter__` may read any number of batches ahead.
        self.can_wait_for_sampler = self.counts_ahead and type(loader).__iter__ is DataLoader.__iter__
        self.seeds_workers = training and loader.num_workers > 0
        # With several loaders in one step: the number of ranks that share a given step of the epoch.
        self.ranks_used: Callable[[int], int] | None = None
        self._batches: Iterator[Any] = iter(())
        self._plan: EpochPlan | None = None
        if self.streams.is_split and self.rule.rank and loader.num_workers:
            loader.worker_init_fn = partial(randomness.seed_worker_by_rank, self.rule.rank, loader.worker_init_fn)

    def global_batch_size(self, step: int = 0) -> int | None:
        """The samples that all ranks together get in this step of a pass, where that is known ahead."""
        batches = self.shard.batches
        if self.rule.kind != "split" or type(batches) is not BatchSampler:
            return None
        if self.shard.samples is None:
            return batches.batch_size
        return min(batches.batch_size, self.shard.samples - step * batches.batch_size)

    def size_of(self, indices: Any) -> int:
        return len(indices) if isinstance(indices, Sized if self.counts_ahead else list) else 1

    def measure(self) -> None:
        """All ranks call this before an epoch, since a hook may have changed the data set or the batch size."""
        self.shard.measure(self.agreement)
        self.rule = self.shard.rule

    @property
    def may_be_whole(self) -> bool:
        return super().may_be_whole and not self.shard.has_distributed_sampler

    @property
    def can_read_ahead(self) -> bool:
        if not self.counts_ahead:
            return super().can_read_ahead
        return self._has_steps_left and self._plan is not None and self._plan.needs_next_step

    def outgoing(self, name: Hashable) -> Fields:
        if not self.counts_ahead:
            return super().outgoing(name)
        assert self._plan is not None
        with self.agreement.clock.during(Part.DATA):
            return self._plan.outgoing(name)

    def incoming(self, name: Hashable, parts: Parts) -> None:
        if not self.counts_ahead:
            return super().incoming(name, parts)
        assert self._plan is not None
        self._plan.incoming(name, parts)

    def close(self) -> None:
        super().close()
        self._replace_plan(None)
        self.shard.planned_loads = None
        self._batches = iter(())

    def _replace_plan(self, plan: EpochPlan | None) -> None:
        if self._plan is not None:
            self._plan.close()
        self._plan = plan

    def _start(self, state: LoaderState | None) -> Iterator[Item]:
        loader = self.loader
        with self.streams.common():
            plan = EpochPlan(self, state, self._take_state_to_rewind())
            self._replace_plan(plan)
            workers_live_on = loader.persistent_workers and (self._workers or loader._iterator) is not None
            if loader.num_workers and not workers_live_on:
                # Torch starts a sampler twice with new workers, and torchdata's sampler draws each time.
                iter(self.shard.batches)
            self._restart(plan)  # Torch draws the workers' seed here, before the sampler draws its order.
            starts_late = inspect.isgeneratorfunction(type(loader).__iter__)
            if starts_late and self.streams.is_split and loader.generator is None and not workers_live_on:
                randomness.draw_loader_seed()  # The loader will take its own from the rank's stream.
            # A thread of the loader's may be waiting for its indices.
            if state is not None or not isinstance(self._batches, _BaseDataLoaderIter):
                plan.begin()
        return self._items(plan)

    def _restart(self, plan: EpochPlan) -> None:
        loader = self.loader
        self.shard.planned_loads = plan.loads()
        # A subclass's own `__iter__` would see the counts that come with the batches.
        if self._may_drop_samples and type(loader).__iter__ is DataLoader.__iter__:
            self._batches = self._open(loader, partial(collate_and_count, loader.collate_fn))
        else:
            self._batches = iter(loader)

    @property
    def _may_drop_samples(self) -> bool:
        return self.counts_ahead and self.loader.collate_fn is not default_collate

    def _items(self, plan: EpochPlan) -> Iterator[Item]:
        while True:
            plan.begin()
            before = {**plan.origin, "position": plan.position}
            step = plan.next_step()
            after = {**plan.origin, "position": plan.position}
            if step is None and self.counts_ahead:
                return
            if step is None:
                yield Item(None, ENDED, None, None, before, after)
                continue
            item = Item(None, 0, None, step.own[0] if step.own else None, before, after)
            item.order_checksum = step.order_checksum
            item.taken = step.counts
            if self.counts_ahead:
                self._load_planned(plan, step, item)
            elif step.own:
                item.batch = self._next(plan)
                is_listed = isinstance(item.indices, list) and item.batch is not None
                item.count = len(item.indices) if is_listed else count_rows(item.batch)
            yield item

    def _load_planned(self, plan: EpochPlan, step: PlannedStep, item: Item) -> None:
        counts = step.counts
        size = len(step.load[0]) if step.load else 0
        planned = counts[self.rule.rank]
        is_ragged = min(counts) != max(counts)
        with self.padding.loading(BatchPlan(counts, planned, size, is_ragged, is_padded=self.padding.is_wanted())):
            item.batch, rows = _counted(self._next(plan), size) if step.load else (None, 0)
        # If the collate function dropped rows, some of those may have been padding, so the count falls in proportion.
        count = -(-rows * planned // size) if rows < size else planned
        if step.lends:  # A rank's indices mean nothing to another, so the loaded batch is sent.
            own = item.batch
            self._share_out(item, counts)
            rows = rows if item.batch is own else max(counts)
        if not rows and any(counts):
            item.batch, rows = self._load_spare(step) or (item.batch, 0)
        item.plan = BatchPlan(counts, count, rows, is_ragged, division=step.division, indices=item.indices)
        item.reload_plainly = None if step.plain is None else partial(self._reload_plainly, plan, step)

    def _reload_plainly(self, plan: EpochPlan, step: PlannedStep, item: Item) -> None:
        """The workers have read ahead too, so the loader starts again at this step."""
        plain = plan.unbalance_from(step)
        item.indices = plain.own[0] if plain.own else None
        with self.streams.own():
            random_state = self.capture()
            self._restart(plan)
            self.restore(random_state)
            self._load_planned(plan, plain, item)

    def _next(self, plan: EpochPlan) -> Any:
        batch = next(self._batches, _NO_MORE)
        if batch is _NO_MORE and plan.has_loads:  # the loader's workers ran ahead of what had been drawn
            self._restart(plan)
            batch = next(self._batches, _NO_MORE)
        ignores_our_sampler = self.shard.planned_loads is not None
        if ignores_our_sampler and self.rule.kind != "own" and self.agreement.size > 1:
            raise ConfigurationError(
                f"{type(self.loader).__name__} does not take its indices from `sampler` or `batch_sampler`, so every "
                "rank would get all of its data. Wrap it in a plain iterable and pass shard_iterables=True, or shard "
                "it yourself and pass use_distributed_sampler=False."
            )
        return None if batch is _NO_MORE else batch

    def _load_spare(self, step: PlannedStep) -> Counted | None:
        """Load another batch for a rank whose samples were all dropped, since the others expect it to run the step."""
        if self.agreement.size == 1:
            return None
        loader = self.loader
        random_state = self.capture()
        spares = DataLoader(
            loader.dataset,
            batch_sampler=step.spares,
            collate_fn=partial(collate_and_count, loader.collate_fn),
            num_workers=min(1, loader.num_workers),  # the data set may work only in a worker
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
        )
        loaded = map(_counted, spares, map(len, step.spares))
        spare = next((counted for counted in loaded if counted.rows), None)
        self.restore(random_state)
        return spare


def _counted(batch: Any, indices: int) -> Counted:
    """The batch with its number of rows. If collating did not count them, it has one for each of so many `indices`."""
    if isinstance(batch, Counted):
        return batch if batch.rows >= 0 else Counted(batch.batch, indices)
    return Counted(batch, 0 if batch is None else indices)
