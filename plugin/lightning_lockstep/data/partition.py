"""Who gets which samples: pure arithmetic on what the user's sampler yields."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

from lightning_lockstep.comm.flat import share_of


def split(count: int, size: int, ranks_used: int) -> list[range]:
    """`count` consecutive positions as runs that differ by at most one, over the first `ranks_used` of `size` ranks."""
    base, extra = divmod(count, ranks_used)
    edges = [min(rank, ranks_used) * base + min(rank, extra) for rank in range(size + 1)]
    return [range(edges[rank], edges[rank + 1]) for rank in range(size)]


def ranks_to_use(count: int, size: int, most_per_rank: int) -> int:
    """All ranks, or fewer if that spares one a batch of a single sample, which BatchNorm and some metrics refuse."""
    fewer = max(1, count // 2)
    return fewer if fewer < size and math.ceil(count / fewer) <= most_per_rank else size


def ranks_in_proportion(counts: Iterable[int], size: int) -> int:
    """The most ranks among which several loaders' batches all divide evenly."""
    divisor = math.gcd(*counts)
    return max(ranks for ranks in range(1, size + 1) if divisor % ranks == 0)


@dataclass(frozen=True)
class Rule:
    """How a source's batches become steps. A *group* is what all ranks together work on in one step.

    "split": each batch is a group, cut into consecutive runs.
    "whole": a group is the next `size` batches, one for each rank.
    "own": each rank has a source of its own, and a group is its next batch.
    """

    kind: Literal["split", "whole", "own"]
    rank: int
    size: int
    # A rank's usual batch size, where that is known.
    most_per_rank: int | None = None

    def groups(self, batches: Iterable[Any]) -> Iterator[list[Any]]:
        # A batch sampler may fill the same list again.
        source = (batch.copy() if isinstance(batch, list) else batch for batch in batches)
        if self.kind == "split":
            return (list(batch) for batch in source)
        return iter(lambda: list(islice(source, self.size if self.kind == "whole" else 1)), [])

    def steps(self, batches: int) -> int:
        return share_of(batches, self.size, 0)[1] if self.kind == "whole" else batches

    def mine(self, group: Sequence[Any], ranks_used: int | None = None) -> list[Any]:
        """A list that holds this rank's batch, or is empty if the group has none for it."""
        if self.kind != "split":
            position = self.rank if self.kind == "whole" else 0
            return list(group[position : position + 1])
        if ranks_used is None:
            ranks_used = ranks_to_use(len(group), self.size, self.most_per_rank) if self.most_per_rank else self.size
        run = split(len(group), self.size, ranks_used)[self.rank]
        return [list(group[run.start : run.stop])] if run else []
