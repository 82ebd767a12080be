"""Putting a rank's training loaders back in their places, also when the batches or the ranks are not the same."""

from typing import Any, NamedTuple

from lightning_lockstep.adapters.checkpoints.entry import Bookmarks, Entry, LastBatch, RankEntry
from lightning_lockstep.adapters.checkpoints.loader_states import borrowed, describe_batches
from lightning_lockstep.adapters.trainer.combined_reader import CombinedReader, Fetched
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.data.readers import LoaderState, Reader
from lightning_lockstep.data.stateful_source import has_whole_state, is_stateful
from lightning_lockstep.data.stream_reader import StreamReader


class Resumed(NamedTuple):
    bookmarks: Bookmarks | None
    batches_done: int
    is_over: bool  # The epoch has no batches left.
    last_step: Fetched | None  # if it was loaded again


class LoaderResume:
    """All ranks make one together. They go by rank 0's loaders in judging what has changed."""

    def __init__(self, context: Context, saved: Entry, own: RankEntry, loader: CombinedReader) -> None:
        self._context = context
        self._own = own
        self._loader = loader
        self._then = saved["loaders"]
        self._is_borrowed = context.agreement.rank >= len(saved["ranks"])
        self._now = context.agreement.broadcast_object("resuming", list(map(describe_batches, loader.readers)))
        self.is_same = len(self._then) == len(self._now) and not any(map(_differ, self._then, self._now))

    def resume(self, fetcher: Any, last_batch: LastBatch | None, has_ended: bool) -> Resumed:
        """Have the fetcher go on with the next batch. With a `last_batch`, the one before that is loaded on the way."""
        loop = self._context.trainer.fit_loop.epoch_loop
        done = loop.batch_progress.current.processed
        is_over = has_ended or loop.batch_progress.is_last_batch or (self.is_same and loop._num_ready_batches_reached())
        bookmarks = self._own["bookmarks"] if is_over else self._adapted(self._own["bookmarks"])
        self._loader.on_hold = lambda: False

        last_step = None if last_batch is None else self._load_again(fetcher, last_batch)
        if last_step is not None and self.is_same:  # Loading it has brought the loaders to their places.
            self._loader.end_here(is_over)
            fetcher.fetched += done - 1
            return Resumed(bookmarks, done, is_over, last_step)
        if is_over:
            self.restore_streams(done)
        elif bookmarks is None:
            self._load_lightnings_states(done)
        self._loader.start_next_at(None if is_over else bookmarks, at_end=is_over)
        iter(fetcher)
        done = done if is_over else self._steps_done(done)
        fetcher.fetched += done
        return Resumed(bookmarks, done, is_over, last_step)

    def _load_again(self, fetcher: Any, last_batch: LastBatch) -> Fetched | None:
        before = self._adapted(last_batch["bookmarks"])
        if before is None or isinstance(fetcher, self._context.lightning.DataLoaderIterDataFetcher):
            return None
        self._loader.start_next_at(before, at_end=False)
        iter(fetcher)
        next(fetcher)
        return self._loader.take()

    def _adapted(self, bookmarks: Bookmarks | None) -> Bookmarks | None:
        """For the loaders as they are now. None if the epoch's order has to begin again."""
        if bookmarks is None:
            return None
        if self.is_same and not self._is_borrowed:
            return bookmarks
        if len(bookmarks) != len(self._now) or not all(
            map(self._can_regroup, bookmarks, self._loader.readers, self._then, self._now)
        ):
            self._tell(
                f"The checkpoint is from the middle of an epoch with other loaders ({_show(self._then)}; now "
                f"{_show(self._now)}), so the rest of this epoch may repeat or miss samples."
            )
            return None
        loaders = zip(bookmarks, self._loader.readers, self._then, self._now, strict=True)
        return [bookmark and self._adapt(bookmark, reader, then, now) for bookmark, reader, then, now in loaders]

    def _steps_done(self, saved_steps: int) -> int:
        """Call this once the loaders have resumed. Regrouped ones have found the step from which they end on time."""
        readers, total = self._loader.readers, self._context.trainer.num_training_batches
        if not any(reader.is_regrouped for reader in readers) or any(reader.steps is None for reader in readers):
            return saved_steps
        left = [max(0, len(reader) - reader.position) if reader.cycle == 0 else 0 for reader in readers]
        pick = min if self._loader._mode == "min_size" else max
        return int(min(total, max(0, pick(map(len, readers)) - pick(left))))

    def restore_streams(self, batches_done: int) -> None:
        """Where no pass resumes, still restore stateful streams, whose passes follow from earlier ones."""
        readers, places = self._loader.readers, self._own["streams"]
        is_resharded = any(map(_is_resharded, self._then, self._now))
        if places and len(places) == len(readers) and not is_resharded:
            for reader, place in zip(readers, places, strict=True):
                if isinstance(reader, StreamReader) and place is not None:
                    reader.go_to(place)
        else:
            self._load_lightnings_states(batches_done)

    def _load_lightnings_states(self, batches_done: int) -> None:
        """They are rank 0's, as under `ddp`. Some loaders, such as litdata's, can go on from one on other ranks."""
        stateful = [reader for reader in self._loader.readers if is_stateful(reader.loader)]
        for reader, state in zip(stateful, self._loader.held_states, strict=False):
            if isinstance(reader, StreamReader):  # A sampler's order is planned here, whatever its loader saved.
                reader.load(state, batches_done)

    def _can_regroup(self, bookmark: LoaderState | None, reader: Reader, then: Any, now: Any) -> bool:
        if bookmark is None or not _differ(then, now):
            return True
        if isinstance(reader, StreamReader) and _is_resharded(then, now) and has_whole_state(reader.loader):
            return False
        return bool(bookmark["samples"])  # Older formats did not always count them.

    def _adapt(self, bookmark: LoaderState, reader: Reader, then: Any, now: Any) -> LoaderState:
        if self._is_borrowed or _is_resharded(then, now):
            bookmark = borrowed(bookmark)
        if not _differ(then, now):
            return bookmark
        if _is_resharded(then, now):
            self._tell(
                f"You shard the training data yourself, and the checkpoint is from the middle of an epoch with "
                f"{_shards(then)} shards, where there are now {now['shards']}. Each shard skips its share of the "
                "samples that were done, so the rest of this epoch may repeat or miss some. Only the same number of "
                "ranks resumes such data exactly."
            )
        elif (
            isinstance(reader, StreamReader)
            and getattr(reader.loader, "num_workers", 0) > 1
            and then.get("batch_size") != now["batch_size"]
        ):
            self._tell(
                "The checkpoint is from the middle of an epoch with another batch size. A stream's workers take turns "
                "by the batch, so a few samples around its place may be repeated or missed."
            )
        return {**bookmark, "loader": None, "is_regrouped": True}

    def _tell(self, message: str) -> None:
        self._context.notices.once(("resume", message), message)


def _differ(then: dict[str, Any], now: dict[str, Any]) -> bool:
    """Older formats have fewer keys."""
    return any(now[name] != value for name, value in then.items())


def _is_resharded(then: dict[str, Any], now: dict[str, Any]) -> bool:
    return _differ(then, now) and _shards(then) != now["shards"]


def _shards(described: dict[str, Any]) -> int:
    return int(described.get("shards", described["ranks"] or 1))


def _show(loaders: list[dict[str, Any]]) -> str:
    parts = (", ".join(f"{k.replace('_', ' ')} {v}" for k, v in each.items() if v is not None) for each in loaders)
    return " and ".join(parts)
