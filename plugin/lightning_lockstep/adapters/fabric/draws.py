"""How the ranks draw the same order from a sampler under Fabric, where they share no random stream.

Rank 0 posts its random state on a `Board` as it begins a pass, and the others read their samplers from that state. Rank
0 does not wait for them, so it may peek at a loader alone. The exchange before each backward checks that the orders are
the same.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, TypeVar

import torch
from torch.utils.data import RandomSampler, SequentialSampler

from lightning_lockstep.adapters.fabric.held_batches import HeldBatch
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
    """All ranks make one together for each loader. Clear `is_needed` if each rank has a sampler of its own."""

    def __init__(self, agreement: Agreement, notices: Notices, number: int) -> None:
        self.is_needed = True
        self._states = _RankZeroValues(agreement, notices, number)
        self._epochs = _RankZeroValues(agreement, notices, number)

    def epoch_for(self, shard: Shard, own: int) -> int:
        """The epoch to pass to the sampler's `set_epoch`, which is rank 0's if the ranks must shuffle alike.

        Fabric would pass `own`, the number of this rank's passes, which also counts those that it has made alone.
        """
        samplers = (each for each in (shard.source, shard.sampler) if hasattr(each, "set_epoch"))
        is_shared = self.is_needed or shard.has_distributed_sampler
        shuffles = any(getattr(each, "shuffle", True) for each in samplers)
        return self._epochs.take(own, is_in_loop=True) if is_shared and shuffles else own

    def draws_for(self, sampler: Any, is_in_loop: bool = False) -> Draws:
        """The random numbers for one pass. `is_in_loop` is False if another thread than the user's loop reads it."""
        if not self.is_needed or type(sampler) in (SequentialSampler, range, list):
            return Draws(sampler)
        if type(sampler) is RandomSampler and sampler.generator is None:
            return Draws(seeded(sampler, self._states.take(randomness.draw_loader_seed(), is_in_loop)))
        generators = randomness.generators_of(sampler)
        state = self._states.take(randomness.capture(_CPU, generators), is_in_loop)
        return Draws(sampler, _SamplerStream(state, generators).reading)


class _RankZeroValues:
    """Gives all ranks a value of rank 0's for each pass over a loader."""

    def __init__(self, agreement: Agreement, notices: Notices, number: int) -> None:
        self._agreement = agreement
        self._notices = notices
        self._number = number
        self._board = Board(agreement)
        self._passes_in_threads = count()
        self._exchanges_at_last_pass = -1
        self._keys: list[str] = []  # those of the passes since the last exchange
        self._latest: Any = None

    def take(self, own: T, is_in_loop: bool) -> T:
        """Rank 0's value for the pass that begins now. Passes are matched by their count since the last exchange.

        If rank 0 has begun an earlier pass since then, that may have been a peek that it made alone. The others have
        then taken the peek's value for their real pass and will not ask for another, so rank 0 repeats it.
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
        if self._exchanges_at_last_pass != self._agreement.meetings:
            self._exchanges_at_last_pass = self._agreement.meetings
            if self._agreement.rank == 0:
                for key in self._keys:
                    self._board.remove(key)
            self._keys = []
        self._keys.append(f"{self._exchanges_at_last_pass}/{len(self._keys)}")
        return self._keys[-1]


class _SamplerStream:
    """A random stream that begins at rank 0's `state`, and replaces this rank's own while the sampler is read.

    A generator whose state was equal to the stream's moves on with it, as it would in one process. Any other gets its
    own state back.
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

    def __init__(self, batches_in_step: Callable[[], Sequence[HeldBatch]]) -> None:
        self._batches_in_step = batches_in_step

    def outgoing(self) -> Fields:
        fields: dict[Any, Any] = {}
        for held in self._batches_in_step():
            if held.order_checksum is not None:
                fields |= checksum_field(("order", held.origin.loader_number), held.order_checksum)
        return fields

    def incoming(self, parts: Parts) -> None:
        for number in (held.origin.loader_number for held in self._batches_in_step()):
            if checksums_differ(parts, ("order", number)):
                raise PartedWaysError(
                    f"The ranks parted ways: they are at different global batches of loader {number} of "
                    "setup_dataloaders. Either a rank has skipped a batch, which all must train on, or "
                    "the sampler gives the ranks different orders. Have it draw from a global generator or from one of "
                    "its attributes. If each rank is to have an order of its own, pass use_distributed_sampler=False."
                )
