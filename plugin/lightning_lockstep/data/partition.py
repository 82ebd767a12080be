"""Who gets which samples: pure arithmetic on what the user's sampler yields.

With batch sizes that differ by rank, the last batch is shared out in proportion, `drop_last` drops what does not fill
the joint batch, and a stand-in loads no more than its own batch size.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice, pairwise
from typing import Any, Literal

from lightning_lockstep.data.division import Division


def split(count: int, size: int, ranks_used: int) -> list[range]:
    """`count` consecutive positions as runs that differ by at most one, over the first `ranks_used` of `size` ranks."""
    base, extra = divmod(count, ranks_used)
    edges = [min(rank, ranks_used) * base + min(rank, extra) for rank in range(size + 1)]
    return [range(edges[rank], edges[rank + 1]) for rank in range(size)]


def ranks_to_use(count: int, size: int, most_per_rank: int) -> int:
    """All ranks, or fewer if that spares one a batch of a single sample, which BatchNorm and some metrics refuse."""
    fewer = max(1, count // 2)
    return fewer if fewer < size and math.ceil(count / fewer) <= most_per_rank else size


def split_in_proportion(count: int, sizes: Sequence[int]) -> list[range]:
    """`count` consecutive positions, at most the sum of `sizes`, as runs that are each at most their rank's size."""
    total = sum(sizes)
    edges = [-(-count * edge // total) for edge in accumulate(sizes, initial=0)]
    return [range(start, stop) for start, stop in pairwise(edges)]


def sizes_to_use(count: int, sizes: Sequence[int]) -> Sequence[int]:
    """As `ranks_to_use`, for unequal batch sizes: the smallest become 0 if that spares a rank a single sample."""
    kept = list(sizes)
    for rank in sorted(range(len(sizes)), key=lambda rank: (sizes[rank], -rank)):
        if all(len(run) != 1 for run in split_in_proportion(count, kept)):
            return kept
        kept[rank] = 0
        if sum(kept) < count:
            break
    return sizes


def ranks_in_proportion(counts: Iterable[int], size: int) -> int:
    """The most ranks among which several loaders' batches all divide evenly."""
    divisor = math.gcd(*counts)
    return max(ranks for ranks in range(1, size + 1) if divisor % ranks == 0)


@dataclass(frozen=True)
class BatchPlan:
    """Who has how many samples in one step, as one rank sees it.

    `counts` is the same on all ranks. `count` is this rank's, less any samples that its collate function dropped.
    `rows` is the size of the batch that it holds, with padding or borrowed samples.
    """

    counts: list[int]
    count: int
    rows: int
    is_ragged: bool  # The ranks' counts differ.
    is_padded: bool = False
    parts: tuple["BatchPlan", ...] = ()  # those that it was `joined` from
    # Who has which samples, if the batch is balanced. Otherwise each rank has the next run of them.
    division: Division | None = field(default=None, compare=False)
    indices: Any = field(default=None, compare=False)  # of this rank's samples in the data set, where they are known

    @classmethod
    def of(cls, counts: list[int], rank: int) -> "BatchPlan":
        """The plan of a rank that holds its own samples or, if it has none, the batch of the rank with the most."""
        return cls(counts, counts[rank], counts[rank] or max(counts), min(counts) != max(counts))

    @classmethod
    def even(cls, size: int) -> "BatchPlan":
        """For a batch whose samples are not known, so that all `size` ranks count alike."""
        return cls.of([1] * size, 0)

    @classmethod
    def joined(cls, plans: Sequence["BatchPlan"]) -> "BatchPlan":
        """The plan of a step that takes several batches. Its `rows` are those of the first."""
        if len(plans) == 1:
            return plans[0]
        return cls(
            [sum(column) for column in zip(*(plan.counts for plan in plans), strict=True)],
            sum(plan.count for plan in plans),
            plans[0].rows,
            any(plan.is_ragged for plan in plans),
            any(plan.is_padded for plan in plans),
            tuple(part for plan in plans for part in plan.parts or (plan,)),
        )

    @property
    def is_balanced(self) -> bool:
        return any(part.division is not None for part in self.parts or (self,))

    def without_padding(self, size: Any) -> Any:
        """For a size that the step has given. If that is the padded batch's, this rank's own takes its place."""
        return self.count if self.is_padded and isinstance(size, int | float) and size == self.rows else size

    def is_proportional_to(self, other: "BatchPlan") -> bool:
        """Whether each rank has the same fraction of the samples in both plans."""
        total, other_total = sum(self.counts), sum(other.counts)
        return all(a * other_total == b * total for a, b in zip(self.counts, other.counts, strict=True))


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
    # Each rank's batch size, where they differ.
    batch_sizes: tuple[int, ...] | None = None

    @property
    def batches_per_step(self) -> int:
        return self.size if self.kind == "whole" else 1

    def groups(self, batches: Iterable[Any]) -> Iterator[list[Any]]:
        source = iter(batches)
        if self.kind == "split":
            return (list(batch) for batch in source)
        return iter(lambda: list(islice(source, self.batches_per_step)), [])

    def steps(self, batches: int) -> int:
        return -(-batches // self.batches_per_step)

    def parts(self, group: Sequence[Any], ranks_used: int | None = None) -> list[list[Any]]:
        """For each rank, a list that holds its batch or is empty. By the rule "own", only this rank's is known."""
        if self.kind == "own":
            return [list(group) if rank == self.rank else [] for rank in range(self.size)]
        if self.kind == "whole":
            return [list(group[rank : rank + 1]) for rank in range(self.size)]
        return [[list(group[run.start : run.stop])] if run else [] for run in self.runs(len(group), ranks_used)]

    def runs(self, count: int, ranks_used: int | None = None) -> list[range]:
        """By the rule "split", each rank's positions in a group of `count` samples."""
        sizes = self.batch_sizes
        if sizes and ranks_used is None:
            return split_in_proportion(count, sizes_to_use(count, sizes) if self.most_per_rank else sizes)
        if sizes and ranks_used == self.size:
            return split_in_proportion(count, sizes)
        if ranks_used is None:
            ranks_used = ranks_to_use(count, self.size, self.most_per_rank) if self.most_per_rank else self.size
        return split(count, self.size, ranks_used)
