"""`balance_by` in one run: which loaders it applies to, and when it must leave their batches unbalanced."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import nn

from lightning_lockstep.collectives.batch import Stage
from lightning_lockstep.collectives.user_calls import UserCollectives
from lightning_lockstep.data.balancing import Balancing, LoaderLengths, least_samples
from lightning_lockstep.data.lengths import LengthReader
from lightning_lockstep.data.loaders import has_sampler
from lightning_lockstep.engine.settings import Settings
from lightning_lockstep.job.notices import Notices
from lightning_lockstep.timing.advice import Balance


class Balancer:
    def __init__(self, settings: Settings, collectives: UserCollectives, notices: Notices) -> None:
        self._reader = None if settings.balance_by is None else LengthReader(settings.balance_by)
        self._settings = settings
        self._collectives = collectives
        self._notices = notices
        self._has_training_lengths = False

    def lengths_of(self, loader: Any, name: str) -> LoaderLengths | None:
        """The lengths of a loader's samples, or None if the loader is not to be balanced. `name` is for messages."""
        if self._reader is None:
            return None
        if not has_sampler(loader):
            self._mention_unbalanced("stream", name, "it is a stream, whose samples cannot be chosen by their index")
            return None
        if loader.batch_sampler is None:
            self._mention_unbalanced(
                "unbatched", name, "it makes no batches. Give the DataLoader a batch_size or a batch_sampler"
            )
            return None
        lengths = LoaderLengths(self._reader, loader.dataset, name)
        if self._settings.last_batch == "pad":
            raise lengths.refusal("last_batch='pad' gives all ranks batches of one size. Leave one of the two out")
        return lengths

    def for_stage(
        self, stage: Stage, has_lengths: bool, modules: Callable[[], Iterable[nn.Module]], tries_first: bool
    ) -> Balancing:
        """How a loader's reader is to balance its batches in this stage. `has_lengths` says that it has lengths.

        A loop that cannot begin a batch again passes `tries_first`. A pass then starts with one unbalanced batch, which
        shows whether the step makes a collective that needs equal batches.
        """
        if stage is Stage.TRAINING and has_lengths:
            self._has_training_lengths = True
        return Balancing(
            cost=self._settings.batch_cost,
            obstacle=partial(self._obstacle, stage),
            least_samples=lambda: least_samples(modules(), trains=stage is Stage.TRAINING),
            # Training needs only one such trial. Other stages repeat it in each pass, since under Fabric one rank may
            # have run their batches alone, and all ranks must give the same answer here.
            tries_first=lambda: tries_first and not (stage is Stage.TRAINING and self._collectives.has_seen(stage)),
        )

    def of_training(self) -> Balance:
        """What `balance_by` did to the training batches, for the advice on step times."""
        if self._reader is None:
            return Balance.NOT_ASKED
        is_applied = self._has_training_lengths and not self._collectives.needs_equal_batches(Stage.TRAINING)
        return Balance.APPLIED if is_applied else Balance.HELD_BACK

    def _obstacle(self, stage: Stage) -> str | None:
        """Why the stage's batches must be left unbalanced, if they must."""
        if not self._collectives.needs_equal_batches(stage):
            return None
        return (
            f"{stage} makes collectives that may count on equal batches on all ranks, so its batches are left "
            "unbalanced. `lightning_lockstep.gather(x)` and `self.log` work on balanced batches, and a loss needs no "
            "all-reduce of its own."
        )

    def _mention_unbalanced(self, kind: str, name: str, reason: str) -> None:
        self._notices.once(("unbalanced", kind), f"balance_by leaves the {name} unbalanced, since {reason}.")
