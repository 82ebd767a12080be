"""This rank's part of a loader's batches, and the samplers through which a DataLoader and its user see it."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.data import randomness
from lightning_lockstep.data.balancing import LoaderLengths
from lightning_lockstep.data.batching import Batching, are_shards, check_batches
from lightning_lockstep.data.partition import Rule
from lightning_lockstep.data.repeats import ends_in_repeat
from lightning_lockstep.data.walks import Walks


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def longest(lengths: list[int | None]) -> int | None:
    return None if None in lengths else max(length or 0 for length in lengths)


class Shard:
    """`source` is the user's batch sampler, or the sampler of a loader that does not batch.

    A reader sets `planned_loads` before it starts the loader, which takes them and leaves None. Anyone else who
    iterates over the loader finds None, and gets one of the `walks`.
    """

    # `measure` sets these, alike on all ranks. `rule` makes steps of `batches`, and `samples` is the sampler's length.
    batches: Iterable[Any]
    rule: Rule
    everyone: list[Batching]
    steps: int | None
    samples: int | None
    _as_measured: Batching  # what this rank last told the others of its loader

    def __init__(
        self,
        loader: DataLoader[Any],
        lengths: LoaderLengths | None,
        walks: Walks,
        *,
        partition: bool,
        split_batches: bool,
        stage: str,
    ) -> None:
        self.lengths = lengths
        self.walks = walks
        self.source: Any = loader._index_sampler
        self._dataset = loader.dataset
        self.is_batched = loader._auto_collation
        self.planned_loads: Iterator[Any] | None = None
        self._has_batch_size = loader.batch_size is not None
        self._partition = partition
        self._split_batches = split_batches
        self._stage = stage

    @property
    def sampler(self) -> Any:
        """The user's sampler of single indices. A batch sampler may have none."""
        return getattr(self.source, "sampler", None) if self.is_batched else self.source

    @property
    def has_distributed_sampler(self) -> bool:
        samplers = (self.source, getattr(self.source, "sampler", None))
        return any(isinstance(sampler, DistributedSampler) for sampler in samplers)

    @property
    def is_regular(self) -> bool:
        """Whether `batches` only cuts the sampler's order into runs of one size."""
        return type(self.batches) is BatchSampler

    @property
    def may_be_ragged(self) -> bool:
        """Whether the ranks may come to have different numbers of samples."""
        if self.rule.kind == "own":
            return any(each.ends_in_repeat or each.samples != self.samples for each in self.everyone)
        batches = self.batches
        if self.rule.kind != "split" or type(batches) is not BatchSampler or self.rule.batch_sizes:
            return True
        if self.samples is None:
            return True
        counts = (batches.batch_size, self.samples % batches.batch_size)  # of a full global batch, and of the last
        return any(len(set(map(len, self.rule.runs(count)))) > 1 for count in counts if count)

    @property
    def drops_repeats(self) -> bool:
        return any(each.ends_in_repeat for each in self.everyone)

    def repeats_in(self, step: int) -> list[bool]:
        """For each rank with a sampler of its own, whether this step ends in a sample that another rank has had."""
        return [each.ends_in_repeat and step + 1 == each.batches for each in self.everyone]

    def own_sizes(self, start: int, steps: int) -> list[list[int]] | None:
        """By step and rank, the sizes of the batches of the ranks' own samplers, if their lengths tell."""
        if self.steps is None or not all(each.is_regular for each in self.everyone):
            return None
        return [[each.size_of(step) for each in self.everyone] for step in range(start, min(start + steps, self.steps))]

    def measure_if_changed(self, agreement: Agreement) -> None:
        """For a loop that one rank may run alone. All ranks must have changed their loaders, or none."""
        now = self._describe()
        before = self._as_measured
        # The sampler's generator moves on with every pass, which is no change of the loader.
        if now._replace(generator_checksum=before.generator_checksum) != before:
            self.measure(agreement)

    def measure(self, agreement: Agreement) -> None:
        """All ranks call this before each epoch. Nothing else calls the user's `__len__`, which may communicate."""
        self._as_measured = self._describe()
        everyone = agreement.exchange("measuring a loader", self._as_measured)
        if are_shards(everyone):
            everyone = [each._replace(keeps_own=True) for each in everyone]
        self.everyone = everyone
        check_batches(everyone, self._split_batches, self._stage)
        if self.lengths is not None:
            self.lengths.check(everyone)
        self._choose_rule(agreement.rank, agreement.size)

    def _choose_rule(self, rank: int, size: int) -> None:
        first = self.everyone[0]
        sizes = tuple(each.batch_size or 0 for each in self.everyone)
        sizes_differ = len(set(sizes)) > 1
        self.batches = self.source
        self.samples = first.samples
        if first.keeps_own:
            self.rule = Rule("own", rank, size)
            self.steps = longest([each.batches for each in self.everyone])
        elif sizes_differ or (self._has_batch_size and type(self.source) is BatchSampler):
            # The global batches are made anew from the sampler's indices, and each is then cut among the ranks.
            joint_size = sizes[0] if self._split_batches else sum(sizes)
            self.batches = BatchSampler(self.sampler, joint_size, first.drop_last)
            self.steps = self.samples and (self.samples + (0 if first.drop_last else joint_size - 1)) // joint_size
            # With a single step, a rank that sat it out would reach its epoch-end hooks with nothing at all.
            most_per_rank = None if self.steps == 1 else -(-joint_size // size)
            self.rule = Rule("split", rank, size, most_per_rank, sizes if sizes_differ else None)
        else:
            self.rule = Rule("split" if self._split_batches and self.is_batched else "whole", rank, size)
            self.steps = first.batches and self.rule.steps(first.batches)

    def loads(self, stands_in: bool = True) -> Iterator[Any]:
        """This rank's batches of indices, or its indices if the loader does not batch."""
        loads = self.planned_loads
        self.planned_loads = None
        if loads is None:
            generators_differ = len({each.generator_checksum for each in self.everyone}) > 1
            loads = self.walks.walk(self.batches, self.rule, generators_differ, stands_in)
        yield from loads

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "planned_loads": None, "_dataset": None, "walks": Walks()}

    def _describe(self) -> Batching:
        source = self.source
        ranks = (getattr(each, name, None) for each in (source, self.sampler) for name in ("rank", "_rank"))
        sampler_rank = next((rank for rank in ranks if isinstance(rank, int)), None)
        samples = length_of(self.sampler) if self.is_batched else None
        batch_size = getattr(source, "batch_size", None) if self.is_batched else None
        is_regular = self.is_batched and (self._has_batch_size or type(source) is BatchSampler)
        generator = getattr(self.sampler, "generator", None)
        generator_checksum = randomness.digest(generator.get_state()) if isinstance(generator, torch.Generator) else 0
        return Batching(
            keeps_own=self.has_distributed_sampler or not self._partition,
            is_regular=is_regular,
            batch_size=batch_size if isinstance(batch_size, int) else None,
            drop_last=getattr(source, "drop_last", False) is True,
            samples=samples,
            batches=length_of(source),
            sampler_rank=sampler_rank,
            data_length=None if sampler_rank is None else length_of(self._dataset),
            lengths_checksum=0 if self.lengths is None else self.lengths.refresh(),
            ends_in_repeat=ends_in_repeat(source),
            generator_checksum=generator_checksum,
        )


class ShardView:
    """Takes the place of one of the user's samplers, whose attributes it reads and writes as its own.

    The attributes in `own` are the exception: they belong to the view, and hide the sampler's.
    """

    _sampler: Any
    _shard: Shard
    _own: dict[str, Any]

    def __init__(self, sampler: Any, shard: Shard, /, **own: Any) -> None:
        vars(self).update(_sampler=sampler, _shard=shard, _own=own)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_own" not in vars(self):
            raise AttributeError(name)
        return self._own[name] if name in self._own else getattr(self._sampler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._own or not hasattr(self._sampler, "__dict__"):
            self._own[name] = value
        else:
            setattr(self._sampler, name, value)

    def __iter__(self) -> Iterator[Any]:
        return self._shard.loads()

    def __len__(self) -> int:
        return self._known(self._shard.steps)

    def _known(self, length: int | None) -> int:
        if length is None:
            raise TypeError(f"{type(self._sampler).__name__} has no length")
        return length


class RankSampler(ShardView, DistributedSampler[Any]):
    """This rank's indices, with the attributes of the DistributedSampler that `ddp` puts in the sampler's place.

    As there, the length is rounded up, so that whatever is derived from it is the same on all ranks.
    """

    def __init__(self, shard: Shard, dataset: Any) -> None:
        sampler = shard.sampler
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        usual = {"dataset": dataset, "epoch": 0, "seed": seed, "shuffle": isinstance(sampler, RandomSampler)}
        usual.update(drop_last=False, rank=shard.rule.rank, num_replicas=shard.rule.size)
        super().__init__(sampler, shard, **{name: value for name, value in usual.items() if not hasattr(sampler, name)})

    def __getattr__(self, name: str) -> Any:
        is_a_length = name in ("num_samples", "total_size")
        if is_a_length and (type(self._sampler) is RandomSampler or not hasattr(self._sampler, name)):
            return len(self) * (self._shard.rule.size if name == "total_size" else 1)
        return super().__getattr__(name)

    def set_epoch(self, epoch: int, *args: Any, **kwargs: Any) -> None:
        if "epoch" in self._own:
            self.epoch = epoch
        if callable(set_epoch := getattr(self._sampler, "set_epoch", None)):
            set_epoch(epoch, *args, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        if self._shard.planned_loads is not None and self._shard.lengths is not None:
            raise self._shard.lengths.refusal("its class reads `sampler` and makes batches of one size by itself")
        if self._shard.is_batched:
            return chain.from_iterable(self._shard.loads(stands_in=False))
        return self._shard.loads()

    def __len__(self) -> int:
        shard, rule = self._shard, self._shard.rule
        if not shard.is_batched:
            return super().__len__()
        sizes = rule.batch_sizes or (1,) * rule.size
        return -(-self._known(shard.samples) * sizes[rule.rank] // sum(sizes))
