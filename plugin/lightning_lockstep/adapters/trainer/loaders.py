"""Sampler injection, in place of Lightning's, which pads, always shuffles, and ignores the user's generator."""

import logging
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler
from typing_extensions import override

from lightning_lockstep.adapters.namespaces import combine
from lightning_lockstep.adapters.patches import Subclass
from lightning_lockstep.adapters.streams import first_ranks_worker_init, stream_rule
from lightning_lockstep.adapters.trainer.combined_reader import CombinedReader
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.unbalanced_retry import needs_unbalanced_first_batch
from lightning_lockstep.collectives.batch import Stage
from lightning_lockstep.data import randomness
from lightning_lockstep.data.loaders import (
    check_same_kinds,
    has_sampler,
    keeps_iterator,
    shard_loader,
    shard_of,
    stream_loader,
)
from lightning_lockstep.data.order import Draws, seeded
from lightning_lockstep.data.partition import Rule
from lightning_lockstep.data.partitioned_stream import PartitionedStreamReader
from lightning_lockstep.data.readers import Ranks, Reader
from lightning_lockstep.data.sampler_reader import SamplerReader
from lightning_lockstep.data.stream_reader import StreamReader
from lightning_lockstep.data.walks import Walks

if TYPE_CHECKING:
    from lightning.pytorch.trainer.connectors.data_connector import _DataConnector, _DataLoaderSource

    from lightning_lockstep.adapters.trainer.run import TrainerRun
else:
    _DataConnector = _DataLoaderSource = object

log = logging.getLogger("lightning.pytorch.lockstep")


class DataConnector(Subclass, _DataConnector):
    @override
    def attach(self, run: "TrainerRun") -> None:
        self._run = run

    @override
    def prepare_data(self) -> None:
        super().prepare_data()  # on one rank only, so it may have advanced that rank's generators
        self._run.engine.random.split()

    @override
    def _prepare_dataloader(self, dataloader: Any, shuffle: bool, mode: Any) -> Any:
        return self._run.loaders.shard(dataloader, mode.dataloader_prefix or "train")


class LoaderSource(Subclass, _DataLoaderSource):
    """Where one loop gets its loaders from."""

    @override
    def attach(self, loaders: "Loaders", stage: Stage) -> None:
        self._loaders = loaders
        self._stage = stage

    @override
    def dataloader(self) -> Any:
        return self._loaders.request(self._stage, super().dataloader)


class Loaders:
    """Gives every loop a CombinedReader in the place of its loaders."""

    def __init__(
        self,
        context: Context,
        describe_transport: Callable[[], str],
        call_hook: Callable[[Stage, Callable[[], Any]], Any],
        on_new_loader: Callable[[CombinedReader, bool], None],
    ) -> None:
        self._context = context
        self._describe_transport = describe_transport
        self._call_hook = call_hook
        self._on_new_loader = on_new_loader
        self._ranks = Ranks(context.agreement, context.engine.random, context.notices)
        self._thread = threading.get_ident()
        self._announced = False
        # Of the loaders from the latest hook, which Lightning brings to `shard` one by one.
        self._requested = 0
        self._prepared = 0
        self._first_epochs: dict[Stage, int] = {}
        self._partitions = context.trainer._accelerator_connector.use_distributed_sampler

    def serve(self, loop: Any, stage: Stage) -> None:
        self._context.patches.subclass(loop._data_source, LoaderSource, self, stage)
        self._context.patches.defer(_make_plain, loop)

    def measure(self, loop: Any) -> None:
        """All ranks call this before a pass. Lightning keeps the loaders, and reads their lengths anew."""
        for reader in loop._combined_loader.readers:
            if isinstance(reader, SamplerReader):
                reader.measure()

    def request(self, stage: Stage, hook: Callable[[], Any]) -> CombinedReader:
        training = stage is Stage.TRAINING
        self._ranks.streams.agree()  # so that a `random_split` in the hook is the same on all ranks
        loaders = self._call_hook(stage, hook)
        base = self._context.lightning.combined_loader.CombinedLoader
        if isinstance(loaders, base):
            iterables, mode = loaders.iterables, loaders._mode
        else:
            iterables, mode = loaders, "max_size_cycle" if training else "sequential"
        combined = combine(CombinedReader, base)(iterables, mode, self._context, partial(self._reader, stage))
        check_same_kinds(self._context.agreement, combined.flattened, stage)
        self._requested = len(combined.flattened)
        self._prepared = 0
        self._on_new_loader(combined, training)
        return combined

    def shard(self, loader: Any, stage: str) -> Any:
        context = self._context
        number = f" {self._prepared}" if self._requested > 1 else ""
        self._prepared += 1
        lengths = context.engine.balancer.lengths_of(loader, f"{stage} loader{number}")
        if not has_sampler(loader):
            return stream_loader(loader, context.agreement, context.notices, self._stream_rule(loader))
        walks = Walks(self._draws_for_walk, context.options.last_batch == "pad", context.notices)
        agreement, split = context.agreement, context.options.split_batches
        sharded = shard_loader(
            loader,
            agreement,
            context.notices,
            lengths,
            walks,
            partition=self._partitions,
            split_batches=split,
            stage=stage,
        )
        if (shard := shard_of(sharded)) is not None and shard.may_be_ragged:
            context.engine.collectives.expect_ragged_batches()
        return sharded

    def _stream_rule(self, loader: Any) -> Rule:
        return stream_rule(loader, self._context.options, self._context.agreement, self._partitions)

    def _draws_for(self, sampler: Any) -> Draws:
        """Samplers draw from the common stream, also if a step reads them. Another thread cannot swap the streams."""
        return Draws(
            sampler, lambda: self._ranks.streams.common() if threading.get_ident() == self._thread else nullcontext()
        )

    def _draws_for_walk(self, sampler: Any) -> Draws:
        """Some ranks may have drawn since the last exchange, if only to peek. So a plain shuffle starts from there."""
        generator = self._ranks.streams.agreed_generator()
        if generator is None or type(sampler) is not RandomSampler or sampler.generator is not None:
            return self._draws_for(sampler)
        with self._draws_for(sampler).reading():
            randomness.draw_loader_seed()  # as the sampler would have
        randomness.draw_loader_seed(generator)  # The loader draws before its sampler does.
        return Draws(seeded(sampler, randomness.draw_loader_seed(generator)))

    def _reader(self, stage: Stage, loader: Any) -> Reader:
        context, shard, training = self._context, shard_of(loader), stage is Stage.TRAINING
        padding = context.engine.collectives.padding(stage)
        epoch = context.trainer.current_epoch
        is_reloaded = self._first_epochs.setdefault(stage, epoch) < epoch
        reader: Reader
        rule = self._stream_rule(loader) if shard is None else shard.rule
        if shard is not None:
            reader = SamplerReader(
                loader, shard, self._ranks, padding, self._draws_for, training=training, sends_order=True
            )
            if shard.drops_repeats and not training:
                context.engine.collectives.note_dropped_repeats(stage)
            tries_first = context.options.balance_by is not None and needs_unbalanced_first_batch(context, stage)
            has_lengths = shard.lengths is not None
            reader.balancing = context.engine.balancer.for_stage(
                stage, has_lengths, lambda: [context.module], tries_first
            )
        elif rule.kind == "own" or is_reloaded or keeps_iterator(loader):
            # The ranks' copies cannot be compared if only rank 0's has moved on, or if reading them uses them up.
            expects_shards = self._partitions and stage in (Stage.TRAINING, Stage.PREDICTION)
            reader = StreamReader(loader, rule, self._ranks, padding, expects_shards)
        else:
            init = first_ranks_worker_init(context.lightning, loader)
            reader = PartitionedStreamReader(loader, rule, self._ranks, padding, init)
        if context.options.split_batches and rule.kind != "split" and rule.size > 1:
            context.notices.once(
                "split_batches",
                f"split_batches=True cannot split this loader's batches, so the global batch is {rule.size} of them. "
                "It needs a DataLoader that batches, with no DistributedSampler. A stream needs shard_iterables=True.",
            )
        if training and self._announced and context.trainer.reload_dataloaders_every_n_epochs and _shuffles(reader):
            context.notices.once(
                "reloading",
                "A reloaded training loader is started once an epoch, as by a plain `for` loop. One Lightning process "
                "starts it twice, which draws another seed, so from now on it would shuffle differently. For the same "
                "order in both, use a sampler that seeds itself from the epoch.",
            )
        if not self._announced and (training or context.trainer.state.fn != "fit"):
            self._announce(getattr(loader if shard is None else shard.source, "batch_size", None), rule)
        return reader

    def _announce(self, batch_size: int | None, rule: Rule) -> None:
        self._announced = True
        if not isinstance(batch_size, int):
            batch = "one of the loader's batches" if rule.kind == "split" else f"{rule.size} of the loader's batches"
        elif rule.kind == "split" and self._context.options.split_batches:
            batch = f"{batch_size} (split among the ranks)"
        elif rule.batch_sizes:
            batch = f"{sum(rule.batch_sizes)} ({' + '.join(map(str, rule.batch_sizes))} by rank)"
        else:
            batch = f"{batch_size * rule.size} ({batch_size} a rank)"
        if rule.rank == 0:
            ranks = f"{rule.size} rank{'s' * (rule.size > 1)}"
            log.info("Lockstep: %s, transport %s, global batch size %s.", ranks, self._describe_transport(), batch)


def _shuffles(reader: Reader) -> bool:
    sampler = reader.shard.sampler if isinstance(reader, SamplerReader) else None
    return isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)


def _make_plain(loop: Any) -> None:
    """The Trainer outlives the world, and may be pickled for the next call's ranks."""
    combined = loop._combined_loader
    if isinstance(combined, CombinedReader):
        combined.reset()
        loop._combined_loader = combined.plain()
        loop._data_fetcher = None
