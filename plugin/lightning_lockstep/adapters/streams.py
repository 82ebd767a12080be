"""How the strategy's options apply to a loader without a sampler."""

from functools import partial
from typing import Any

from lightning_lockstep.adapters.namespaces import Namespace
from lightning_lockstep.adapters.options import Options
from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.data.loaders import keeps_iterator
from lightning_lockstep.data.partition import Rule
from lightning_lockstep.data.repeats import distributed_samplers_in


def stream_rule(loader: Any, options: Options, agreement: Agreement, partitions: bool) -> Rule:
    """Whether each rank reads a stream of its own, or one stream's batches are dealt out to the ranks.

    `partitions` is Lightning's `use_distributed_sampler`.
    """
    deals_out = options.shard_iterables
    if keeps_iterator(loader):  # It is too late to give it a sampler, so its batches are dealt out instead.
        deals_out = partitions and next(distributed_samplers_in(loader), None) is None
    if not deals_out or agreement.size == 1:
        return Rule("own", agreement.rank, agreement.size)
    return Rule("split" if options.split_batches else "whole", agreement.rank, agreement.size)


def first_ranks_worker_init(lightning: Namespace, loader: Any) -> Any:
    """The `worker_init_fn` that this loader has on rank 0.

    After `seed_everything(workers=True)`, Lightning gives a loader a function that seeds its workers by rank.
    """
    init: Any = getattr(loader, "worker_init_fn", None)
    is_lightnings = isinstance(init, partial) and init.func is lightning.pl_worker_init_function
    return partial(init, rank=0) if is_lightnings else init
