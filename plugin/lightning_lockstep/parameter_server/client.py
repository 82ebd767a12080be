"""A trainer's requests to the server, and its backward through Distributed Autograd."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed.autograd as dist_autograd
from torch import Tensor, nn
from torch.distributed import rpc

from lightning_lockstep.errors import ConfigurationError, LockstepError, RankFailedError
from lightning_lockstep.job import deadlines
from lightning_lockstep.job.notices import Notices
from lightning_lockstep.job.world import World
from lightning_lockstep.parameter_server import boundary, bulk, host, remote_tensor
from lightning_lockstep.parameter_server.call_context import CallRecorder, set_generator
from lightning_lockstep.parameter_server.update import StepRequest

_NOTICE_FROM_BYTES = 1 << 20
_TRANSPORT_FAULTS = ("RPCErr", "originated at tensorpipe", "RPC ran for more", "RPC is not currently running")


class _Graph:
    """One batch's distributed graph. Its context is opened by the first remote call."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.context: int | None = None
        self.anchors: list[Tensor] = []
        self.broken = False  # A remote call has raised, so Distributed Autograd would wait for its gradient in vain.
        self.in_backward = False


class Client:
    def __init__(self, world: World, server: str, barrier: Callable[[], None]) -> None:
        self.rank = world.rank
        self.device = world.device
        self.gradients_are_ready = False
        self.fetches_for_state_dict = True
        self._world = world
        self._server = server
        self._barrier = barrier
        self._notices = Notices(world.rank)
        self._steps = 0  # the updates that this trainer has asked for
        self._graph: _Graph | None = None
        self._context = ExitStack()
        self._server_has_gradients = False
        # The copies of remote weights that were handed out, each with its name and its version at that time.
        self._copies: list[tuple[str, Tensor, int]] = []
        host.not_finite.clear()

    def ask(self, request: str, *arguments: Any) -> Any:
        """Call the method of `Host` that `request` names, once the server has made all updates asked for so far."""
        with self.explained():
            return _checked(rpc.rpc_sync(self._server, host.answer, (request, self._steps, *arguments)))

    def fetch(self, request: str, *arguments: Any) -> Any:
        """Make a request that is answered with whole tables. Large ones arrive as maps of temporary files."""
        with self.explained():
            return bulk.take(self.ask(request, *arguments), in_files=True)

    def call(
        self, name: str, members: dict[str, nn.Module], recorder: CallRecorder, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run the module `name` on the server. `members` are it and its descendants."""
        graph = self._joined_graph()
        call = recorder.describe(name, members, graph.context if graph else None)
        message = boundary.seal((args, kwargs), graph=graph is not None, name_of=remote_tensor.name_of)
        try:
            reply: host.Reply = self.ask("forward", name, message, call)
        except BaseException:
            if graph is not None and message.marks is not None:
                graph.broken = True
            raise
        if reply.generator is not None:
            set_generator(reply.generator)  # so dropout draws what it would in one process, wherever it runs
        if reply.changed_its_input:
            self._notices.once(
                ("input", name),
                f"'{name}' changes its input in place, but on the parameter server it has a copy. The trainer's tensor "
                "stays as it was, which matters if it is used again. Use `inplace=False`, or return the new value.",
            )
        return self._unseal(name, reply.result, graph)

    def read(self, name: str, differentiable: bool) -> Tensor:
        """A copy of a remote weight. Its gradient goes back to the server."""
        differentiable = differentiable and torch.is_grad_enabled()
        graph = self._joined_graph() if differentiable else None
        if self._graph is None:  # evaluation never calls `end_batch`, which would release the earlier copies
            self._check_copies()
        message = self.ask("read", name, differentiable, self.rank, graph.context if graph else None)
        copy = self._unseal(name, message, graph)
        if copy.nbytes > _NOTICE_FROM_BYTES:
            self._notices.once(
                name,
                f"'{name}' is used outside its module, which copies its {copy.nbytes >> 20} MiB from the parameter "
                "server every time. Move that code into the `forward` of a remote module.",
            )
        self._copies.append((name, copy, copy._version))
        return copy

    def write(self, name: str, value: Tensor) -> None:
        """All trainers call it, and rank 0's value counts. It waits until all have finished reading the old value."""
        if value.is_meta:
            raise ConfigurationError(f"A tensor on the meta device has no values to copy into '{name}'.")
        self._barrier()
        if self.rank == 0:
            self.ask("write", name, bulk.offer(value.detach()))
        self._barrier()

    def gradient_was_read(self, name: str) -> None:
        if self.gradients_are_ready:
            self._notices.once(
                "gradients",
                f"The gradient of '{name}' stays on the parameter server, so code that reads or clips `.grad` covers "
                "only the trainers' parameters. Trainer(gradient_clip_val=...) and `self.clip_gradients` cover all.",
            )

    def begin_batch(self) -> None:
        """From here to `backward`, this thread's remote calls join one distributed graph."""
        self.end_batch()
        self._graph = _Graph()

    def backward(self, loss: Tensor) -> dict[Tensor, Tensor]:
        """Differentiate on both sides. Returns the local leaves' gradients, unless they are in `.grad` as usual."""
        graph, self._graph = self._graph, None
        if graph is not None and graph.broken:
            raise LockstepError("A remote module raised during this batch, so its loss cannot be differentiated.")
        if graph is None or graph.context is None or not graph.anchors:
            loss.backward()
            return {}
        graph.in_backward = True
        try:
            with self.explained():
                dist_autograd.backward(graph.context, [loss, *graph.anchors])
        except RuntimeError as error:
            if not str(error).endswith("python_error"):
                raise
            raise LockstepError(
                "Python code in backward, such as a hook or an autograd Function, has raised an error, and Distributed "
                "Autograd keeps neither its text nor its traceback. Run with strategy='lockstep' to see them."
            ) from None
        finally:
            graph.in_backward = False
            graph.anchors = []
        self._server_has_gradients = True
        return dist_autograd.get_gradients(graph.context)

    def end_batch(self) -> None:
        """Release the graph."""
        self._graph = None
        self._context.close()
        self._check_copies()

    def zero_grad(self) -> None:
        """Drop this trainer's gradients on the server. Each update does that too, so usually no request is needed."""
        self.gradients_are_ready = False
        if self._server_has_gradients:
            self._server_has_gradients = False
            host.not_finite.clear()
            self.ask("drop_gradients", self.rank)

    def take_not_finite(self) -> str | None:
        """After an update's last backward, name a remote gradient of this trainer that is not finite, if any."""
        not_finite_name = next(iter(host.not_finite), None)
        host.not_finite.clear()
        return not_finite_name

    def step(self, step: StepRequest) -> None:
        """Ask for an update, and return at once so that both sides update in parallel.

        If the server's update fails, the next request raises its error.
        """
        self.gradients_are_ready = False
        self.end_batch()
        with self.explained():
            rpc.rpc_async(self._server, host.answer, ("step", self._steps, self.rank, step))
        self._steps += 1
        self._server_has_gradients = False

    def abandon(self) -> None:
        """Like `end_batch`, for when the Trainer call ends. It does not check for edits to the copies of weights."""
        self._copies.clear()
        self.end_batch()

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Replace RPC's error for a dead server, a closed pipe, with the cause that rank 0 soon reports."""
        try:
            yield
        except RuntimeError as error:
            in_transport = any(word in str(error) for word in _TRANSPORT_FAULTS)
            if isinstance(error, LockstepError) or not in_transport:
                raise
            deadline = time.monotonic() + deadlines.CAUSE_S
            while not self._world.failed and time.monotonic() < deadline:
                time.sleep(0.01)
            self._world.check()
            raise RankFailedError(f"The parameter server does not answer: {error}") from None

    def _check_copies(self) -> None:
        """Raise if a copy of a remote weight was edited in place, since the user meant to edit the weight."""
        copies, self._copies = self._copies, []
        for name, copy, version in copies:
            if copy._version != version:
                raise remote_tensor.edit_refused(name)

    def _joined_graph(self) -> _Graph | None:
        """The graph that a remote call would join now, if any. The first such call opens its context."""
        graph = self._graph
        if graph is None or not torch.is_grad_enabled() or graph.thread != threading.get_ident():
            return None
        if graph.context is None:
            graph.context = self._context.enter_context(dist_autograd.context())
        return graph

    def _unseal(self, name: str, reply: boundary.Message, graph: _Graph | None) -> Any:
        value, anchor = boundary.unseal(reply, self.device, None, partial(_require_backward, name, graph))
        if graph is not None and anchor is not None:
            graph.anchors.append(anchor)
        return value


def _require_backward(name: str, graph: _Graph | None) -> None:
    if graph is None or not graph.in_backward:
        raise ConfigurationError(
            f"Gradients can pass through '{name}', which is on the parameter server, only from the loss that "
            "`training_step` returns, and only if it was called in that step. Detach its output, or keep it local."
        )


def _checked(answer: Any) -> Any:
    if not isinstance(answer, host.ServerError):
        return answer
    if answer.is_refusal:
        raise ConfigurationError(answer.text)
    raise RankFailedError(f"The parameter server raised {answer.text}")
