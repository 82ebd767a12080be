"""Noticing a logged mean whose `batch_size` does not follow the number of samples."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass
class BatchSizes:
    """The weights that one rank has logged one name with, against the samples that it had.

    A weight that never varies may be a constant, or the true token count of packed batches. Nothing here can tell
    which, so the ranks' values are weighted as asked and the user is told.
    """

    only_size: int | None
    counts: set[int] = field(default_factory=set)
    met_ragged_batch: bool = False

    def note(self, size: int, count: int, is_ragged: bool) -> None:
        if size != self.only_size:
            self.only_size = None
        self.counts.add(count)
        self.met_ragged_batch |= is_ragged


def constant_size(everyone: Sequence[BatchSizes]) -> int | None:
    """The weight that all ranks gave all batches, if that made unequal parts of a ragged batch count alike."""
    sizes, counts = {rank.only_size for rank in everyone}, {count for rank in everyone for count in rank.counts}
    matters = len(counts) > 1 and any(rank.met_ragged_batch for rank in everyone)
    return sizes.pop() if len(sizes) == 1 and matters else None
