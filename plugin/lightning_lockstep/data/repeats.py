"""The samples with which the user's own DistributedSampler pads, so that all ranks have as many.

It appends the first samples of its order to the end, and then deals that out in turns. So a rank's last sample is a
repeat if its place in the order is beyond the data set's length.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import BatchSampler, Dataset, DistributedSampler


def ends_in_repeat(source: Any) -> bool:
    """Whether the last index from this batch sampler or sampler is known to be a repeat."""
    sampler: Any = source.sampler if type(source) is BatchSampler else source
    if not (pads(sampler) and _deals_as_torchs(sampler)):
        return False
    if source is not sampler and source.drop_last and sampler.num_samples % source.batch_size:
        return False
    return bool(sampler.rank + (sampler.num_samples - 1) * sampler.num_replicas >= len(sampler.dataset))


def has_hidden_repeats(source: Any) -> bool:
    """Whether a DistributedSampler pads, but a subclass or a batch sampler may put the repeats anywhere."""
    sampler = getattr(source, "sampler", source)
    is_plainly_batched = source is sampler or type(source) is BatchSampler
    return pads(sampler) and not (is_plainly_batched and _deals_as_torchs(sampler))


def distributed_samplers_in(loader: Any, depth: int = 4) -> Iterator[Any]:
    """Those of a loader, also where it or its batch sampler has been wrapped, as to prefetch or to make it endless."""
    if isinstance(loader, DistributedSampler):
        yield loader
    elif depth and isinstance(loader, Iterable) and not isinstance(loader, Dataset):
        for inner in getattr(loader, "__dict__", {}).values():
            yield from distributed_samplers_in(inner, depth - 1)


def pads(sampler: Any) -> bool:
    if not isinstance(sampler, DistributedSampler) or not {"dataset", "total_size"} <= vars(sampler).keys():
        return False
    return 0 < sampler.total_size - len(sampler.dataset) < sampler.num_replicas  # type: ignore[arg-type]


def _deals_as_torchs(sampler: Any) -> bool:
    """Lightning's wrapper looks up the indices that torch's class has dealt out."""
    method = type(sampler).__iter__
    is_lightnings = method.__qualname__ == "DistributedSamplerWrapper.__iter__" and "lightning" in method.__module__
    return method is DistributedSampler.__iter__ or is_lightnings
