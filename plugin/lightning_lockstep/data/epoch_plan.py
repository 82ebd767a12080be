"""One pass over a sampler: its order, drawn ahead by rank 0 and partitioned step by step."""

import json
import zlib
from collections import deque
from collections.abc import Iterator, Sized
from itertools import chain, cycle, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.data import randomness
from lightning_lockstep.data.readers import LoaderState

if TYPE_CHECKING:
    from lightning_lockstep.data.sampler_reader import SamplerReader

# An epoch's order is drawn at once, unless the sampler is endless or vast.
_INDICES_PER_DRAW = 1 << 22
_STEPS_PER_UNSIZED_DRAW = 1024
_STEPS_AHEAD = 256
_INDICES_IN_CHECKPOINT = 1 << 20
_SPARES = 16


class _Seeded:
    """Indices that seed the worker which unpickles them.

    A batch's augmentation then depends on its place in the run, and not on what its worker did before. So it differs
    by rank even if the loader has its own generator, and a resumed run repeats it without loading the skipped batches.
    """

    def __init__(self, seed: int, indices: Any) -> None:
        self._seed, self._indices = seed, indices

    def __iter__(self) -> Iterator[Any]:
        return iter(self._indices)

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (self._seed, self._indices)


def _seed_worker(seed: int, indices: Any) -> Any:
    randomness.seed_host(seed)
    return indices


class PlannedStep(NamedTuple):
    """`own` and `load` each hold one batch's indices or none. `load` is what the loader gets: the rank's own, padded
    or not, or another rank's. `spares` are other batches, in case the collate function leaves nothing of that one.
    """

    counts: list[int]
    own: list[Any]
    load: list[Any]
    spares: list[Any]


class EpochPlan:
    """All ranks make one together, and ask it for the same steps."""

    def __init__(
        self, reader: "SamplerReader", state: LoaderState | None, rewind: randomness.RandomState | None
    ) -> None:
        self._reader, self._rule, self._state = reader, reader.rule, state
        self._rewind = state["random"] if state else rewind
        self.position: int = state["position"] if state else 0
        self.origin: LoaderState = {}
        self._source: Iterator[list[Any]] | None = None
        # Each group with its number, and by the rule "own" the sizes of all ranks' batches.
        self._unpartitioned: deque[tuple[int, tuple[list[Any], Any]]] = deque()
        self._steps: deque[PlannedStep] = deque()
        self._own_batches: list[Any] = []
        self._loads: deque[Any] = deque()
        self._drawn, self._exhausted, self._seed = 0, False, 0
        # Digests of the loader's own generators after the first and last group of a draw, and once it is over.
        self._after_first = self._after_last = self._after_draw = 0
        self._draws_here = self._rule.kind == "own" or self._rule.rank == 0

    @property
    def has_loads(self) -> bool:
        return bool(self._loads)

    @property
    def drew_extra(self) -> bool:
        """Whether drawing ahead moved the loader's generators further than the steps that were asked for would have."""
        if self._rule.kind != "split" or self.position > self._drawn:
            return False
        return self._after_draw != (self._after_last if self.position == self._drawn else self._after_first)

    def loads(self) -> Iterator[Any]:
        """For the loader, which reads ahead: the indices of the batches that this rank loads."""
        self.begin()
        while self._loads or self._unpartitioned:
            if self._loads:
                yield self._loads.popleft()
            else:
                self._partition_next()

    def begin(self) -> None:
        if self._source is None:
            reader = self._reader
            reader.restore(self._rewind)
            self.origin = {"lap": reader.cycle, "random": reader.capture()}
            if reader.seeds_workers:
                self._seed = randomness.digest(self.origin["random"], reader.epoch, reader.cycle, self._rule.rank)
            self._source = self._rule.groups(reader.shard.batches)
            self._top_up()

    def next_step(self) -> PlannedStep | None:
        self._top_up()
        self.position += 1
        if self._unpartitioned and not self._steps:
            self._partition_next()
        return self._steps.popleft() if self._steps else None

    def _top_up(self) -> None:
        most = self._reader.most_steps
        while not self._exhausted and (ahead := len(self._steps) + len(self._unpartitioned)) < _STEPS_AHEAD:
            if most is not None and self._drawn >= most and ahead:
                return
            groups, self._exhausted = self._draw() if self._draws_here else ([], False)
            if self._rule.kind == "own":
                steps = self._with_everyones_sizes(groups)
            else:
                groups, self._exhausted = self._reader.agreement.broadcast_object(Phase.LOAD, (groups, self._exhausted))
                steps = [(group, None) for group in groups]
            self._unpartitioned.extend(islice(enumerate(steps, self._drawn), max(0, self.position - self._drawn), None))
            self._drawn += len(steps)

    def _with_everyones_sizes(self, groups: list[list[Any]]) -> list[tuple[list[Any], Any]]:
        """Each rank has drawn from a sampler of its own. They go on as far as all have drawn, or to the end."""
        assert self._source is not None
        own_sizes = np.array([self._size(group[0]) for group in groups], np.int32)
        everyone = self._reader.agreement.exchange(Phase.LOAD, (own_sizes, self._exhausted))
        unfinished = [len(sizes) for sizes, exhausted in everyone if not exhausted]
        length = min(unfinished) if unfinished else max(len(sizes) for sizes, _ in everyone)
        self._exhausted, self._source = not unfinished, chain(groups[length:], self._source)
        self._own_batches = [group[0] for group in groups[:_SPARES]] or self._own_batches
        table = np.stack([np.pad(sizes[:length], (0, max(0, length - len(sizes)))) for sizes, _ in everyone], axis=1)
        return [(groups[step] if step < len(groups) else [], table[step]) for step in range(length)]

    def _draw(self) -> tuple[list[list[Any]], bool]:
        assert self._source is not None
        steps, most = self._reader.steps, self._reader.most_steps
        allowed = _STEPS_PER_UNSIZED_DRAW if steps is None else _INDICES_PER_DRAW
        # A loop that stops early leaves the sampler unfinished, and finishing it can advance its generator.
        if most is not None and self._drawn < most and (steps is None or most < steps):
            allowed = min(allowed, most - self._drawn)
        groups, indices, exhausted = [], 0, True
        for group in self._source:
            groups.append(group)
            if len(groups) == 1:
                self._after_first = self._generators_now()
            if self._drawn + len(groups) in (steps, most):
                self._after_last = self._generators_now()
            indices += len(group) if self._rule.kind == "split" else sum(map(self._size, group))
            if len(groups) >= allowed or indices >= _INDICES_PER_DRAW:
                exhausted = False
                break
        self._after_draw = self._generators_now()
        if self._drawn == 0 and groups:
            groups = self._remember(groups, exhausted and indices <= _INDICES_IN_CHECKPOINT)
        return groups, exhausted

    def _generators_now(self) -> int:
        return randomness.digest(randomness.states_of(self._reader.generators))

    def _remember(self, groups: list[list[Any]], is_small: bool) -> list[list[Any]]:
        """Note the order for checkpoints, or on resuming compare it with the one that was noted.

        Torch's samplers repeat from their random state. Any other may not, so its order is stored too.
        """
        saved = self._state or {}
        self.origin["checksum"] = zlib.crc32(repr(groups[:2]).encode())
        if saved.get("checksum") not in (None, self.origin["checksum"]):
            stored = saved.get("order")
            self._reader.notices.once(
                "sampler",
                "The sampler gave another order than before the checkpoint, so it depends on more than its random "
                + ("state. This epoch ends in the saved order" if stored else "state. This epoch may repeat samples")
                + ", and later ones can differ from an unbroken run's.",
            )
            if stored:
                self.origin.update(checksum=saved["checksum"], order=stored)
                return json.loads(stored)
        sampler = getattr(self._reader.shard.source, "sampler", self._reader.shard.source)
        if is_small and not all(type(s).__module__.startswith("torch.") for s in (sampler, self._reader.shard.source)):
            try:
                self.origin["order"] = json.dumps(groups, default=lambda value: value.tolist())
            except AttributeError:
                self.origin["order"] = None  # indices of the user's own type: only the checksum is kept
        return groups

    def _partition_next(self) -> None:
        reader, rule = self._reader, self._rule
        number, (group, sizes) = self._unpartitioned.popleft()
        ranks_used = reader.ranks_used(reader.cycle * len(reader) + number) if reader.ranks_used else None
        parts = rule.parts(group, rule.size if reader.padding.always else ranks_used)
        counts = [sum(map(self._size, part)) for part in parts] if sizes is None else sizes.tolist()
        own, most = parts[rule.rank] if counts[rule.rank] else [], max(counts)
        load = own
        if reader.counts_ahead and most and not own:
            load = parts[counts.index(most)]
        elif reader.counts_ahead and own and counts[rule.rank] < most and reader.padding.is_wanted():
            load = [list(islice(cycle(own[0]), most))]
        spares = self._own_batches if rule.kind == "own" else [part[0] for part in parts if part and part is not own]
        self._steps.append(PlannedStep(counts, own, load, spares))
        self._loads.extend(_Seeded(self._seed + number, batch) if reader.seeds_workers else batch for batch in load)

    def _size(self, batch: Any) -> int:
        return len(batch) if isinstance(batch, Sized if self._reader.counts_ahead else list) else 1
