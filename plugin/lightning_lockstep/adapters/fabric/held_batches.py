"""Which batch a backward belongs to. The user's loop does not say, and the batch's counts are the ranks' weights.

It is the batch whose tensors the model was given, or else the latest of each loader that is being read.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.data.rows import leaves
from lightning_lockstep.errors import LockstepError
from lightning_lockstep.health.notices import Notices

_DROP_LAST = "drop_last=True avoids this."


@dataclass(eq=False)
class Source:
    """One of the user's loaders."""

    number: int
    has_trained: bool = False


@dataclass(eq=False)
class Pass:
    """One iteration over a loader. It `may_read_ahead` once it was asked for a batch before the last was used."""

    source: Source
    is_open: bool = True
    may_read_ahead: bool = False
    has_trained: bool = False
    is_exhausted: bool = False


@dataclass(eq=False)
class Held:
    """A batch that the loop has been given. It `is_recognised` once the model has had one of its very tensors."""

    origin: Pass
    plan: BatchPlan
    looks_like_training: bool
    is_new: bool = True  # since the last backward
    is_forwarded: bool = False
    is_recognised: bool = False
    was_sat_out: bool = False


class HeldBatches:
    """Nothing here communicates. Ranks that run the same loop come to the same answers."""

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._latest: dict[Pass, Held] = {}
        self._owners = WeakTensorKeyDictionary()
        self._forwarded: list[Held] = []
        self._trained: list[Held] = []
        self._has_been_ragged = False

    @property
    def current(self) -> list[Held]:
        new = [held for held in self._latest.values() if held.is_new]
        still_held = [held for held in self._trained if self._latest.get(held.origin) is held]
        return [held for held in new if held.looks_like_training] or new[-1:] or still_held

    def add(self, origin: Pass, plan: BatchPlan, batch: Any) -> Held:
        if (before := self._latest.pop(origin, None)) and before.is_new and not before.is_forwarded:
            origin.may_read_ahead = True
        # What was forwarded from another loader, or in a whole pass without a backward, was an evaluation.
        self._forwarded = [held for held in self._forwarded if held.origin.has_trained or not held.origin.is_exhausted]
        if not any(held.origin.source is origin.source for held in self._forwarded):
            self._forwarded = []
        self._latest = {each: held for each, held in self._latest.items() if each.is_open}
        held = self._latest[origin] = Held(origin, plan, torch.is_grad_enabled())
        self._has_been_ragged |= plan.is_ragged and held.looks_like_training
        self._owners.update((tensor, held) for tensor in _tensors(batch))
        return held

    def end_pass(self, origin: Pass, is_exhausted: bool) -> None:
        """An unused batch outlasts a pass that was left early, as by `next(iter(loader))`."""
        origin.is_open, origin.is_exhausted = False, is_exhausted
        if (held := self._latest.get(origin)) and (is_exhausted or not held.is_new):
            del self._latest[origin]

    def note_forward(self, inputs: Any) -> None:
        found = [held for tensor in _tensors(inputs) if (held := self._owners.get(tensor))]
        if not torch.is_grad_enabled():
            for held in found or list(self._latest.values())[-1:]:
                held.looks_like_training, held.is_forwarded = False, True
            return
        for held in found:
            held.looks_like_training = held.is_new = held.is_recognised = True
            self._latest[held.origin] = held
        for held in self.current:
            held.is_forwarded = True
            if held not in self._forwarded[-len(self._latest) :]:
                self._forwarded.append(held)

    def take_for_backward(self) -> list[Held]:
        """One batch for each loader that has a part in the loss. There is none in a loop without a loader."""
        used, self._forwarded = self._forwarded or self.current, []
        self._trained = list({held.origin: held for held in used}.values())
        for held in used:
            held.is_new, held.origin.has_trained, held.origin.source.has_trained = False, True, True
        self._check(used)
        return self._trained

    def _check(self, used: list[Held]) -> None:
        ragged = [held for held in used if held.plan.is_ragged]
        if any(held.was_sat_out for held in ragged):
            raise LockstepError(
                "A rank without samples skipped this batch, since nothing needed that rank before the next one was "
                "fetched, as in `list(loader)`. Train on each batch as the loader yields it, or pass "
                'LockstepStrategy(last_batch="pad").'
            )
        is_a_guess = any(held.origin.may_read_ahead and not held.is_recognised for held in ragged)
        if is_a_guess or (self._has_been_ragged and not used):
            self._notices.once(
                "unknown batch",
                "The ranks have had different numbers of samples, and this backward may be weighted by the wrong "
                "batch's: the loop reads ahead or keeps batches, and the model was given none of their own tensors. "
                f"Call fabric.backward on each batch before fetching the next. {_DROP_LAST}",
            )
        if not all(held.plan.is_proportional_to(used[0].plan) for held in used[1:]):
            self._notices.once(
                "proportions",
                "In a backward that combines several batches, the ranks' shares differ by batch, so its gradient is "
                f"not exactly one process's. Call fabric.backward once for each batch. {_DROP_LAST}",
            )


def _tensors(nest: Any) -> list[torch.Tensor]:
    """The tensors in a nest, with each view replaced by its base."""
    return [leaf if leaf._base is None else leaf._base for leaf in leaves(nest) if isinstance(leaf, torch.Tensor)]
