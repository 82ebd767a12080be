"""Cutting one early batch down to the sizes of the data's last, so that a ragged batch is tried without reading on."""

import math
from pathlib import Path
from typing import TypeGuard

from lightning_lockstep.adapters.trainer import verifying
from lightning_lockstep.data.readers import Item, Reader
from lightning_lockstep.data.sampler_reader import SamplerReader
from lightning_lockstep.data.shard import length_of
from lightning_lockstep.verification import batches

_EXCHANGE = "verify's ragged batch"


def cut_like_last_batch(step: verifying.NextStep, index: int, real_batches: float, folder: Path) -> None:
    """All ranks call this before batch `index` of a pass, of which the real run would take `real_batches`.

    The batch stays as it is if the real run has no ragged batch, or has had one by now.
    """
    loaded = [(reader, item) for reader, item in zip(step.readers, step.items, strict=True) if item is not None]
    if any(item.plan is None or item.plan.is_ragged for _, item in loaded):
        return
    ends = [reader.steps or math.inf for reader, _ in loaded if _may_end_ragged(reader)]
    if not ends or not index + 1 < min(ends) <= real_batches:
        return

    are_sizes_known = all(_has_known_sizes(reader) for reader, _ in loaded)
    for reader, item in loaded:
        assert item.plan is not None
        count = item.plan.count
        is_last_rank = reader.rule.rank == reader.rule.size - 1
        if are_sizes_known and isinstance(reader, SamplerReader):
            wanted = min(count, _real_count(reader, int(min(ends)) - 1))
        elif is_last_rank:
            # The real sizes are unknown, so the last rank keeps half of its samples. It keeps none if half would be a
            # single sample, which BatchNorm refuses, or if several loaders' halves could be out of proportion.
            wanted = count // 2 if count >= 4 and len(loaded) == 1 else 0
        else:
            wanted = count
        if 0 < wanted < count and not _shorten(reader, item, wanted, folder):
            wanted = 0 if is_last_rank else count
        verifying.share_out(reader, item, reader.agreement.exchange(_EXCHANGE, wanted))


def _has_known_sizes(reader: Reader) -> TypeGuard[SamplerReader]:
    return isinstance(reader, SamplerReader) and bool(reader.steps and reader.global_batch_size())


def _may_end_ragged(reader: Reader) -> bool:
    """All ranks call this. Where only reading to the end would tell, it is true unless the loader drops its last."""
    if _has_known_sizes(reader):
        return reader.global_batch_size(len(reader) - 1) != reader.global_batch_size()
    if not isinstance(reader, SamplerReader):
        return not getattr(batches.source_of(reader.loader), "drop_last", False)
    shard = reader.shard
    length = length_of(shard.source)
    if reader.rule.kind == "own":
        return len(set(reader.agreement.exchange(_EXCHANGE, (length, length_of(shard.sampler))))) > 1
    leaves_ranks_without = bool(length and length % reader.rule.batches_per_step)
    return leaves_ranks_without or not getattr(shard.source, "drop_last", False)


def _real_count(reader: SamplerReader, step: int) -> int:
    """The samples that this rank gets in that step of the real run."""
    rule = reader.rule
    ranks_used = reader.ranks_used(step) if reader.ranks_used else None
    joint_size = reader.global_batch_size(step % len(reader)) or 0
    return len(rule.runs(joint_size, rule.size if reader.padding.always else ranks_used)[rule.rank])


def _shorten(reader: Reader, item: Item, count: int, folder: Path) -> bool:
    """Collate the first `count` samples anew. Returns False for a ready-made batch, which slicing might break."""
    samples = batches.samples_of(item.batch, folder)
    if samples is None or item.plan is None or len(samples) != item.plan.count:
        return False
    with reader.streams.own():
        item.batch = batches.source_of(reader.loader).collate_fn(samples[:count])
    item.indices = item.indices[:count] if isinstance(item.indices, list) else None
    return True
