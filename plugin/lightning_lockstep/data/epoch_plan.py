"""One pass over a sampler: its order, which rank 0 sends out in blocks, partitioned step by step."""

from collections import deque
from collections.abc import Iterator
from itertools import chain, cycle, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.data import randomness
from lightning_lockstep.data.division import Division
from lightning_lockstep.data.order import Order
from lightning_lockstep.data.readers import LoaderState

if TYPE_CHECKING:
    from lightning_lockstep.data.sampler_reader import SamplerReader

_STEPS_AHEAD = 256
_SPARES = 16


class _Seeded:
    """Indices that seed the worker which unpickles them.

    A batch's augmentation then depends on its place in the run, and not on what its worker did before. So it differs
    by rank even if the loader has its own generator, and a resumed run repeats it without loading the skipped batches.
    """

    def __init__(self, seed: int, indices: Any) -> None:
        self._seed = seed
        self._indices = indices

    def __iter__(self) -> Iterator[Any]:
        return iter(self._indices)

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (self._seed, self._indices)


def _seed_worker(seed: int, indices: Any) -> Any:
    randomness.seed_host(seed)
    return indices


class PlannedStep(NamedTuple):
    """One step's indices for this rank. `own` and `load` are lists of one batch, or empty.

    `own` is the rank's part of the step. `load` is what its loader gets: that part, padded or not, or another rank's.
    `spares` are further batches to load if the collate function drops every sample of that one. A balanced step has
    a `division`, and the `plain` step that it takes the place of.
    """

    counts: list[int]
    own: list[Any]
    load: list[Any]
    spares: list[Any]
    number: int
    division: Division | None = None
    plain: "PlannedStep | None" = None


class EpochPlan:
    """All ranks make one together, and ask it for the same steps."""

    def __init__(
        self, reader: "SamplerReader", state: LoaderState | None, rewind: randomness.RandomState | None
    ) -> None:
        self._reader = reader
        self._rule = reader.rule
        self._state = state
        self._rewind = state["random"] if state else rewind
        self.position: int = state["position"] if state else 0
        self.origin: LoaderState = {}
        self._order = Order(reader, state)
        # Each group with its number, and by the rule "own" the sizes of all ranks' batches.
        self._unpartitioned: deque[tuple[int, tuple[list[Any], Any]]] = deque()
        self._steps: deque[PlannedStep] = deque()
        self._own_batches: list[Any] = []
        self._loads: deque[Any] = deque()
        self._drawn = 0
        self._exhausted = False
        self._seed = 0
        self._steps_ahead = _STEPS_AHEAD + reader.loader.num_workers * (reader.loader.prefetch_factor or 0)
        self._balancing = reader.balancing if reader.shard.lengths is not None and self._rule.size > 1 else None
        self._least_samples = self._balancing.least_samples() if self._balancing else 1
        self._trial_step = self.position if self._balancing and self._balancing.tries_first else None

    @property
    def has_loads(self) -> bool:
        return bool(self._loads)

    def loads(self) -> Iterator[Any]:
        """For the loader, which reads ahead: the indices of the batches that this rank loads."""
        self.begin()
        while self._loads or self._unpartitioned:
            if self._loads:
                yield self._loads.popleft()
            else:
                self._partition_next()

    def begin(self) -> None:
        if self.origin:
            return
        reader = self._reader
        with reader.streams.common():
            reader.restore(self._rewind)
            self.origin = {"lap": reader.cycle, "random": reader.capture()}
            if reader.seeds_workers:
                self._seed = randomness.digest(self.origin["random"], reader.epoch, reader.cycle, self._rule.rank)
            self._top_up()
        self.origin.update(self._order.notes)

    def next_step(self) -> PlannedStep | None:
        self._top_up()
        self.position += 1
        if self._unpartitioned and not self._steps:
            self._partition_next()
        return self._steps.popleft() if self._steps else None

    def unbalance_from(self, step: PlannedStep) -> PlannedStep:
        """Plan this step and the later ones plainly. Returns its plain form, whose load the loader gets next."""
        assert step.plain is not None
        self._steps = deque(later.plain or later for later in self._steps)
        self._loads = deque(chain.from_iterable(map(self._loads_of, [step.plain, *self._steps])))
        return step.plain

    def _top_up(self) -> None:
        most = self._reader.most_steps
        while not self._exhausted and (ahead := len(self._steps) + len(self._unpartitioned)) < self._steps_ahead:
            if most is not None and self._drawn >= most and ahead:
                return
            groups, self._exhausted = self._order.next_block()
            if self._rule.kind == "own":
                steps = self._with_everyones_sizes(groups)
            else:
                groups, self._exhausted = self._reader.agreement.broadcast_object(Phase.LOAD, (groups, self._exhausted))
                steps = [(group, None) for group in groups]
            self._unpartitioned.extend(islice(enumerate(steps, self._drawn), max(0, self.position - self._drawn), None))
            self._drawn += len(steps)

    def _with_everyones_sizes(self, groups: list[list[Any]]) -> list[tuple[list[Any], Any]]:
        """Each rank has drawn a block from a sampler of its own. They go on until all have ended."""
        own_sizes = np.array([self._reader.size_of(group[0]) for group in groups], np.int32)
        everyone = self._reader.agreement.exchange(Phase.LOAD, (own_sizes, self._exhausted))
        length = max(len(sizes) for sizes, _ in everyone)
        self._exhausted = all(ended for _, ended in everyone)
        self._own_batches = [group[0] for group in groups[:_SPARES]] or self._own_batches
        table = np.stack([np.pad(sizes, (0, length - len(sizes))) for sizes, _ in everyone], axis=1)
        return [(groups[step] if step < len(groups) else [], table[step]) for step in range(length)]

    def _partition_next(self) -> None:
        reader, rule = self._reader, self._rule
        number, (group, sizes) = self._unpartitioned.popleft()
        ranks_used = reader.ranks_used(reader.cycle * len(reader) + number) if reader.ranks_used else None
        parts = rule.parts(group, rule.size if reader.padding.always else ranks_used)
        counts = [sum(map(reader.size_of, part)) for part in parts] if sizes is None else sizes.tolist()
        own, most = parts[rule.rank] if counts[rule.rank] else [], max(counts)
        load = own
        if reader.counts_ahead and most and not own:
            load = self._cut_to_own_size(parts[counts.index(most)])
        elif reader.counts_ahead and own and counts[rule.rank] < most and reader.padding.is_wanted():
            load = [list(islice(cycle(own[0]), most))]
        spares = self._own_batches if rule.kind == "own" else self._spares(parts, own)
        step = self._balanced(PlannedStep(counts, own, load, spares, number), parts)
        self._steps.append(step)
        self._loads.extend(self._loads_of(step))

    def _balanced(self, plain: PlannedStep, parts: list[list[Any]]) -> PlannedStep:
        """Ranks may plan a step before or after an obstacle is known, so the reader asks again when it is due."""
        balancing, lengths, rule = self._balancing, self._reader.shard.lengths, self._rule
        if balancing is None or lengths is None or plain.number == self._trial_step or self._reader.is_held_back():
            return plain
        samples = [index for part in parts for batch in part for index in batch]
        division = balancing.divide(lengths.of(samples), plain.counts, self._least_samples) if samples else None
        if division is None:
            return plain
        counts = division.counts(rule.size)
        # A rank without samples stands in on the last batch, whose samples are the shortest.
        lender = max(rank for rank, count in enumerate(counts) if count)
        load = [[samples[place] for place in division.places(rule.rank if counts[rule.rank] else lender)]]
        spares = [part[0] for part in parts if part]
        return PlannedStep(counts, load if counts[rule.rank] else [], load, spares, plain.number, division, plain)

    def _loads_of(self, step: PlannedStep) -> list[Any]:
        seeds_workers = self._reader.seeds_workers
        return [_Seeded(self._seed + step.number, batch) if seeds_workers else batch for batch in step.load]

    def _spares(self, parts: list[list[Any]], own: list[Any]) -> list[Any]:
        return self._cut_to_own_size([part[0] for part in parts if part and part is not own])

    def _cut_to_own_size(self, borrowed: list[Any]) -> list[Any]:
        """A rank with a smaller batch size may not have the memory for another rank's batches."""
        sizes = self._rule.batch_sizes
        if sizes is None or self._reader.padding.is_wanted():
            return borrowed
        return [batch[: sizes[self._rule.rank]] for batch in borrowed]
