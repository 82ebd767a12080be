"""Sampler injection, in place of Lightning's, which pads, always shuffles, and ignores the user's generator."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from lightning_lockstep.adapters.namespaces import combine
from lightning_lockstep.adapters.streams import first_ranks_worker_init, stream_rule
from lightning_lockstep.adapters.trainer.combined_reader import CombinedReader
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.data import randomness
from lightning_lockstep.data.loaders import check_same_kinds, has_sampler, shard_loader, shard_of, stream_loader
from lightning_lockstep.data.partition import Rule
from lightning_lockstep.data.partitioned_stream import PartitionedStreamReader
from lightning_lockstep.data.readers import Reader
from lightning_lockstep.data.sampler_reader import SamplerReader
from lightning_lockstep.data.stream_reader import StreamReader
from lightning_lockstep.engine.records import Stage

log = logging.getLogger("lightning.pytorch.lockstep")


class Loaders:
    """Gives every loop a CombinedReader, and decides when the ranks share one random state.

    They share rank 0's while `setup()`, `configure_model()` and the dataloader hooks run, so that a `random_split`
    agrees. In between, each has its own, so that dropout and augmentation differ.
    """

    def __init__(
        self,
        context: Context,
        describe_transport: Callable[[], str],
        on_new_loader: Callable[[CombinedReader, bool], None],
    ) -> None:
        self._context, self._describe_transport = context, describe_transport
        self._device = context.agreement.world.device
        self._on_new_loader = on_new_loader
        self._announced = False
        self._first_epochs: dict[Stage, int] = {}
        self._states_were_equal = False
        self._partitions = context.trainer._accelerator_connector.use_distributed_sampler

    def patch(self) -> None:
        trainer, patches = self._context.trainer, self._context.patches
        patches.wrap(trainer._data_connector, "prepare_data", self._prepare_data)
        patches.set(trainer._data_connector, "_prepare_dataloader", self._prepare)
        for loop, stage in (
            (trainer.fit_loop, Stage.TRAINING),
            (trainer.fit_loop.epoch_loop.val_loop, Stage.VALIDATION),
            (trainer.validate_loop, Stage.VALIDATION),
            (trainer.test_loop, Stage.TEST),
            (trainer.predict_loop, Stage.PREDICTION),
        ):
            patches.wrap(loop._data_source, "dataloader", partial(self._request, stage))
            patches.defer(_make_plain, loop)
        # Lightning reads the loaders' lengths anew in these two, and keeps the loaders from the last epoch.
        epoch_loop = trainer.fit_loop.epoch_loop
        patches.wrap(epoch_loop, "on_run_start", partial(_measure_first, trainer.fit_loop))
        patches.wrap(epoch_loop.val_loop, "reset", partial(_measure_first, epoch_loop.val_loop))

    def diverge(self) -> None:
        randomness.diverge(self._context.agreement.rank, self._device)

    def rejoin(self) -> None:
        """At the end of the call: a script whose ranks drew the same numbers before it may count on that after it."""
        if self._states_were_equal:
            self._take_first_ranks_state()

    def _prepare_data(self, prepare: Callable[[], None]) -> None:
        prepare()  # on one rank only, so it may have advanced that rank's random state
        own = randomness.digest(randomness.capture(self._device)["torch"])
        self._states_were_equal = len(set(self._context.agreement.exchange("sharing the seed", own))) == 1
        self._take_first_ranks_state()

    def _take_first_ranks_state(self) -> None:
        state = self._context.agreement.broadcast_object("sharing the seed", randomness.capture(self._device))
        randomness.restore(state, self._device)

    @contextmanager
    def _one_random_state(self) -> Iterator[None]:
        own = randomness.capture(self._device)
        self._take_first_ranks_state()
        yield
        if self._context.agreement.rank:
            randomness.restore(own, self._device)

    def _request(self, stage: Stage, original: Callable[[], Any]) -> CombinedReader:
        training = stage is Stage.TRAINING
        with self._one_random_state():
            loaders = original()
        base = self._context.lightning.combined_loader.CombinedLoader
        if isinstance(loaders, base):
            iterables, mode = loaders.iterables, loaders._mode
        else:
            iterables, mode = loaders, "max_size_cycle" if training else "sequential"
        combined = combine(CombinedReader, base)(iterables, mode, self._context, partial(self._reader, stage))
        check_same_kinds(self._context.agreement, combined.flattened, stage)
        self._on_new_loader(combined, training)
        return combined

    def _prepare(self, loader: Any, shuffle: bool, mode: Any) -> Any:
        context = self._context
        if not has_sampler(loader):
            return stream_loader(loader, context.agreement, stream_rule(context.options, context.agreement))
        split, stage = context.options.split_batches, mode.dataloader_prefix or "train"
        return shard_loader(
            loader, context.agreement, context.notices, partition=self._partitions, split_batches=split, stage=stage
        )

    def _reader(self, stage: Stage, loader: Any) -> Reader:
        context, shard, training = self._context, shard_of(loader), stage is Stage.TRAINING
        padding = context.engine.collectives.padding(stage)
        epoch = context.trainer.current_epoch
        is_reloaded = self._first_epochs.setdefault(stage, epoch) < epoch
        reader: Reader
        rule = stream_rule(context.options, context.agreement) if shard is None else shard.rule
        if shard is not None:
            reader = SamplerReader(loader, shard, context.agreement, context.notices, padding, training)
        elif rule.kind == "own" or is_reloaded:
            # The ranks' copies of a reloaded stream cannot be compared, since only rank 0's has moved on.
            reader = StreamReader(loader, rule, context.agreement, context.notices, padding, self._partitions)
        else:
            init = first_ranks_worker_init(context.lightning, loader)
            reader = PartitionedStreamReader(loader, rule, context.agreement, context.notices, padding, init)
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


def _measure_first(loop: Any, original: Callable[..., None], *args: Any) -> None:
    for reader in loop._combined_loader.readers:
        if isinstance(reader, SamplerReader):
            reader.measure()
    original(*args)


def _make_plain(loop: Any) -> None:
    """The Trainer outlives the world, and may be pickled for the next call's ranks."""
    combined = loop._combined_loader
    if isinstance(combined, CombinedReader):
        combined.reset()
        loop._combined_loader, loop._data_fetcher = combined.plain(), None
