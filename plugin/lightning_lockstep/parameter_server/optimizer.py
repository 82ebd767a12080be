"""One optimizer in two places: the user's steps the local parameters, and its twin on the server the remote ones."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_lockstep.comm.agreement import Agreement, Scalar
from lightning_lockstep.errors import ConfigurationError, NonFiniteGradientError
from lightning_lockstep.gradients.nonfinite import NonFiniteGuard
from lightning_lockstep.health.notices import Notices
from lightning_lockstep.parameter_server import bulk
from lightning_lockstep.parameter_server.client import Client
from lightning_lockstep.parameter_server.remote_tensor import RemoteTensor
from lightning_lockstep.parameter_server.update import Clip, Group, OptimizerSpec, StepRequest

_PLAIN = (bool, int, float, str, tuple, type(None))


def take_remote_state(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Remove the placeholders' state. Returns what has values: the server creates the state on meta anew."""
    taken = {p.remote_name: optimizer.state.pop(p) for p in list(optimizer.state) if isinstance(p, RemoteTensor)}
    return {
        name: entry
        for name, entry in taken.items()
        if entry and not any(isinstance(value, Tensor) and value.is_meta for value in entry.values())
    }


class SplitOptimizer:
    """Hooks into the user's optimizer, whose groups keep the placeholders. It skips them, as they have no gradient.

    Schedulers therefore work as always, and `state_dict()` numbers the parameters as one process would.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        client: Client,
        agreement: Agreement,
        guard: NonFiniteGuard,
        on_nonfinite: str,
        early_state: Mapping[str, Any],
        scale: Callable[[], Scalar],
    ) -> None:
        """`scale` gives the factor that the trainers' own sums were averaged with."""
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ConfigurationError(
                "LBFGS searches along all parameters at once, and those on the parameter server are out of its reach. "
                "Use an optimizer that updates each parameter from its own gradient."
            )
        self.optimizer = optimizer
        self._scale = scale
        self.fetches_for_state_dict = True
        self._client, self._agreement, self._guard, self._on_nonfinite = client, agreement, guard, on_nonfinite
        self._notices = Notices(agreement.rank)
        self._clips: list[Clip] = []
        self._skip: bool | None = None
        self._skipped_locally = guard.skipped_steps
        state = {**early_state, **take_remote_state(optimizer)}
        if agreement.rank == 0:
            attributes = {k: v for k, v in vars(optimizer).items() if type(v) in _PLAIN}
            spec = OptimizerSpec(type(optimizer), optimizer.defaults, attributes, self._groups())
            client.ask("build_optimizer", bulk.offer(spec))
            if state:
                client.ask("load_optimizer_state", self._groups(), bulk.offer(state))
        agreement.exchange("building the server's optimizer")
        self._handles = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_state_dict_post_hook(self._add_remote_state, prepend=True),
            optimizer.register_load_state_dict_pre_hook(self._split_state),
        ]

    def clip_by_norm(self, limit: float) -> None:
        """All trainers call it. The norm is that of the whole model's gradient."""
        if self._settle():
            return
        local = self._local_parameters()
        remote = self._client.ask("squared_norm", self._groups(), float(self._scale()), self._clips)
        gradients = [p.grad.coalesce().values() if p.grad.is_sparse else p.grad for p in local if p.grad is not None]
        norm = math.sqrt(remote + float(torch.nn.utils.get_total_norm(gradients)) ** 2)
        factor = min(1.0, limit / (norm + 1e-6))  # as in clip_grad_norm_
        self._clips.append(("scale", factor))
        for parameter in local if factor != 1 else ():
            if parameter.grad is not None:
                parameter.grad.mul_(factor)

    def clip_by_value(self, limit: float) -> None:
        self._clips.append(("clamp", limit))
        if local := [p for p in self._local_parameters() if p.grad is not None]:
            torch.nn.utils.clip_grad_value_(local, limit)

    def before_backward(self) -> None:
        if self._clips:
            raise ConfigurationError(
                "Gradients were clipped between the batches of one update, but the parameter server clips only their "
                "sum. Clip in `configure_gradient_clipping`, or with Trainer(gradient_clip_val=...)."
            )

    def zero_grad(self) -> None:
        self._clips, self._skip = [], None
        self._client.zero_grad()

    def fetch_state(self) -> dict[str, Any]:
        return self._client.fetch("optimizer_state")

    def unhook(self) -> None:
        for handle in self._handles:
            handle.remove()

    def close(self, parameters: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        """Make it an ordinary optimizer of `parameters`, which have come home."""
        self.unhook()
        for group in self.optimizer.param_groups:
            group["params"] = [parameters[p.remote_name] if isinstance(p, RemoteTensor) else p for p in group["params"]]
        self.optimizer.state.update({parameters[name]: entry for name, entry in state.items()})

    def _groups(self) -> list[Group]:
        groups = []
        for group in self.optimizer.param_groups:
            options = {key: value for key, value in group.items() if key != "param_names"}
            options = {key: value.cpu() if isinstance(value, Tensor) else value for key, value in options.items()}
            groups.append(
                {**options, "params": [p.remote_name for p in group["params"] if isinstance(p, RemoteTensor)]}
            )
        return groups

    def _local_parameters(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"] if not isinstance(p, RemoteTensor)]

    def _before_step(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
        positional = len(args) > 1 and callable(args[1])
        closure: Callable[[], Any] | None = args[1] if positional else kwargs.get("closure")
        if closure is None:
            self._step_remote()
            return None
        evaluated = False

        def closure_then_step() -> Any:
            nonlocal evaluated
            if evaluated:
                raise ConfigurationError(
                    f"{type(self.optimizer).__name__} evaluates the loss several times a step, which the parameter "
                    "server cannot follow. Use an optimizer that evaluates it once."
                )
            evaluated = True
            loss = closure()
            self._step_remote()
            return loss

        if positional:
            return (args[0], closure_then_step, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_step}

    def _settle(self) -> bool:
        """All trainers call it. Returns, once the server has every gradient, whether this update is left out."""
        if self._skip is None:
            spoiled = self._agreement.exchange("the server's gradients", self._client.settle())
            self._guard.settle()
            self._skip = self._guard.skipped_steps > self._skipped_locally
            sources = [f"rank {rank} (first in '{name}')" for rank, name in enumerate(spoiled) if name]
            if sources and not self._skip and self._on_nonfinite != "ignore":
                self._react(
                    f"A gradient on the parameter server is not finite (NaN or infinity), from {', '.join(sources)}."
                )
            self._skipped_locally = self._guard.skipped_steps
        return self._skip

    def _react(self, finding: str) -> None:
        if self._on_nonfinite == "raise":
            raise NonFiniteGradientError(
                f"{finding} Check that batch and the learning rate, or pass on_nonfinite='skip' to leave it out."
            )
        self._skip = True
        self._guard.skipped_steps += 1
        self._notices.once("non-finite", f"{finding} This update and any more like it are skipped.")

    def _step_remote(self) -> None:
        self._client.gradients_are_ready = False
        skip = self._settle()
        scale = float(self._scale())
        self._client.step(StepRequest(self._groups(), scale, self._clips, skip, torch.get_default_dtype()))
        self._clips, self._skip = [], None
        for parameter in self._local_parameters() if skip else ():
            parameter.grad = None

    def _indices(self, saved: dict[str, Any]) -> dict[int, str]:
        """The remote parameters, by their numbers in a state dict."""
        return {
            index: parameter.remote_name
            for group, packed in zip(self.optimizer.param_groups, saved["param_groups"], strict=False)
            for parameter, index in zip(group["params"], packed["params"], strict=False)
            if isinstance(parameter, RemoteTensor)
        }

    def _add_remote_state(self, _: Any, saved: dict[str, Any]) -> None:
        if self.fetches_for_state_dict:
            remote = self.fetch_state()
            state = {index: remote[name] for index, name in self._indices(saved).items() if name in remote}
            saved["state"] = dict(sorted({**saved["state"], **state}.items()))

    def _split_state(self, _: Any, saved: dict[str, Any]) -> dict[str, Any]:
        names = self._indices(saved)
        if self._agreement.rank == 0:
            state = {name: saved["state"][index] for index, name in names.items() if index in saved["state"]}
            self._client.ask("load_optimizer_state", self._groups(), bulk.offer(state))
        local = {index: entry for index, entry in saved["state"].items() if index not in names}
        return {**saved, "state": copy.deepcopy(local)}  # or it would stay a map of a file that may be written over
