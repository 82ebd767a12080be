"""Whether the other ranks are there for a collective, which a script may also ask for between Trainer calls."""

import pickle
import weakref
from typing import Any, TypeVar, cast

import cloudpickle
import torch.distributed as dist

from lightning_lockstep import callers
from lightning_lockstep.adapters.namespaces import is_lightnings
from lightning_lockstep.collectives.outputs import Outputs
from lightning_lockstep.collectives.user_calls import UserCollectives
from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.engine.step import Engine
from lightning_lockstep.errors import LockstepError

T = TypeVar("T")


class _AnyObject:
    """Plain pickle turns this into a copy of `value`, even if that is a lambda or a notebook's class."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (cloudpickle.dumps(self._value),)


class Peers:
    """The strategy's link to the other ranks. It lives as long as the strategy, and so outlasts each engine."""

    def __init__(self) -> None:
        self.agreement: Agreement | None = None
        self._collectives: UserCollectives | None = None
        self._outputs: Outputs | None = None
        self._size = 1
        self._waited_s = 0.0

    @property
    def waited_s(self) -> float:
        return self.agreement.waited_s if self.agreement else self._waited_s

    def attach(self, engine: Engine) -> None:
        """Until `detach`, the engine is told of each collective. The ranks can be reached until their world ends."""
        agreement = self.agreement = engine.agreement
        self._size = agreement.size
        self._collectives = engine.collectives
        self._outputs = engine.gatherer.outputs
        release = weakref.WeakMethod(self._release_groups)  # the world may outlive many Trainers
        agreement.world.on_close(lambda: (method := release()) and method())

    def detach(self) -> None:
        self._collectives = None

    def barrier(self, by_user: bool) -> None:
        """The user's barrier uses torch's default group, so that as under ddp it can meet a `dist.barrier()`."""
        if not self._lightning_carries_on_alone() and (agreement := self.agreement_for("barrier")):
            if by_user:
                with agreement.world.explaining("barrier"):
                    dist.barrier()
            else:
                agreement.exchange("barrier")

    def broadcast(self, value: T, source: int, by_user: bool) -> T:
        """The user's broadcast can meet a `dist.broadcast_object_list` on another rank. Tensors keep their devices."""
        if self._lightning_carries_on_alone() or not (agreement := self.agreement_for("broadcast")):
            return value
        is_source = agreement.rank == source
        box = [_AnyObject(value) if is_source else None]
        if by_user:
            with agreement.world.explaining("broadcast"):
                dist.broadcast_object_list(box, source)
        else:
            box = [agreement.exchange("broadcast", box[0])[source]]
        return value if is_source else cast(T, box[0])

    def gather_after_loops(self, value: T, loader: int | None) -> T:
        """`gather` for hooks such as `on_fit_end`, which run after the strategy's teardown."""
        if self.agreement_for("gather") is None or self._outputs is None:
            raise LockstepError("gather was called before the ranks have met. Call it in `setup` or a later hook.")
        return self._outputs.gather(value, loader)

    def _lightning_carries_on_alone(self) -> bool:
        """`save_checkpoint` and `log_dir` must work when the other ranks are gone, though they use collectives."""
        return not self._can_answer() and _called_by_lightning()

    def require(self, name: str) -> None:
        """Raise if the collective `name` would need ranks that are gone."""
        if self._size > 1 and not self._can_answer():
            if self.agreement is not None and self.agreement.world.failed and self._collectives is not None:
                self.agreement.world.check()
            raise LockstepError(
                f"`{name}` needs all {self._size} ranks, but the others are gone: here they exist only during a "
                "Trainer call. Call it from a hook, such as on_fit_end."
            )

    def agreement_for(self, name: str) -> Agreement | None:
        """The agreement for a collective that the user's code asks for, or None if there is only this rank."""
        self.require(name)
        if not self._can_answer():
            return None
        if self._collectives is not None:
            self._collectives.announce()
        return self.agreement

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "agreement": None, "_collectives": None, "_outputs": None}

    def _can_answer(self) -> bool:
        return self.agreement is not None and not (self.agreement.world.closed or self.agreement.world.failed)

    def _release_groups(self) -> None:
        """A destroyed gloo group keeps its threads and sockets for as long as anything refers to it."""
        self._waited_s = self.waited_s
        self.agreement = None
        self._outputs = None


def _called_by_lightning() -> bool:
    """Whether the nearest caller outside this package is Lightning, rather than the user's code."""
    return is_lightnings(callers.module_of(callers.nearest_caller()))
