"""How the ranks draw the same order from a sampler under Fabric, where they share no random stream.

Rank 0 posts its random state as it begins a pass, and the others read their samplers from that. It never needs them to
come, so it may peek at a loader alone. The exchange before each backward checks that the orders are the same.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, TypeVar

import torch
from torch.utils.data import RandomSampler, SequentialSampler

from lightning_lockstep.adapters.fabric.held_batches import Held
from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.board import Board
from lightning_lockstep.comm.records import Fields, Parts, checksum_field, checksums_differ
from lightning_lockstep.data import randomness
from lightning_lockstep.data.order import Draws, seeded
from lightning_lockstep.data.shard import Shard
from lightning_lockstep.errors import PartedWaysError
from lightning_lockstep.job.notices import Notices

T = TypeVar("T")

_CPU = torch.device("cpu")
_PATIENCE_S = 5.0


class LoaderDraws:
    """All ranks make one together for each loader. It `is_needed` unless each rank has a sampler of its own."""

    def __init__(self, agreement: Agreement, notices: Notices, number: int) -> None:
        self.is_needed = True
        self._states = _FirstRanks(agreement, notices, number)
        self._epochs = _FirstRanks(agreement, notices, number)

    def epoch_for(self, shard: Shard, own: int) -> int:
        """What to pass to `set_epoch`. Fabric counts a rank's passes for that, and so also those that it made alone."""
        samplers = (each for each in (shard.source, shard.sampler) if hasattr(each, "set_epoch"))
        is_shared = self.is_needed or shard.has_distributed_sampler
        shuffles = any(getattr(each, "shuffle", True) for each in samplers)
        return self._epochs.take(own, is_in_loop=True) if is_shared and shuffles else own

    def draws_for(self, sampler: Any, is_in_loop: bool = False) -> Draws:
        """A pass that is not in the loop is one that another thread reads."""
        if not self.is_needed or type(sampler) in (SequentialSampler, range, list):
            return Draws(sampler)
        if type(sampler) is RandomSampler and sampler.generator is None:
            return Draws(seeded(sampler, self._states.take(randomness.draw_loader_seed(), is_in_loop)))
        generators = randomness.generators_of(sampler)
        state = self._states.take(randomness.capture(_CPU, generators), is_in_loop)
        return Draws(sampler, _SamplerStream(state, generators).reading)


class _FirstRanks:
    """A value of rank 0's for each pass over a loader."""

    def __init__(self, agreement: Agreement, notices: Notices, number: int) -> None:
        self._agreement = agreement
        self._notices = notices
        self._number = number
        self._board = Board(agreement)
        self._passes_in_threads = count()
        self._meetings = -1
        self._keys: list[str] = []  # of the passes since the ranks last met
        self._latest: Any = None

    def take(self, own: T, is_in_loop: bool) -> T:
        """Rank 0's value for the pass that begins now, which is named by its place since the ranks last met.

        If there is an earlier one, rank 0 may have made that alone. The others are then in it and will not ask for
        this one, so rank 0 repeats its value.
        """
        board = self._board
        key = self._next_key() if is_in_loop else f"thread/{next(self._passes_in_threads)}"
        if self._agreement.rank > 0:
            return board.take(key, f"starting loader {self._number}")  # type: ignore[no-any-return]
        if is_in_loop and len(self._keys) > 1 and not board.is_wanted_by_all(key, _PATIENCE_S):
            own = self._latest
            self._notices.once(
                "pass alone",
                f"Rank 0 has begun loader {self._number} of setup_dataloaders again, and the other ranks did not "
                f"within {_PATIENCE_S:g} s. To stay in step with them it repeats the order of its last pass. To avoid "
                "the wait, look at a batch on all ranks, or in the loader that you passed to setup_dataloaders.",
            )
        if is_in_loop:
            self._latest = own
        board.post(key, own)
        return own

    def _next_key(self) -> str:
        if self._meetings != self._agreement.meetings:
            self._meetings = self._agreement.meetings
            for key in self._keys if self._agreement.rank == 0 else ():
                self._board.remove(key)
            self._keys = []
        self._keys.append(f"{self._meetings}/{len(self._keys)}")
        return self._keys[-1]


class _SamplerStream:
    """Random numbers that begin at `state`, and take the generators' place while the sampler is read.

    A generator that was in step with them stays so, as it would in one process.
    """

    def __init__(self, state: randomness.RandomState, generators: Sequence[Any]) -> None:
        self._state = state
        self._generators = generators

    @contextmanager
    def reading(self) -> Iterator[None]:
        own = randomness.capture(_CPU, self._generators)
        apart = {
            kind: own[kind] for kind in own if randomness.digest(own[kind]) != randomness.digest(self._state[kind])
        }
        randomness.restore(self._state, _CPU, self._generators)
        try:
            yield
        finally:
            self._state = randomness.capture(_CPU, self._generators)
            randomness.restore(self._state | apart, _CPU, self._generators)


class OrderCheck:
    """Compares the global batches that the ranks have drawn for a step, in the step's records."""

    def __init__(self, batches_in_step: Callable[[], Sequence[Held]]) -> None:
        self._batches_in_step = batches_in_step

    def outgoing(self) -> Fields:
        fields: dict[Any, Any] = {}
        for held in self._batches_in_step():
            if held.order_checksum is not None:
                fields |= checksum_field(("order", held.origin.source.number), held.order_checksum)
        return fields

    def incoming(self, parts: Parts) -> None:
        for number in (held.origin.source.number for held in self._batches_in_step()):
            if checksums_differ(parts, ("order", number)):
                raise PartedWaysError(
                    f"The ranks parted ways: they are at different global batches of loader {number} of "
                    "setup_dataloaders. Either a rank has skipped a batch, which all must train on, or "
                    "the sampler gives the ranks different orders. Have it draw from a global generator or from one of "
                    "its attributes. If each rank is to have an order of its own, pass use_distributed_sampler=False."
                )
