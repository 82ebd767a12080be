"""Reading a sampler's order for one pass, on one rank and with no communication of our own."""

import json
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_lockstep.data.readers import LoaderState

if TYPE_CHECKING:
    from lightning_lockstep.data.sampler_reader import SamplerReader

_STEPS_PER_BLOCK = 1024
_INDICES_PER_DRAW = 1 << 22
_INDICES_IN_CHECKPOINT = 1 << 20
# These have drawn all their random numbers by the time that they yield their first index.
_SETTLED_AT_START = (SequentialSampler, DistributedSampler, SubsetRandomSampler, WeightedRandomSampler)


class Order:
    """Hands out a sampler's groups in blocks of equal length on all ranks.

    A sampler that may draw random numbers as it goes is read to its end at once, unless it is endless or vast, so that
    its order does not depend on what the model draws. Its indices become groups only block by block.

    Every rank reads its sampler, also where only rank 0's order counts. That may make collectives, and it keeps the
    common random stream equal.
    """

    def __init__(self, reader: "SamplerReader", saved: LoaderState | None) -> None:
        self._reader = reader
        self._rule = reader.rule
        self._saved = saved or {}
        self._is_used = self._rule.kind == "own" or self._rule.rank == 0  # Otherwise rank 0's order replaces it.
        batches = reader.shard.batches
        self._regular = batches if type(batches) is BatchSampler else None
        self._source: Iterator[Any] | None = None
        self._groups: Iterator[list[Any]] = iter(())
        self._drawn = 0
        self._taken = 0
        self._exhausted = False
        # What a checkpoint keeps of this order.
        self.notes: LoaderState = {}

    def next_block(self) -> tuple[list[list[Any]], bool]:
        """The next groups, and whether they are the last."""
        if self._taken == self._drawn and not self._exhausted:
            with self._reader.streams.common():
                self._draw()
        groups = list(islice(self._groups, _STEPS_PER_BLOCK))
        self._taken += len(groups)
        return groups, self._exhausted and self._taken == self._drawn

    def _items(self) -> Iterator[Any]:
        """Single indices where the batches can be made later, and otherwise batches."""
        batches = self._reader.shard.batches
        if self._regular is not None:
            return iter(self._regular.sampler)
        return (batch.copy() if isinstance(batch, list) else batch for batch in batches)  # it may fill one list again

    def _draw(self) -> None:
        if self._source is None:
            self._source = self._items()
        steps, most, start = self._reader.steps, self._reader.most_steps, self._drawn
        stop = start + (_STEPS_PER_BLOCK if steps is None or self._is_settled_at_start else _INDICES_PER_DRAW)
        # A loop that stops early leaves the sampler unfinished, and finishing it can advance its generator.
        if most is not None and start < most and (steps is None or most < steps):
            stop = min(stop, most)
        items: list[Any] = []
        indices = 0
        while self._drawn < stop and not self._exhausted:
            into_block = (self._drawn - start) % _STEPS_PER_BLOCK
            if indices >= _INDICES_PER_DRAW and not into_block:
                break
            part = self._read(min(_STEPS_PER_BLOCK - into_block, stop - self._drawn))
            items += part
            indices += len(part) if self._regular is not None else sum(map(self._reader.size_of, part))
        self._groups = self._grouped(items)
        if start == 0 and items and self._is_used:
            self._remember(items, self._exhausted and indices <= _INDICES_IN_CHECKPOINT)

    def _read(self, steps: int) -> list[Any]:
        assert self._source is not None
        regular = self._regular
        per_step = self._rule.batches_per_step * (1 if regular is None else regular.batch_size)
        items = list(islice(self._source, steps * per_step))
        self._exhausted = len(items) < steps * per_step
        if regular is not None and regular.drop_last:
            del items[len(items) - len(items) % regular.batch_size :]
        self._drawn += -(-len(items) // per_step)
        return items

    def _grouped(self, items: list[Any]) -> Iterator[list[Any]]:
        regular = self._regular
        return self._rule.groups(items if regular is None else BatchSampler(items, regular.batch_size, False))

    @property
    def _is_settled_at_start(self) -> bool:
        sampler: Any = self._reader.shard.batches if self._regular is None else self._regular.sampler
        return type(sampler) in _SETTLED_AT_START or (type(sampler) is RandomSampler and sampler.generator is None)

    def _remember(self, items: list[Any], is_small: bool) -> None:
        """Note the order for checkpoints, or on resuming compare it with the one that was noted.

        Torch's samplers repeat from their random state. Any other may not, so its order is stored too.
        """
        saved, source = self._saved, self._reader.shard.source
        self.notes["checksum"] = zlib.crc32(repr(list(islice(self._grouped(items), 2))).encode())
        if saved.get("checksum") not in (None, self.notes["checksum"]):
            stored = saved.get("order")
            self._reader.notices.once(
                "sampler",
                "The sampler gave another order than before the checkpoint, so it depends on more than its random "
                + ("state. This epoch ends in the saved order" if stored else "state. This epoch may repeat samples")
                + ", and later ones can differ from an unbroken run's.",
            )
            if stored:
                self.notes.update(checksum=saved["checksum"], order=stored)
                groups = json.loads(stored)
                self._groups = iter(groups)
                self._drawn = len(groups)
                self._exhausted = True
                return
        samplers = (source, getattr(source, "sampler", source))
        if is_small and not all(type(sampler).__module__.startswith("torch.") for sampler in samplers):
            try:
                self.notes["order"] = json.dumps(list(self._grouped(items)), default=lambda value: value.tolist())
            except AttributeError:
                self.notes["order"] = None  # indices of the user's own type: only the checksum is kept
