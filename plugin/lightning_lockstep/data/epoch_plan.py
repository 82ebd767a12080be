"""One pass over a sampler: its order, drawn ahead by rank 0 and dealt out step by step."""

import json
import zlib
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

from lightning_lockstep.data import randomness
from lightning_lockstep.data.readers import FETCH, LoaderState

if TYPE_CHECKING:
    from lightning_lockstep.data.sampler_reader import SamplerReader

# An epoch's order is drawn at once, unless the sampler is endless or vast.
_INDICES_PER_DRAW = 1 << 22
_STEPS_PER_UNSIZED_DRAW = 1024
_STEPS_AHEAD = 256
_INDICES_IN_CHECKPOINT = 1 << 20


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


class EpochPlan:
    """All ranks make one together, and ask it for the same steps."""

    def __init__(
        self, feed: "SamplerReader", bookmark: LoaderState | None, rewind: randomness.RandomState | None
    ) -> None:
        self._feed, self._rule, self._bookmark = feed, feed.rule, bookmark
        self._rewind = bookmark["random"] if bookmark else rewind
        self.position: int = bookmark["position"] if bookmark else 0
        self.origin: LoaderState = {}
        self._source: Iterator[list[Any]] | None = None
        self._undealt: deque[tuple[int, list[Any]]] = deque()
        self._steps: deque[list[Any]] = deque()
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
        """For the loader, which reads ahead: this rank's batches without the steps in which it has none."""
        self.begin()
        while self._loads or self._undealt:
            if self._loads:
                yield self._loads.popleft()
            else:
                self._deal(*self._undealt.popleft())

    def begin(self) -> None:
        if self._source is None:
            feed = self._feed
            feed.restore(self._rewind)
            self.origin = {"lap": feed.lap, "random": feed.capture()}
            if feed.seeds_workers:
                self._seed = randomness.digest(self.origin["random"], feed.epoch, feed.lap, self._rule.rank)
            self._source = self._rule.groups(feed.shard.batches)
            self._top_up()

    def next_step(self) -> list[Any] | None:
        self._top_up()
        self.position += 1
        if self._undealt and not self._steps:
            self._deal(*self._undealt.popleft())
        return self._steps.popleft() if self._steps else None

    def _top_up(self) -> None:
        most = self._feed.most_steps
        while not self._exhausted and (ahead := len(self._steps) + len(self._undealt)) < _STEPS_AHEAD:
            if most is not None and self._drawn >= most and ahead:
                return
            groups, self._exhausted = self._draw() if self._draws_here else ([], False)
            if self._rule.kind != "own":
                groups, self._exhausted = self._feed.agreement.broadcast_object(FETCH, (groups, self._exhausted))
            self._undealt.extend(islice(enumerate(groups, self._drawn), max(0, self.position - self._drawn), None))
            self._drawn += len(groups)

    def _draw(self) -> tuple[list[list[Any]], bool]:
        assert self._source is not None
        steps, most = self._feed.steps, self._feed.most_steps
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
            indices += len(group) if self._rule.kind == "split" else sum(_size(batch) for batch in group)
            if len(groups) >= allowed or indices >= _INDICES_PER_DRAW:
                exhausted = False
                break
        self._after_draw = self._generators_now()
        if self._drawn == 0 and groups:
            groups = self._remember(groups, exhausted and indices <= _INDICES_IN_CHECKPOINT)
        return groups, exhausted

    def _generators_now(self) -> int:
        return randomness.digest(randomness.states_of(self._feed.generators))

    def _remember(self, groups: list[list[Any]], is_small: bool) -> list[list[Any]]:
        """Note the order for checkpoints, or on resuming compare it with the one that was noted.

        Torch's samplers repeat from their random state. Any other may not, so its order is stored too.
        """
        saved = self._bookmark or {}
        self.origin["checksum"] = zlib.crc32(repr(groups[:2]).encode())
        if saved.get("checksum") not in (None, self.origin["checksum"]):
            stored = saved.get("order")
            self._feed.notices.once(
                "sampler",
                "The sampler gave another order than before the checkpoint, so it depends on more than its random "
                + ("state. This epoch ends in the saved order" if stored else "state. This epoch may repeat samples")
                + ", and later ones can differ from an unbroken run's.",
            )
            if stored:
                self.origin.update(checksum=saved["checksum"], order=stored)
                return json.loads(stored)
        sampler = getattr(self._feed.shard.source, "sampler", self._feed.shard.source)
        if is_small and not all(type(s).__module__.startswith("torch.") for s in (sampler, self._feed.shard.source)):
            try:
                self.origin["order"] = json.dumps(groups, default=lambda value: value.tolist())
            except AttributeError:
                self.origin["order"] = None  # indices of the user's own type: only the checksum is kept
        return groups

    def _deal(self, number: int, group: list[Any]) -> None:
        feed = self._feed
        mine = self._rule.mine(group, feed.ranks_used(feed.lap * len(feed) + number) if feed.ranks_used else None)
        mine = [batch for batch in mine if _size(batch)]
        self._steps.append(mine)
        for batch in mine:
            self._loads.append(_Seeded(self._seed + number, batch) if feed.seeds_workers else batch)


def _size(batch: Any) -> int:
    return len(batch) if isinstance(batch, list) else 1
