"""One pass over a sampler: its order, partitioned step by step for the loop and for the loader, which reads ahead."""

import threading
from collections import deque
from collections.abc import Hashable, Iterator
from itertools import chain, cycle, islice
from typing import TYPE_CHECKING, Any, NamedTuple

from lightning_lockstep.comm.records import Fields, Parts
from lightning_lockstep.data import randomness
from lightning_lockstep.data.division import Division
from lightning_lockstep.data.indices import checksum_of
from lightning_lockstep.data.order import Order
from lightning_lockstep.data.order_notes import OrderNotes, noted_groups
from lightning_lockstep.data.readers import LoaderState
from lightning_lockstep.data.shared_order import OrderedStep, SharedOrder

if TYPE_CHECKING:
    from lightning_lockstep.data.sampler_reader import SamplerReader

_STEPS_PER_BLOCK = 1024  # Rank 0 sends the order of so many steps at once.
_STEPS_AHEAD = 256  # Unless the sampler is lazy, the order is known so much further than the loader's workers need.
_SPARES = 16  # A rank with a sampler of its own keeps so many of its first batches as spares.
_INDICES_COMPARED = 64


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
    a `division`, and the `plain` step that it takes the place of. Where a rank with a sampler of its own has no indices
    at all, the step `lends` it another rank's batch.
    """

    counts: list[int]
    own: list[Any]
    load: list[Any]
    spares: list[Any]
    number: int
    division: Division | None = None
    plain: "PlannedStep | None" = None
    lends: bool = False
    order_checksum: int | None = None  # of the global batch, where each rank has drawn that for itself


class EpochPlan:
    """All ranks make one together, and ask it for the same steps. Only `loads` may be read by another thread.

    A lazy sampler is read as late as in one process, which is as far ahead as the loader's workers need.

    A step waits in `_unpartitioned` until the loop or the loader needs it. It then goes to `_steps` for the loop, and
    its indices go to `_loads` for the loader. `origin` is what a checkpoint needs to begin this pass again, and is
    empty until `begin`. The sampler starts from the RNG state `rewind` or that in `state`, if there is one.
    """

    _order: SharedOrder

    def __init__(
        self, reader: "SamplerReader", state: LoaderState | None, rewind: randomness.RandomState | None
    ) -> None:
        self._reader = reader
        self._rule = reader.rule
        self._state = state or {}
        self._rewind = state["random"] if state else rewind
        self.position: int = state["position"] if state else 0
        self.origin: LoaderState = {}
        self._lock = threading.RLock()
        self._unpartitioned: deque[OrderedStep] = deque()
        self._steps: deque[PlannedStep] = deque()
        self._own_batches: list[Any] = []
        self._loads: deque[Any] = deque()
        self._seed = 0
        self._is_lazy = False
        self._steps_ahead = reader.loader.num_workers * (reader.loader.prefetch_factor or 0)
        self._balancing = reader.balancing if reader.shard.lengths is not None and self._rule.size > 1 else None
        self._least_samples = reader.balancing.least_samples() if reader.balancing else 1
        self._trial_step: int | None = None  # the step that is left unbalanced for `Balancing.tries_first`

    @property
    def has_loads(self) -> bool:
        return bool(self._loads)

    @property
    def needs_next_step(self) -> bool:
        """Whether `next_step` would read a lazy sampler, and so need an exchange."""
        return self._is_lazy and self._needs_more_order(self.position + 1)

    def loads(self) -> Iterator[Any]:
        """For the loader: the indices of the batches that this rank loads, as far as they are known."""
        self.begin()
        loads = self._loads
        while True:
            with self._lock:
                while loads is self._loads and self._unpartitioned and not loads:
                    self._partition_next()
                if loads is not self._loads or not loads:
                    return
                load = loads.popleft()
            yield load

    def begin(self) -> None:
        """Start the sampler, unless that has been done."""
        with self._lock:
            if self.origin:
                return
            reader = self._reader
            with reader.streams.common():
                reader.restore(self._rewind)
                notes = self._new_notes()
                self.origin = {"lap": reader.cycle, "random": reader.capture(), "noted": notes and notes.noted}
                if reader.seeds_workers:
                    self._seed = randomness.digest(self.origin["random"], reader.epoch, reader.cycle, self._rule.rank)
                order = self._order_from_position(notes)
                self._order = SharedOrder(reader, order, drawn=self.position)
                self._trial_step = self.position if self._balancing and self._balancing.tries_first() else None
                self._is_lazy = order.is_lazy and reader.can_wait_for_sampler
                if not self._is_lazy:
                    self._steps_ahead += _STEPS_AHEAD
                self._read_for(self.position)

    def next_step(self) -> PlannedStep | None:
        with self._lock:
            self._read_for(self.position + 1)
            self.position += 1
            if self._unpartitioned and not self._steps:
                self._partition_next()
            return self._steps.popleft() if self._steps else None

    def outgoing(self, name: Hashable) -> Fields:
        return self._order.outgoing(name)

    def incoming(self, name: Hashable, parts: Parts) -> None:
        self._add(self._order.incoming(name, parts))

    def unbalance_from(self, step: PlannedStep) -> PlannedStep:
        """Plan this step and the later ones plainly. Returns its plain form, whose load the loader gets next."""
        assert step.plain is not None
        with self._lock:
            self._steps = deque(later.plain or later for later in self._steps)
            self._loads = deque(chain.from_iterable(map(self._loads_of, [step.plain, *self._steps])))
        return step.plain

    def close(self) -> None:
        """End `loads` for a loader that is still reading them."""
        self._loads = deque()

    def _order_from_position(self, notes: OrderNotes | None) -> Order:
        """The sampler's order, less what the pass had before it was resumed."""
        reader = self._reader
        shard = reader.shard
        done = reader.samples_done if reader.is_regrouped else None
        order = Order(
            shard.batches, self._rule, reader.draws_for, notes, is_batched=shard.is_batched, samples_done=done
        )
        if done is None:
            order.skip(self.position)
        elif reader.steps is not None:
            samples = shard.everyone[self._rule.rank].samples
            self.position = reader.renumber(order.steps_left(None if samples is None else max(0, samples - done)))
        return order

    def _new_notes(self) -> OrderNotes | None:
        reader = self._reader
        if not reader.sends_order:
            return None
        saved = self._state.get("noted")
        if groups := self._state.get("order"):
            # Formats 1 and 2 stored whole groups. A group holds batches unless it is split, and a regular sampler's
            # units lie one level further down, in those batches. Only regular, split batches can have been regrouped.
            holds_batches = self._rule.kind != "split"
            depth = 1 if reader.is_regrouped else int(holds_batches) + int(reader.shard.is_regular)
            saved = noted_groups(groups, depth)
        is_used = self._rule.kind == "own" or self._rule.rank == 0
        return OrderNotes(saved, is_used, reader.notices)

    def _needs_more_order(self, steps: int) -> bool:
        """Whether more of the order must be known before the loop can have had so many steps."""
        most = self._reader.most_steps
        wanted = steps + self._steps_ahead
        if most is not None:
            wanted = min(wanted, max(most, steps))
        return not self._order.is_exhausted and self._order.drawn < wanted

    def _read_for(self, steps: int) -> None:
        while self._needs_more_order(steps):
            drawn = self._order.drawn
            most = self._reader.most_steps
            length = self._reader.steps
            # A resumed run's blocks end where the unbroken run's do, so both finish the sampler at the same step.
            count = _STEPS_PER_BLOCK - drawn % _STEPS_PER_BLOCK
            if self._is_lazy:
                count = min(steps + self._steps_ahead - drawn, _STEPS_PER_BLOCK)
            # A loop that stops early leaves the sampler unfinished, and finishing it can advance its generator.
            if most is not None and drawn < most and (length is None or most < length):
                count = min(count, most - drawn)
            self._add(self._order.read(count))

    def _add(self, steps: list[OrderedStep]) -> None:
        self._unpartitioned.extend(steps)
        if self._rule.kind == "own":
            self._own_batches += [batch for step in steps[: _SPARES - len(self._own_batches)] for batch in step.group]

    def _partition_next(self) -> None:
        reader, rule = self._reader, self._rule
        number, group, sizes = self._unpartitioned.popleft()
        ranks_used = reader.ranks_used(reader.cycle * len(reader) + number) if reader.ranks_used else None
        parts = rule.parts(group, rule.size if reader.padding.always else ranks_used)
        if sizes is None:
            counts = [sum(map(reader.size_of, part)) for part in parts]
        else:
            counts = self._without_repeats(sizes, number)
        count = counts[rule.rank]
        own = parts[rule.rank] if count else []
        drops_repeat = sizes is not None and count < sizes[rule.rank]
        if drops_repeat and count:
            own = [group[0][:count]]
        if not reader.counts_ahead:
            load = own
        elif own:
            load = self._padded_if_wanted(own, count, max(counts))
        elif drops_repeat:  # The repeat was this rank's only sample, so it stands in on that.
            load = group
        else:  # It stands in on the fullest rank's batch.
            load = self._cut_to_own_size(parts[counts.index(max(counts))]) if any(counts) else []

        spares = self._own_batches if rule.kind == "own" else self._spares(parts, own)
        step = PlannedStep(counts, own, load, spares, number, lends=sizes is not None and 0 in sizes)
        if not reader.sends_order and rule.kind != "own":
            step = step._replace(order_checksum=checksum_of(group[:_INDICES_COMPARED]))
        step = self._balanced(step, parts)
        self._steps.append(step)
        self._loads.extend(self._loads_of(step))

    def _padded_if_wanted(self, own: list[Any], count: int, most: int) -> list[Any]:
        if count < most and self._reader.padding.is_wanted():
            return [list(islice(cycle(own[0]), most))]
        return own

    def _without_repeats(self, sizes: list[int], number: int) -> list[int]:
        """The ranks' counts, less the samples with which a DistributedSampler pads its last batch."""
        repeats = self._reader.shard.repeats_in(number)
        counts = [max(0, size - repeat) for size, repeat in zip(sizes, repeats, strict=True)]
        if any(0 < count < min(size, self._least_samples) for count, size in zip(counts, sizes, strict=True)):
            self._reader.notices.once(
                "repeats kept",
                "Your DistributedSampler repeats a sample in the last batch. It is left in, since BatchNorm may refuse "
                "a batch of one. Leave the sampler out to have each sample count once.",
            )
            return sizes
        return counts

    def _balanced(self, plain: PlannedStep, parts: list[list[Any]]) -> PlannedStep:
        """The step divided by work, or `plain` if that gains nothing or is not allowed.

        Ranks may plan a step before or after an obstacle is known, so `Reader.make_ready` asks again when it is due.
        """
        balancing, lengths, rule = self._balancing, self._reader.shard.lengths, self._rule
        if (
            balancing is None
            or lengths is None
            or plain.number == self._trial_step
            or self._reader.must_stay_unbalanced()
        ):
            return plain
        samples = [index for part in parts for batch in part for index in batch]
        division = balancing.divide(lengths.of(samples), plain.counts, self._least_samples) if samples else None
        if division is None:
            return plain
        counts = division.counts(rule.size)
        # A rank without samples stands in on the last batch, whose samples are the shortest.
        lender = max(rank for rank, count in enumerate(counts) if count)
        load = [[samples[place] for place in division.places(rule.rank if counts[rule.rank] else lender)]]
        own = load if counts[rule.rank] else []
        spares = [part[0] for part in parts if part]
        return plain._replace(counts=counts, own=own, load=load, spares=spares, division=division, plain=plain)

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
