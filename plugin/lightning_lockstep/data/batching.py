"""How each rank's loader makes its batches, and whether the ranks' ways can be joined into one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_lockstep.errors import ReplicaMismatchError
from lightning_lockstep.job.notices import Notices

_OWN_SHARDS = "pass use_distributed_sampler=False if you shard the data yourself"


class Batching(NamedTuple):
    """One rank's loader. It `is_regular` if it cuts its sampler's order into runs of `batch_size`.

    `samples` and `batches` are the lengths of its sampler and its batch sampler, and `sampler_rank` is the rank that
    either of them keeps as an attribute. A rank `keeps_own` if it loads what its own sampler yields, and not a part of
    rank 0's order.
    """

    keeps_own: bool
    is_regular: bool
    batch_size: int | None
    drop_last: bool
    samples: int | None
    batches: int | None
    sampler_rank: int | None
    data_length: int | None = None  # that of the data set, if the sampler has a rank
    lengths_checksum: int = 0  # of the lengths that `balance_by` has found
    ends_in_repeat: bool = False  # Its last batch ends in a sample with which a DistributedSampler pads.
    generator_checksum: int = 0  # of the state of its sampler's `generator`

    def size_of(self, step: int) -> int:
        """Of a regular loader's batch in this step, or 0 after its last."""
        assert self.batch_size is not None and self.samples is not None and self.batches is not None
        return min(self.batch_size, self.samples - step * self.batch_size) if step < self.batches else 0


def difference(values: Sequence[Any]) -> str | None:
    """For a message, rank 0's value and the first one that differs from it. None if all are equal."""
    rank = next((rank for rank, value in enumerate(values) if value != values[0]), None)
    return None if rank is None else f"{values[0]} on rank 0 and {values[rank]} on rank {rank}"


def are_shards(everyone: Sequence[Batching]) -> bool:
    """Whether each rank's sampler has a rank of its own, and is not known to have all samples."""
    if len({each.sampler_rank for each in everyone} - {None}) < max(2, len(everyone)):
        return False
    return not any(each.samples and each.data_length and each.samples >= each.data_length for each in everyone)


def check_batches(everyone: Sequence[Batching], split_batches: bool, stage: str) -> None:
    """Raise unless the ranks keep their own samplers, or their batch sizes add up to one joint batch."""
    if found := difference(["one" if each.keeps_own else "none" for each in everyone]):
        raise ReplicaMismatchError(
            f"Only some ranks' {stage} loaders have a DistributedSampler ({found}). Give it to all ranks or to none."
        )
    if everyone[0].keeps_own:
        return
    if found := difference([each.drop_last for each in everyone]):
        raise ReplicaMismatchError(
            f"The {stage} loader's drop_last is {found}, and the ranks share one last batch. Give all the same value."
        )
    found = difference([each.batch_size for each in everyone])
    if found and split_batches:
        raise ReplicaMismatchError(
            f"The {stage} loader's batch size is {found}, but with split_batches=True it is the size of the one global "
            "batch. Give all ranks the same, or pass split_batches=False to have their batch sizes added up."
        )
    if found and not all(each.is_regular for each in everyone):
        raise ReplicaMismatchError(
            f"The {stage} loader's batch size is {found}, but a batch sampler's batches are dealt out whole, as rank 0 "
            f"makes them. Give all ranks the same, or pass `sampler` and `batch_size` to the DataLoader, or "
            f"{_OWN_SHARDS}."
        )


def check_samplers(everyone: Sequence[Batching], stage: str, notices: Notices) -> None:
    """For a sampler that is partitioned: raise or warn if rank 0's does not seem to stand for the others'."""
    if found := difference([each.samples for each in everyone]):
        raise ReplicaMismatchError(
            f"The {stage} sampler's length is {found}, and only rank 0's is dealt out. Give every rank the same "
            f"sampler, or {_OWN_SHARDS}."
        )
    if difference([each.sampler_rank for each in everyone]):
        notices.once(
            "sampler with a rank",
            f"The {stage} sampler has a `rank`, but each rank's is as long as the data set. So only rank 0's is dealt "
            "out, and the others' are not used. Pass use_distributed_sampler=False to keep each rank's.",
        )
    elif not everyone[0].is_regular and (found := difference([each.batches for each in everyone])):
        notices.once(
            "batch samplers differ",
            f"The {stage} batch sampler's length is {found}. Rank 0's batches are dealt out, and the others' are not "
            f"used. Give every rank the same batch sampler, or {_OWN_SHARDS}.",
        )
