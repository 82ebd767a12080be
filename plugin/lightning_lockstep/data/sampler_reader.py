"""The feed of a DataLoader that has a sampler. Rank 0's sampler is the truth."""

from collections.abc import Callable, Iterator, Sized
from typing import Any

from torch.utils.data import BatchSampler

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.data.epoch_plan import EpochPlan
from lightning_lockstep.data.loaders import Shard
from lightning_lockstep.data.readers import Item, LoaderState, Reader
from lightning_lockstep.data.rows import count_rows
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.health.notices import Notices

_ENDED = object()


class SamplerReader(Reader):
    def __init__(self, loader: Any, shard: Shard, agreement: Agreement, notices: Notices, training: bool) -> None:
        super().__init__(loader, shard.rule, agreement, notices)
        self.shard = shard
        self._training = training
        self._lap: EpochPlan | None = None
        self.seeds_workers = training and loader.num_workers > 0
        # With several loaders in one step: the number of ranks that share a given step of the epoch.
        self.ranks_used: Callable[[int], int] | None = None

    def global_batch_size(self, step: int = 0) -> int | None:
        """The samples that all ranks together get in this step of a lap, where that is known ahead."""
        batches = self.shard.batches
        if self.rule.kind != "split" or type(batches) is not BatchSampler:
            return None
        if not isinstance(batches.sampler, Sized):
            return batches.batch_size
        return min(batches.batch_size, len(batches.sampler) - step * batches.batch_size)

    def close(self) -> None:
        self.shard.plan = None

    def mention_extra_draws(self) -> None:
        """Call this when another lap follows. Workers read ahead, so with them one process finishes a sampler too."""
        if self._training and not self.loader.num_workers and self._lap is not None and self._lap.drew_extra:
            self.notices.once(
                "generator",
                "The training loader has a generator of its own, and each epoch's order is drawn to its end, as by a "
                "plain `for` loop. One Lightning process stops short of that here, so from now on it would shuffle "
                "differently. For the same order in both, leave `generator` out and call `seed_everything`.",
            )

    def _start(self, bookmark: LoaderState | None) -> Iterator[Item]:
        self.mention_extra_draws()
        lap = self._lap = EpochPlan(self, bookmark, self._unseen_start())
        batches = self._open(lap)  # torch draws the workers' seed here, before the sampler draws its order
        if bookmark is not None:
            lap.begin()
        return self._items(lap, batches)

    def _open(self, lap: EpochPlan) -> Iterator[Any]:
        self.shard.plan = lap.loads()
        return iter(self.loader)

    def _items(self, lap: EpochPlan, batches: Iterator[Any]) -> Iterator[Item]:
        while True:
            lap.begin()
            position = lap.position
            mine = lap.next_step()
            batch, count, indices = None, None if mine is None else 0, None
            if mine:
                batch = next(batches, _ENDED)
                if batch is _ENDED and lap.has_loads:  # the loader's workers ran ahead of what had been drawn
                    batches = self._open(lap)
                    batch = next(batches, _ENDED)
                self._require_sampler_in_use()
                batch, indices = None if batch is _ENDED else batch, mine[0]
                count = 0 if batch is None else self._count(indices, batch)
            agreed = self._agree(batch, count)
            if agreed is None:
                return
            yield Item(*agreed, indices, {**lap.origin, "position": position}, {**lap.origin, "position": position + 1})

    def _count(self, indices: Any, batch: Any) -> int:
        """A loader that does not batch passes each index to the data set, which may answer with any number of rows."""
        is_batch = isinstance(indices, Sized if self.loader._auto_collation else list)
        return len(indices) if is_batch else count_rows(batch)

    def _require_sampler_in_use(self) -> None:
        if self.shard.plan is not None and self.rule.kind != "own" and self.agreement.size > 1:
            raise ConfigurationError(
                f"{type(self.loader).__name__} does not take its indices from `sampler` or `batch_sampler`, so every "
                "rank would get all of its data. Wrap it in a plain iterable and pass shard_iterables=True, or shard "
                "it yourself and pass use_distributed_sampler=False."
            )
