"""The server's modules, and all that trainers can ask of them.

Updates are synchronous. The server steps once every trainer has asked it to, and a request from a trainer that has
asked for k steps waits until k have been made. So every forward sees the weights that one process would have.
"""

import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed.autograd as dist_autograd
from torch import Tensor, nn
from torch.autograd import Variable
from torch.distributed import rpc

from lightning_lockstep.errors import ConfigurationError, LockstepError
from lightning_lockstep.parameter_server import boundary, bulk
from lightning_lockstep.parameter_server.call_context import CallContext, CallReplayer, generator_state, set_generator
from lightning_lockstep.parameter_server.selection import members_of
from lightning_lockstep.parameter_server.update import Clip, Group, OptimizerSpec, StepRequest, Updater

_CPU = torch.device("cpu")
_POLL_S = 0.1


class ServerError(NamedTuple):
    """An error on the server, as the answer to a request. RPC's own way garbles the text and prints it twice.

    `is_refusal` says that it was a ConfigurationError, which the trainer raises as such.
    """

    text: str
    is_refusal: bool


class Reply(NamedTuple):
    """`generator` is the random state, if the call has moved it."""

    result: boundary.Message
    generator: bytes | None
    changed_its_input: bool


class Host:
    """A request names one of the methods from `install` to `load_optimizer_state`, and `answer` calls it."""

    def __init__(self, trainers: int) -> None:
        self._trainers = trainers
        self._modules: dict[str, nn.Module] = {}
        self._replayer = CallReplayer(self._modules)
        self._updater: Updater | None = None
        self._steps = 0
        self._step_requests: dict[int, StepRequest] = {}  # by rank, for the next update
        self._collected_contexts: dict[int, int] = {}  # by rank, the latest whose gradients were taken
        self._failure: ServerError | None = None
        self._released = False
        self._updating = False
        # Requests run one at a time, since they share the modules' modes and the random generator.
        self._lock = threading.Condition()

    def answer(self, request: str, steps: int, arguments: tuple[Any, ...]) -> Any:
        with self._lock:
            self._lock.wait_for(lambda: self._steps >= steps or self._released)
            if self._failure is not None and not self._released:
                return self._failure
            try:
                return getattr(self, request)(*arguments)
            except Exception as error:
                refused = isinstance(error, ConfigurationError)
                text = f"{type(error).__name__}: {error}\n\nOn the server:\n{traceback.format_exc()}"
                failure = ServerError(str(error) if refused else text, refused)
                if request == "step":  # nobody is waiting for this answer
                    self._failure = failure
                return failure

    def release(self) -> None:
        """Stop requests from waiting for a step, which may never come once a trainer has failed.

        It returns once requests are sure to be answered. So it does not return while a module's `forward` hangs.
        """
        self._released = True
        while not self._lock.acquire(timeout=_POLL_S):
            if self._updating:  # an update always ends, and then wakes the waiting requests
                return
        self._lock.notify_all()
        self._lock.release()

    @contextmanager
    def locked(self, inner: AbstractContextManager[Any]) -> Iterator[None]:
        with self._lock, inner:
            yield

    def install(self, offered: bulk.Offer, uninitialised: list[str], generator: bytes) -> None:
        self._modules.update(members_of(bulk.take(offered, in_files=False)))
        set_generator(generator)
        for name in uninitialised:
            self._modules[name].reset_parameters()  # type: ignore[operator]

    def forward(self, name: str, message: boundary.Message, call: CallContext) -> Reply:
        versions = [tensor._version for tensor in message.tensors]
        with self._replayer.set_for(name, call, self._tensor):
            (args, kwargs), anchor = boundary.unseal(message, _CPU, self._tensor)
            result = self._modules[name](*args, **kwargs)
            sealed = self._seal(result, call.rank, call.context, anchor)
        generator = generator_state()
        changed = versions != [tensor._version for tensor in message.tensors]
        return Reply(sealed, None if generator == call.generator else generator, changed)

    def read(self, name: str, differentiable: bool, rank: int, context: int | None) -> boundary.Message:
        tensor = self._tensor(name)
        if differentiable:
            tensor.requires_grad_(True)
        with torch.set_grad_enabled(differentiable):
            return self._seal(tensor, rank, context, None)

    def write(self, name: str, offered: bulk.Offer) -> None:
        self._tensor(name).data.copy_(bulk.take(offered, in_files=False))

    def weights(self, names: list[str]) -> bulk.Offer:
        return bulk.offer({name: self._tensor(name).detach() for name in names})

    def build_optimizer(self, offered: bulk.Offer) -> None:
        spec: OptimizerSpec = bulk.take(offered, in_files=False)
        parameters: dict[int, tuple[str, nn.Parameter]] = {}
        for prefix, module in self._modules.items():
            for name, parameter in module.named_parameters(prefix, recurse=False):
                parameters.setdefault(id(parameter), (name, parameter))
        self._updater = Updater(dict(parameters.values()), spec)

    def drop_gradients(self, rank: int) -> None:
        self._update.drop_gradients(rank)

    def accumulated(self) -> bulk.Offer:
        return bulk.offer({name: total / self._trainers for name, total in self._update.accumulated().items()})

    def resume_accumulating(self, offered: bulk.Offer) -> None:
        self._update.resume({name: mean * self._trainers for name, mean in bulk.take(offered, in_files=False).items()})

    def squared_norm(self, groups: list[Group], scale: float, clips: list[Clip]) -> float:
        return self._update.squared_norm(groups, scale, clips)

    def step(self, rank: int, step: StepRequest) -> None:
        self._step_requests[rank] = step
        if len(self._step_requests) == self._trainers:
            step = self._step_requests[0]  # Rank 0's learning rates count.
            self._step_requests = {}
            self._updating = True
            try:
                self._update.step(step)
            finally:
                self._updating = False
                self._steps += 1
                self._replayer.end_update()
                self._lock.notify_all()

    def optimizer_state(self) -> bulk.Offer:
        return bulk.offer(self._update.state() if self._updater else {})

    def load_optimizer_state(self, groups: list[Group], offered: bulk.Offer) -> None:
        self._update.load(groups, bulk.take(offered, in_files=False))

    def _seal(self, value: Any, rank: int, context: int | None, after: Tensor | None) -> boundary.Message:
        if context is None:
            return boundary.seal(value, graph=False)
        collect_at_the_end = partial(Variable._execution_engine.queue_callback, partial(self._collect, rank, context))
        return boundary.seal(value, graph=True, after=after, on_backward=collect_at_the_end)

    def _collect(self, rank: int, context: int) -> None:
        """Take the gradients out of their context, as the last act of the server's part of a backward.

        The trainer's backward has not returned yet, so this saves it two requests. It need not hand the gradients over,
        and it need not ask whether they are finite, since it is told if they are not.
        """
        with self._lock:
            if self._collected_contexts.get(rank) == context:  # each of the graph's messages leads here
                return
            self._collected_contexts[rank] = context
            not_finite_name = self._update.add(rank, dist_autograd.get_gradients(context))
        if not_finite_name is not None:
            rpc.rpc_sync(rank, _note_not_finite, (not_finite_name,))

    @property
    def _update(self) -> Updater:
        if self._updater is None:
            raise LockstepError("The parameter server has no optimizer: it trains only during `fit`.")
        return self._updater

    def _tensor(self, name: str) -> Tensor:
        prefix, _, key = name.rpartition(".")
        return getattr(self._modules[prefix], key)  # looked up anew, since modules assign new tensors to their buffers


_host: Host | None = None

# In a trainer's process: the remote parameters for which its gradients are not finite.
not_finite: list[str] = []


@contextmanager
def hosting(trainers: int) -> Iterator[Callable[[], None]]:
    """Answer requests during the block. Yields the host's `release`."""
    global _host
    _host = host = Host(trainers)
    # The trainers' backwards run side by side, outside the lock. Activation checkpointing sets the random state in
    # them, inside `fork_rng`, so that function must take the lock.
    fork_rng = torch.random.fork_rng
    torch.random.fork_rng = lambda *args, **kwargs: host.locked(fork_rng(*args, **kwargs))  # type: ignore[assignment]
    try:
        yield host.release
    finally:
        _host = None
        torch.random.fork_rng = fork_rng


def answer(request: str, steps: int, *arguments: Any) -> Any:
    """What every RPC from a trainer calls."""
    assert _host is not None
    return _host.answer(request, steps, arguments)


def _note_not_finite(name: str) -> None:
    not_finite.append(name)
