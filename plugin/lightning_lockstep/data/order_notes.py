"""What a checkpoint keeps of a sampler's order, since a sampler may not repeat from its random state.

The order is a series of *units*, which are indices or batches.
"""

import json
from collections import Counter, deque
from collections.abc import Callable, Iterator
from itertools import chain, islice, tee
from typing import Any, NotRequired, TypedDict

import torch

from lightning_lockstep.data import randomness
from lightning_lockstep.data.remainder import as_json, split_off, without
from lightning_lockstep.job.notices import Notices

_MOST_INDICES = 1 << 20
# Torch's samplers repeat their order unless the user has changed them, and so few indices are enough to see that.
_TORCH_INDICES = 64


class Noted(TypedDict):
    """The sampler has given `count` units so far. `parts` has the first of them, in JSON lists."""

    count: int
    parts: list[str]
    are_batches: NotRequired[bool]


def noted_groups(groups: str, depth: int) -> Noted:
    """From the whole order of formats 1 and 2, in which the units lie `depth` levels below the groups."""
    units = json.loads(groups)
    for _ in range(depth):
        units = list(chain.from_iterable(units))
    return Noted(count=len(units), parts=[as_json(units)])


class OrderNotes:
    """`noted` grows as the sampler is read. A rank whose order `is_used` by nobody keeps only the count."""

    def __init__(self, saved: Noted | None, is_used: bool, notices: Notices) -> None:
        self.noted = Noted(count=0, parts=[])
        self._saved = saved
        self._is_used = is_used
        self._notices = notices
        self._room = _MOST_INDICES if is_used else 0  # how many more indices `noted` may keep
        self._handed_out = 0
        self._is_torch_sampler = False
        self._is_batch: Callable[[Any], bool] = lambda _: False

    def describe(self, is_torch_sampler: bool, gives_indices: bool, is_batched: bool) -> None:
        """Call this first. The sampler of a loader that does not batch may give its data set lists of indices."""
        self._is_torch_sampler = is_torch_sampler
        self._is_batch = lambda unit: not gives_indices and (is_batched or isinstance(unit, list))
        if is_torch_sampler:
            self._room = min(self._room, _TORCH_INDICES)

    def begin(self, units: Iterator[Any], is_lazy: bool) -> Iterator[Any]:
        """The units that this pass is to have. When it resumes, the sampler is read again as far as it had been."""
        if self._saved is not None:
            known, units = self._resume(self._saved, units)
        else:  # A sampler that has made a list can be noted to its end.
            known = [] if is_lazy or self._is_torch_sampler else list(islice(units, self._room))
        self._note(known)
        return chain(known, units)

    def begin_after(self, units: Iterator[Any], samples: int) -> Iterator[Any]:
        """As `begin`, for a pass whose first `samples` were taken in other batches. Those are left out."""
        stored = self._stored_indices()[:samples]
        first = list(islice(units, 1))
        are_batches = any(map(self._is_batch, first))
        units, from_the_start = tee(chain(first, units))
        seen, units = split_off(units, samples, are_batches)
        if stored and as_json(seen[: len(stored)]) != as_json(stored):
            if len(stored) < samples:
                self._tell_of_another_order()
            seen = stored + seen[len(stored) :]
            # No batch is cut in two here, since the rest of the pass must fit into the loader's length.
            units = without(from_the_start, seen, are_batches)
        self._note([seen[: self._room]] if are_batches else seen)
        self._handed_out = self.noted["count"]
        return units

    def add(self, units: list[Any]) -> None:
        """Call this with all units that are read."""
        self._handed_out += len(units)
        if (count := self._handed_out - self.noted["count"]) > 0:
            self._note(units[-count:][: self._room] if self._is_torch_sampler else units[-count:])

    def _note(self, units: list[Any]) -> None:
        self.noted["count"] += len(units)
        if not (units and self._room):
            return
        self.noted["are_batches"] = self._is_batch(units[0])
        indices_each = max(1, len(units[0])) if isinstance(units[0], list) else 1
        try:
            self.noted["parts"].append(as_json(units[: -(-self._room // indices_each)]))
            self._room = max(0, self._room - len(units) * indices_each)
        except AttributeError:  # Indices of the user's own type cannot be kept.
            self._room = 0

    def _resume(self, saved: Noted, units: Iterator[Any]) -> tuple[list[Any], Iterator[Any]]:
        """The units that were read before the checkpoint, and those that follow.

        The sampler is read again that far. Where it now gives other units, the saved ones hold, and the user is told
        unless the difference has a harmless cause.
        """
        parts = [json.loads(part) for part in saved["parts"]] if self._is_used else []
        again = list(islice(units, len(parts[0]) if parts else 0))
        random_state = _random_state_digest()
        again += islice(units, saved["count"] - len(again))
        draws_as_it_goes = _random_state_digest() != random_state

        stored = list(chain.from_iterable(parts))
        if as_json(again[: len(stored)]) == as_json(stored):
            return again, units
        known = stored + again[len(stored) :]
        # Hooks may have drawn between the sampler's draws, which explains why it differs after its start.
        if draws_as_it_goes and as_json(again[: len(parts[0])]) == saved["parts"][0]:
            return known, units
        # A curriculum gives other indices now than it did early in the epoch, but its latest are the same.
        if len(parts) > 1 and as_json(again[len(stored) - len(parts[-1]) : len(stored)]) == saved["parts"][-1]:
            return known, units
        self._tell_of_another_order()
        return known, _without_repeats(units, known, again)

    def _stored_indices(self) -> list[Any]:
        if self._saved is None or not self._is_used:
            return []
        units = list(chain.from_iterable(map(json.loads, self._saved["parts"])))
        return list(chain.from_iterable(units)) if self._saved.get("are_batches") else units

    def _tell_of_another_order(self) -> None:
        self._notices.once(
            "sampler",
            "The sampler gave another order than before the checkpoint, so it depends on more than its random state. "
            "This epoch keeps the saved order as far as that goes. The rest of it, and later epochs, can differ from "
            "an unbroken run's, and may repeat samples.",
        )


def _without_repeats(units: Iterator[Any], had: list[Any], skipped: list[Any]) -> Iterator[Any]:
    """The rest of a new order, in which those of the `skipped` units that the epoch lacks replace those that it had."""
    unmatched = Counter(map(as_json, had))

    def was_had(unit: Any) -> bool:
        unmatched[text := as_json(unit)] -= 1
        return unmatched[text] >= 0

    missed = deque(unit for unit in skipped if not was_had(unit))
    for unit in units:
        yield missed.popleft() if missed and was_had(unit) else unit


def _random_state_digest() -> int:
    return randomness.digest(randomness.capture(torch.device("cpu")))
