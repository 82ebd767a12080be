"""The server's modules, and all that trainers can ask of them.

Updates are synchronous. The server steps once every trainer has asked it to, and a request from a trainer that has
asked for k steps waits until k have been made. So every forward sees the weights that one process would have.
"""

import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed.autograd as dist_autograd
from torch import Tensor, nn
from torch.autograd import Variable
from torch.distributed import rpc

from lightning_lockstep.errors import ConfigurationError, LockstepError
from lightning_lockstep.remote import boundary, bulk
from lightning_lockstep.remote.selection import own_tensors
from lightning_lockstep.remote.update import Clip, Group, Recipe, Step, Updater

_CPU = torch.device("cpu")


class Failure(NamedTuple):
    """An error on the server, as the answer to a request. RPC's own way garbles the text and prints it twice."""

    text: str
    is_refusal: bool


class Origin(NamedTuple):
    """The trainer and the context of a distributed graph."""

    rank: int
    context: int


class Circumstances(NamedTuple):
    """What a call would have seen in the trainer's process."""

    grad_enabled: bool
    origin: Origin | None
    autocast: torch.dtype | None
    dtype: torch.dtype
    training: bytes
    trainable: bytes
    attributes: dict[str, dict[str, Any]]
    generator: bytes


class Host:
    def __init__(self, trainers: int) -> None:
        self._trainers = trainers
        self._modules: dict[str, nn.Module] = {}
        self._places: dict[str, tuple[nn.Module, str]] = {}
        self._updater: Updater | None = None
        self._steps = 0
        self._asked: dict[int, Step] = {}
        self._collected: dict[int, int] = {}
        self._failure: Failure | None = None
        self._released = False
        # One request at a time, since they share the modules' modes and the random generator.
        self._turn = threading.Condition()

    def answer(self, request: str, steps: int, arguments: tuple[Any, ...]) -> Any:
        with self._turn:
            self._turn.wait_for(lambda: self._steps >= steps or self._released)
            if self._failure is not None and not self._released:
                return self._failure
            try:
                return getattr(self, request)(*arguments)
            except Exception as error:
                refused = isinstance(error, ConfigurationError)
                text = f"{type(error).__name__}: {error}\n\nOn the server:\n{traceback.format_exc()}"
                failure = Failure(str(error) if refused else text, refused)
                if request == "step":  # nobody is waiting for this answer
                    self._failure = failure
                return failure

    def release(self) -> None:
        """A trainer has failed, so the step that requests wait for may never come."""
        with self._turn:
            self._released = True
            self._turn.notify_all()

    def install(self, offered: bulk.Offer, uninitialised: list[str], generator: bytes) -> None:
        for root, module in bulk.take(offered, in_files=False).items():
            self._modules.update(module.named_modules(prefix=root, remove_duplicate=False))
        for prefix, module in self._modules.items():
            self._places.update({f"{prefix}.{key}": (module, key) for key, _ in own_tensors(module)})
        set_generator(generator)
        for name in uninitialised:
            self._modules[name].reset_parameters()  # type: ignore[operator]

    def forward(
        self, name: str, message: boundary.Message, circumstances: Circumstances
    ) -> tuple[boundary.Message, bytes | None]:
        module = self._modules[name]
        for member, training in zip(module.modules(), circumstances.training, strict=True):
            member.training = bool(training)
        for parameter, trainable in zip(module.parameters(), circumstances.trainable, strict=True):
            parameter.requires_grad_(bool(trainable))
        for member_name, attributes in circumstances.attributes.items():
            vars(self._modules[member_name]).update(attributes)
        set_generator(circumstances.generator)
        torch.set_default_dtype(circumstances.dtype)
        with torch.set_grad_enabled(circumstances.grad_enabled):
            (args, kwargs), anchor = boundary.unseal(message, _CPU, self._tensor)
            with torch.autocast("cpu", circumstances.autocast, enabled=circumstances.autocast is not None):
                result = module(*args, **kwargs)
            reply = self._seal(result, circumstances.origin, anchor)
        generator = generator_state()
        return reply, None if generator == circumstances.generator else generator

    def read(self, name: str, differentiable: bool, origin: Origin | None) -> boundary.Message:
        tensor = self._tensor(name)
        if differentiable:
            tensor.requires_grad_(True)
        with torch.set_grad_enabled(differentiable):
            return self._seal(tensor, origin, None)

    def write(self, name: str, offered: bulk.Offer) -> None:
        self._tensor(name).data.copy_(bulk.take(offered, in_files=False))

    def weights(self, names: list[str]) -> bulk.Offer:
        return bulk.offer({name: self._tensor(name).detach() for name in names})

    def build_optimizer(self, offered: bulk.Offer) -> None:
        recipe: Recipe = bulk.take(offered, in_files=False)
        parameters: dict[int, tuple[str, nn.Parameter]] = {}
        for name in self._places:
            if isinstance(tensor := self._tensor(name), nn.Parameter):
                parameters.setdefault(id(tensor), (name, tensor))
        self._updater = Updater(dict(parameters.values()), recipe)

    def forget(self, rank: int) -> None:
        self._update.forget(rank)

    def accumulated(self) -> bulk.Offer:
        return bulk.offer({name: total / self._trainers for name, total in self._update.accumulated().items()})

    def resume_accumulating(self, offered: bulk.Offer) -> None:
        self._update.resume({name: mean * self._trainers for name, mean in bulk.take(offered, in_files=False).items()})

    def squared_norm(self, groups: list[Group], scale: float, clips: list[Clip]) -> float:
        return self._update.squared_norm(groups, scale, clips)

    def step(self, rank: int, step: Step) -> None:
        self._asked[rank] = step
        if len(self._asked) == self._trainers:
            step, self._asked = self._asked[0], {}
            try:
                self._update.step(step)
            finally:
                self._steps += 1
                self._turn.notify_all()

    def optimizer_state(self) -> bulk.Offer:
        return bulk.offer(self._update.state() if self._updater else {})

    def load_optimizer_state(self, groups: list[Group], offered: bulk.Offer) -> None:
        self._update.load(groups, bulk.take(offered, in_files=False))

    def _seal(self, value: Any, origin: Origin | None, after: Tensor | None) -> boundary.Message:
        if origin is None:
            return boundary.seal(value, graph=False)
        collect_at_the_end = partial(Variable._execution_engine.queue_callback, partial(self._collect, origin))
        return boundary.seal(value, graph=True, after=after, on_backward=collect_at_the_end)

    def _collect(self, origin: Origin) -> None:
        """Take the gradients out of their context, as the last act of the server's part of a backward.

        The trainer's backward has not returned yet. So it needs no request to hand them over, and none to learn that
        they are finite: it is told if they are not.
        """
        with self._turn:
            if self._collected.get(origin.rank) == origin.context:  # each of the graph's messages leads here
                return
            self._collected[origin.rank] = origin.context
            spoiled = self._update.add(origin.rank, dist_autograd.get_gradients(origin.context))
        if spoiled is not None:
            rpc.rpc_sync(origin.rank, _note_not_finite, (spoiled,))

    @property
    def _update(self) -> Updater:
        if self._updater is None:
            raise LockstepError("The parameter server has no optimizer: it trains only during `fit`.")
        return self._updater

    def _tensor(self, name: str) -> Tensor:
        return getattr(*self._places[name])  # looked up anew, since modules assign new tensors to their buffers


_host: Host | None = None

# In a trainer's process: the remote parameters for which its gradients are not finite.
not_finite: list[str] = []


@contextmanager
def hosting(trainers: int) -> Iterator[Callable[[], None]]:
    """Answer requests during the block. Yields the host's `release`."""
    global _host
    _host = Host(trainers)
    try:
        yield _host.release
    finally:
        _host = None


def answer(request: str, steps: int, *arguments: Any) -> Any:
    """What every RPC from a trainer calls."""
    assert _host is not None
    return _host.answer(request, steps, arguments)


def _note_not_finite(name: str) -> None:
    not_finite.append(name)


def generator_state() -> bytes:
    return torch.get_rng_state().numpy().tobytes()


def set_generator(state: bytes) -> None:
    torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
