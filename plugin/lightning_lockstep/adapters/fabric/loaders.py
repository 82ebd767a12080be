"""`setup_dataloaders`, in place of Fabric's own, whose sampler pads and shuffles in another order than one process."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from lightning.fabric.utilities import move_data_to_device
from torch.utils.data import DataLoader

from lightning_lockstep.adapters.fabric.draws import LoaderDraws
from lightning_lockstep.adapters.fabric.held_batches import Pass
from lightning_lockstep.adapters.namespaces import namespace_of
from lightning_lockstep.adapters.streams import first_ranks_worker_init, stream_rule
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
from lightning_lockstep.data.partition import Rule
from lightning_lockstep.data.partitioned_stream import PartitionedStreamReader
from lightning_lockstep.data.readers import Item, Padding, Ranks, Reader
from lightning_lockstep.data.sampler_reader import SamplerReader
from lightning_lockstep.data.stateful_source import is_stateful
from lightning_lockstep.data.stream_reader import StreamReader
from lightning_lockstep.data.walks import Walks
from lightning_lockstep.errors import ConfigurationError, LockstepError
from lightning_lockstep.timing.clock import Part

if TYPE_CHECKING:
    from lightning.fabric.wrappers import _FabricDataLoader

    from lightning_lockstep.adapters.fabric.run import FabricRun
else:
    _FabricDataLoader = object  # `combine` adds the real base class, from the package that the Fabric is of.


class ShardedLoader(_FabricDataLoader):
    """All ranks make one together. They must iterate together only over a stream, whose counts they exchange."""

    def __init__(self, run: "FabricRun", loader: DataLoader[Any], number: int, partition: bool, device: Any) -> None:
        agreement = run.engine.agreement
        options = run.options
        lightning = namespace_of(self)
        check_same_kinds(agreement, [loader], "setup_dataloaders")
        lightning.auto_add_worker_init_fn(loader, agreement.rank)
        lengths = run.engine.balancer.lengths_of(loader, f"loader {number} of setup_dataloaders")
        self._draws = draws = LoaderDraws(agreement, run.notices, number)
        if has_sampler(loader):
            split = options.split_batches
            walks = Walks(draws.draws_for, options.last_batch == "pad", run.notices)
            loader = self._sharded = shard_loader(
                loader, agreement, run.notices, lengths, walks, partition=partition, split_batches=split, stage="Fabric"
            )
            shard = shard_of(loader)
            assert shard is not None
            draws.is_needed = shard.rule.kind != "own"
            if shard.may_be_ragged:
                run.engine.collectives.expect_ragged_batches()
            if is_stateful(loader):
                vars(loader)["load_state_dict"] = _refuse_state
        else:
            self._sharded = stream_loader(
                loader, agreement, run.notices, stream_rule(loader, options, agreement, partition)
            )
        super().__init__(loader, device)
        self._run = run
        self._number = number
        self._partition = partition
        self._thread = threading.get_ident()
        self._lightning = lightning
        self._idle_readers: list[Reader] = []
        # Without `partition`, each rank evaluates on the loader by itself, so the user may leave that to one rank.
        self._may_be_read_alone = not (partition or options.shard_iterables or options.last_batch == "pad")

    def __len__(self) -> int:
        return len(self._sharded)

    def __iter__(self) -> Iterator[Any]:
        if self._may_be_read_alone and not torch.is_grad_enabled():
            return super().__iter__()
        return self._read()

    def _read(self) -> Iterator[Any]:
        """This is a generator, since only the first `next` shows which thread reads the loader.

        Any other thread than that of the user's loop, such as a prefetcher's, must leave the engine alone.
        """
        needs_no_exchange = shard_of(self._sharded) is not None or self._stream_rule().kind == "own"
        if threading.get_ident() == self._thread or not needs_no_exchange:
            yield from self._read_in_loop()
            return
        if self._run.options.balance_by is not None:
            self._run.notices.once("thread", "balance_by leaves a loader unbalanced while another thread reads it.")
        yield from super().__iter__()

    def _read_in_loop(self) -> Iterator[Any]:
        """One pass, which tells `Steps` where each batch begins and ends."""
        steps, engine = self._run.steps, self._run.engine
        self._run.require("A loader from `setup_dataloaders`")
        steps.end_batch()
        if (shard := shard_of(self._sharded)) is not None:
            self._num_iter_calls = self._draws.epoch_for(shard, self._num_iter_calls)
        self._lightning.set_sampler_epoch(self._dataloader, self._num_iter_calls)
        self._num_iter_calls += 1
        stage = Stage.TRAINING if torch.is_grad_enabled() else Stage.VALIDATION
        padding = engine.collectives.padding(stage)
        if shard is not None and shard.drops_repeats:
            engine.collectives.note_dropped_repeats(Stage.VALIDATION)
        engine.history.begin_pass(Stage.VALIDATION)  # Any pass may turn out to evaluate, even with gradients on.
        if stage is Stage.TRAINING:
            engine.history.begin_pass(stage)
        # A loop may evaluate on the very loader that it trains on, so each pass that is open has its own reader.
        reader = self._idle_readers.pop() if self._idle_readers else self._new_reader(padding)
        reader.padding = padding
        has_lengths = shard is not None and shard.lengths is not None
        reader.balancing = engine.balancer.for_stage(stage, has_lengths, self._run.models.modules, tries_first=True)
        this_pass = Pass(self._number, is_stream=not isinstance(reader, SamplerReader))
        is_exhausted = False
        is_nested = steps.held.is_reading
        if stage is Stage.VALIDATION:
            engine.clock.stop()
        elif not is_nested:
            engine.clock.start(Part.OTHER)  # What came between the epochs is no part of a step.
        try:
            items = self._items(reader)
            while True:
                # Another loader's batch may have begun the step, and with it the recording.
                with engine.losses.recorder.paused(), engine.clock.during(Part.DATA):
                    if (item := next(items, None)) is None:
                        break
                    plan = reader.make_ready(item)
                    batch = item.batch if self._device is None else move_data_to_device(item.batch, self._device)
                if steps.begin_batch(steps.held.add(this_pass, batch, plan, item.order_checksum)):
                    yield batch
                this_pass.is_past_first_batch = True
                steps.end_batch(this_pass)
            is_exhausted = True
            engine.history.return_to(Stage.TRAINING if this_pass.has_trained else Stage.VALIDATION)
            if this_pass.has_trained:
                steps.check_replicas("the end of an epoch")
        except GeneratorExit:
            # The loop has left the pass early. Python would only print an error raised here, and the next call raises
            # it anyway.
            with suppress(LockstepError):
                if self._thread == threading.get_ident() and not engine.agreement.world.failed:
                    steps.wake(this_pass)
                    if this_pass.has_trained and self._run.is_open:
                        steps.times.post()
            raise
        finally:
            steps.held.end_pass(this_pass, is_exhausted)
            if (is_exhausted and not this_pass.has_trained) or stage is Stage.VALIDATION:
                engine.clock.start(Part.OTHER)  # An evaluation is no part of a step either.
            if not steps.held.is_reading:
                steps.stop_recording()
            if not self._dataloader.persistent_workers:
                reader.close()
            self._idle_readers.append(reader)

    def _items(self, reader: Reader) -> Iterator[Item]:
        if isinstance(reader, SamplerReader):
            reader.shard.measure_if_changed(reader.agreement)
            reader.rule = reader.shard.rule
        elif reader.rule.kind != "own":
            return self._items_from_rank_zero(reader)
        return iter(reader)

    def _items_from_rank_zero(self, reader: Reader) -> Iterator[Item]:
        """The batches of a stream that only rank 0 reads.

        Starting the stream draws random numbers on rank 0 alone. Generators that were equal on all ranks take rank 0's
        new state, so that they stay equal as they would under ddp.
        """
        agreement = reader.agreement
        name = f"starting loader {self._number}"
        device = agreement.world.device
        digests = {kind: randomness.digest(state) for kind, state in randomness.capture(device).items()}
        everyone = agreement.exchange(name, digests)
        were_equal = [kind for kind in digests if all(theirs[kind] == digests[kind] for theirs in everyone)]
        items = iter(reader)
        item = next(items, None)
        own = randomness.capture(device)
        randomness.restore(own | agreement.broadcast_object(name, {kind: own[kind] for kind in were_equal}), device)
        while item is not None:
            yield item
            item = next(items, None)

    def _stream_rule(self) -> Rule:
        return stream_rule(self._sharded, self._run.options, self._run.engine.agreement, self._partition)

    def _new_reader(self, padding: Padding) -> Reader:
        loader = self._sharded
        agreement = self._run.engine.agreement
        ranks = Ranks(agreement, self._run.engine.random, self._run.notices)
        if (shard := shard_of(loader)) is not None:
            draws_for = partial(self._draws.draws_for, is_in_loop=True)
            return SamplerReader(loader, shard, ranks, padding, draws_for, training=False, sends_order=False)
        if (rule := self._stream_rule()).kind == "own" or keeps_iterator(loader):
            return StreamReader(loader, rule, ranks, padding, self._partition)
        init = first_ranks_worker_init(self._lightning, loader)
        return PartitionedStreamReader(loader, rule, ranks, padding, init)


def _refuse_state(state: object) -> NoReturn:
    raise ConfigurationError(
        "A loader with a sampler cannot load a state under Fabric, since its order comes from rank 0. Save the number "
        "of batches done instead, and skip them with `itertools.islice(loader, done, None)`."
    )
