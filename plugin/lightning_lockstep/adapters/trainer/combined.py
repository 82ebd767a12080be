"""The CombinedLoader that Lightning's loops iterate, with a feed in the place of each loader."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from lightning.pytorch.utilities.combined_loader import _SUPPORTED_MODES, CombinedLoader
from torch.utils._pytree import tree_unflatten

from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.data.partition import ranks_in_proportion
from lightning_lockstep.data.readers import Item, LoaderState, Reader
from lightning_lockstep.data.sampler_reader import SamplerReader


@dataclass
class Step:
    """Who has how many samples in one step. All ranks have the same `counts`."""

    counts: list[int]
    rank: int
    items: list[Item | None]

    @classmethod
    def of(cls, items: list[Item | None], rank: int, size: int) -> Self:
        present = [item.counts for item in items if item is not None]
        counts = present[0] if len(present) == 1 else [sum(each[r] for each in present) for r in range(size)]
        return cls(counts, rank, items)

    @property
    def count(self) -> int:
        return self.counts[self.rank]

    @property
    def is_ragged(self) -> bool:
        return any(item is not None and min(item.counts) != max(item.counts) for item in self.items)


class CombinedReader(CombinedLoader):
    """`flattened` and `iterables` stay real loaders, which users' hooks may iterate on one rank alone.

    Nothing starts until the first batch is asked for. Lightning calls `iter` before it has set the sampler's epoch,
    and sometimes before it has restored a checkpoint.
    """

    def __init__(self, iterables: Any, mode: Any, context: Context, make_feed: Callable[[Any], Reader]) -> None:
        super().__init__(iterables, mode)
        self.fetched: deque[Step] = deque()
        self.on_hold: Callable[[], bool] = lambda: False
        self.on_fetch: Callable[[Step], None] | None = None
        self.on_feeds: Callable[[], None] | None = None
        self.held_states: list[dict[str, Any]] = []
        self._context, self._make_feed = context, make_feed
        self._feeds: list[Reader] | None = None
        self._started = self._ended = False
        self._next_start: tuple[list[LoaderState | None] | None, bool] = (None, False)

    @property
    def feeds(self) -> list[Reader]:
        if self._feeds is None:
            self._feeds = [self._make_feed(loader) for loader in self.flattened]
            self._keep_in_proportion(self._feeds)
            if self.on_feeds is not None:
                self.on_feeds()
        return self._feeds

    def __iter__(self) -> Self:
        for feed in self.feeds:
            feed.lap = -1
        self._iterator = _SUPPORTED_MODES[self._mode]["iterator"](list(self.feeds), self._limits)
        (bookmarks, self._ended), self._next_start = self._next_start, (None, False)
        self._started = False
        self.fetched.clear()
        if bookmarks is not None:
            self._resume(bookmarks)
        return self

    def __next__(self) -> tuple[Any, int, int]:
        if self._ended or self.on_hold():
            raise StopIteration
        assert self._iterator is not None
        self.start()
        items, batch_idx, dataloader_idx = next(self._iterator)
        agreement = self._context.agreement
        step = Step.of([items] if self._mode == "sequential" else items, agreement.rank, agreement.size)
        self.fetched.append(step)
        if len(step.items) > 1:
            self._check_proportions(step)
        if self.on_fetch is not None:
            self.on_fetch(step)
        batches = [item and item.batch for item in step.items]
        batch = batches[0] if self._mode == "sequential" else tree_unflatten(batches, self._spec)
        return batch, batch_idx, dataloader_idx

    def start(self) -> None:
        """All ranks call this, to do what `iter` has put off."""
        if self._iterator is not None and not (self._started or self._ended or self.on_hold()):
            self._prepare()
            iter(self._iterator)

    def take(self, fetcher: Any) -> list[Step]:
        """The steps that the loop has received since the last call, without any that its fetcher read ahead."""
        return [self.fetched.popleft() for _ in range(len(self.fetched) - len(getattr(fetcher, "batches", ())))]

    def start_next_at(self, bookmarks: list[LoaderState | None] | None, at_end: bool) -> None:
        """Have the next `iter` yield nothing, or go on from bookmarks. A loader that had ended has None for one."""
        self._next_start = (bookmarks, at_end)

    def _resume(self, bookmarks: list[LoaderState | None]) -> None:
        self._prepare()
        assert self._iterator is not None
        for feed, bookmark in zip(self.feeds, bookmarks, strict=True):
            if bookmark is not None:
                feed.resume(bookmark)
        iter(self._iterator)
        for index, bookmark in enumerate(bookmarks):
            if bookmark is None:
                self._iterator.iterators[index] = iter(())
            elif bookmark["lap"] > 0:
                self._iterator._consumed[index] = True  # type: ignore[attr-defined]

    def reset(self) -> None:
        super().reset()
        for feed in self._feeds or ():
            feed.close()
        self.fetched.clear()

    def plain(self) -> CombinedLoader:
        """For after the call: the user's own loaders, with nothing of this rank or its world in them."""
        loaders = [getattr(loader, "__dict__", {}).get("_unsharded", loader) for loader in self.flattened]
        plain = CombinedLoader(tree_unflatten(loaders, self._spec), self._mode)
        plain.limits = self.limits
        return plain

    def _load_state_dicts(self, states: list[dict[str, Any]]) -> None:
        # These are rank 0's. Whether they are wanted depends on where the run resumes.
        if self.on_hold():
            self.held_states = states
        else:
            super()._load_state_dicts(states)

    def _prepare(self) -> None:
        self._started = True
        trainer = self._context.trainer
        for index, feed in enumerate(self.feeds):
            feed.epoch = trainer.fit_loop.epoch_progress.current.processed
            limits = self._limits and (self._limits[index : index + 1] if self._mode == "sequential" else self._limits)
            most = max(limits) if limits else float("inf")
            feed.most_steps = None if most == float("inf") else int(most)

    def _keep_in_proportion(self, feeds: list[Reader]) -> None:
        """One weight a rank is right only if the rank has the same share of each loader's batch.

        So a ragged step goes to as many ranks as divide all its batches, which may be one. An accelerator may not
        have the memory for that.
        """
        size = self._context.agreement.size
        sampled = [f for f in feeds if isinstance(f, SamplerReader) and f.steps and f.global_batch_size()]
        if self._mode == "sequential" or len(feeds) < 2 or len(sampled) < len(feeds):
            return
        if self._context.agreement.world.device.type != "cpu":
            return
        if any(feed.shard.batches.batch_size % size for feed in sampled):  # type: ignore[attr-defined]
            return

        def sizes(step: int) -> Iterator[int]:
            for feed in sampled:
                if step < len(feed) or self._mode == "max_size_cycle":
                    yield feed.global_batch_size(step % len(feed)) or 0

        for feed in sampled:
            feed.ranks_used = lambda step: ranks_in_proportion(sizes(step), size)

    def _check_proportions(self, step: Step) -> None:
        total = sum(step.counts)
        for item in step.items:
            if item and any(
                c * total != whole * sum(item.counts) for c, whole in zip(item.counts, step.counts, strict=True)
            ):
                self._context.notices.once(
                    "proportions",
                    "In a step that combines several loaders, the ranks' shares differ by loader, so its gradient is "
                    "not exactly one process's. A rank that has nothing from one loader is padded with another rank's "
                    "batch. drop_last=True on each loader avoids this.",
                )
