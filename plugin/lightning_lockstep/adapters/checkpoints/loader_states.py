"""Where each rank's loaders are, and what a rank that saves alone knows of the others'."""

from typing import Any, NamedTuple

from lightning_lockstep.adapters.checkpoints.entry import Bookmarks, RankLoaders
from lightning_lockstep.adapters.trainer.combined_reader import CombinedReader
from lightning_lockstep.data import randomness
from lightning_lockstep.data.loaders import Stream
from lightning_lockstep.data.readers import LoaderState, Reader
from lightning_lockstep.data.sampler_reader import SamplerReader
from lightning_lockstep.data.stateful_source import Place
from lightning_lockstep.data.stream_reader import StreamReader


def readers_of(loop: Any) -> list[Reader]:
    loader = loop._combined_loader
    return (loader._readers or []) if isinstance(loader, CombinedReader) else []


def describe_batches(reader: Reader) -> dict[str, Any]:
    """What must be the same for a number of steps to mean the same samples."""
    loader = reader.loader.source if isinstance(reader.loader, Stream) else reader.loader
    batch_size = getattr(reader.shard.source if isinstance(reader, SamplerReader) else loader, "batch_size", None)
    global_batch_size = reader.global_batch_size() if isinstance(reader, SamplerReader) else None
    return {
        "steps": reader.steps,
        "global_batch_size": global_batch_size,
        "batch_size": batch_size if global_batch_size is None and isinstance(batch_size, int) else None,
        "ranks": None if reader.rule.kind == "split" else reader.rule.size,
        "shards": reader.rule.size if reader.rule.kind == "own" else 1,
    }


def take_loaders(fit_loop: Any) -> RankLoaders:
    """This is quick enough for every step."""

    def generators(reader: Reader) -> tuple[list[Any], bool]:
        earlier = reader.random_state_before_read_ahead  # A batch that was read ahead will be loaded again.
        states = randomness.states_of(reader.generators) if earlier is None else earlier["generators"]
        return states, reader.has_run

    training = readers_of(fit_loop)
    return RankLoaders(
        train=list(map(generators, training)),
        validation=list(map(generators, readers_of(fit_loop.epoch_loop.val_loop))),
        streams=[reader.place if isinstance(reader, StreamReader) else None for reader in training],
    )


class SharedLoaders(NamedTuple):
    """One rank's loaders when the ranks last told each other: as a pass began or ended, or after a validation.

    In between, all ranks take the same number of steps. So a rank can bring the others' loaders up to its own.
    """

    loaders: RankLoaders
    bookmarks: Bookmarks | None

    def loaders_now(
        self, own_then: "SharedLoaders", own: RankLoaders, bookmarks: Bookmarks | None, per_step: list[int]
    ) -> RankLoaders:
        """`per_step` is the number of batches that a step takes from each stream."""
        # Generators that were equal on both ranks have stayed so, since every rank reads its sampler.
        are_equal = randomness.digest(self.loaders["train"]) == randomness.digest(own_then.loaders["train"])
        streams = list(self.loaders["streams"])
        for index, (then, now) in enumerate(zip(self.bookmarks or (), bookmarks or (), strict=False)):
            if then and now and then.get("start") and then["position"] != now["position"]:
                start = then["start"]
                reads = [*start["reads"], now["position"] * per_step[index]]
                streams[index] = Place(state=start["state"], batches=start["batches"], reads=reads)
        train = own["train"] if are_equal else self.loaders["train"]
        return RankLoaders(train=train, validation=self.loaders["validation"], streams=streams)

    def bookmarks_now(self, own: Bookmarks | None) -> Bookmarks | None:
        """A stream's own state has gone with its rank, so it is read again from the start of its pass."""
        if own is None:
            return None
        then = self.bookmarks or [None] * len(own)
        return [mine and _moved_to(theirs, mine) for theirs, mine in zip(then, own, strict=True)]


def _moved_to(theirs: LoaderState | None, own: LoaderState) -> LoaderState:
    if theirs is None or theirs["lap"] != own["lap"]:
        return borrowed(own)
    return {**theirs, **{name: own[name] for name in ("position", "samples", "is_regrouped")}, "loader": None}


def borrowed(bookmark: LoaderState) -> LoaderState:
    """Another rank's bookmark, without what holds only for the source that it has read."""
    return {**bookmark, "noted": None, "order": None, "loader": None, "start": None, "checksum": None}
