"""Finding the loaders that nobody has sharded, so that every rank gets all of their batches."""

import hashlib
from typing import Any

from lightning_lockstep.comm import objects
from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.data.loaders import shard_of
from lightning_lockstep.data.partition import BatchPlan


class DuplicateLoaders:
    """Holds the numbers of the loaders whose batches so far were all the same on every rank.

    With `use_distributed_sampler=False` only their content tells them from shards that the user has made.
    """

    def __init__(self, agreement: Agreement) -> None:
        self._agreement = agreement
        self._is_duplicate: dict[int, bool] = {}

    def __contains__(self, number: int) -> bool:
        return self._is_duplicate.get(number, False)

    def compare(self, number: int, loader: Any, batch: Any, plan: BatchPlan) -> None:
        """All ranks call this for each step. It communicates only until it has found a difference."""
        shard = shard_of(loader)
        if shard is None or shard.rule.kind != "own" or shard.rule.size == 1 or shard.has_distributed_sampler:
            return
        if self._is_duplicate.get(number, True):
            digests = set(self._agreement.exchange(Phase.LOAD, (plan.count, _digest(batch, self._agreement.rank))))
            self._is_duplicate[number] = len(digests) == 1


def _digest(batch: Any, rank: int) -> bytes | int:
    try:
        return hashlib.blake2b(objects.pack(batch)).digest()
    except Exception:  # A batch that cannot be pickled counts as this rank's own.
        return rank
