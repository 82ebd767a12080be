"""One optimizer in two places: the user's steps the local parameters, and a copy on the server the remote ones."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.engine.step import Engine
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.optim.hooks import UpdateHooks
from lightning_lockstep.parameter_server import bulk
from lightning_lockstep.parameter_server.client import Client
from lightning_lockstep.parameter_server.remote_tensor import RemoteTensor
from lightning_lockstep.parameter_server.update import Clip, Group, OptimizerSpec, StepRequest

_PLAIN = (bool, int, float, str, tuple, type(None))


def take_remote_state(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Remove and return the placeholders' state. State on the meta device is dropped, and the server makes it anew."""
    taken = {p.remote_name: optimizer.state.pop(p) for p in list(optimizer.state) if isinstance(p, RemoteTensor)}
    return {
        name: entry
        for name, entry in taken.items()
        if entry and not any(isinstance(value, Tensor) and value.is_meta for value in entry.values())
    }


class SplitOptimizer:
    """Hooks into the user's optimizer, and has the server's copy follow it.

    The user's groups keep the placeholders, which the optimizer skips since they have no gradient. Schedulers therefore
    work as always, and `state_dict()` numbers the parameters as one process would.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        client: Client,
        engine: Engine,
        on_nonfinite: str,
        early_state: Mapping[str, Any],
    ) -> None:
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ConfigurationError(
                "LBFGS searches along all parameters at once, and those on the parameter server are out of its reach. "
                "Use an optimizer that updates each parameter from its own gradient."
            )
        self.optimizer = optimizer
        self._client = client
        self._engine = engine
        self._on_nonfinite = on_nonfinite
        self._guard = engine.replica.reducer.guard
        self._clips: list[Clip] = []
        self._is_skipped: bool | None = None  # whether the present update is left out, once the trainers have agreed
        self._skipped_steps_seen = self._guard.skipped_steps  # the guard's count as of the previous update
        self._steps_begun = 0  # the optimizer's steps that have begun and are not yet sent to the server
        state = {**early_state, **take_remote_state(optimizer)}
        if client.rank == 0:
            attributes = {k: v for k, v in vars(optimizer).items() if type(v) in _PLAIN}
            spec = OptimizerSpec(type(optimizer), optimizer.defaults, attributes, self._groups())
            client.ask("build_optimizer", bulk.offer(spec))
            if state:
                client.ask("load_optimizer_state", self._groups(), bulk.offer(state))
        engine.agreement.exchange("building the server's optimizer")
        self._handles = [
            optimizer.register_step_pre_hook(self._begin_step),
            optimizer.register_state_dict_post_hook(self._add_remote_state, prepend=True),
            optimizer.register_load_state_dict_pre_hook(self._split_state),
        ]
        self._update_hooks = UpdateHooks(optimizer, self._guard, None, self._on_phase)

    def clip_by_norm(self, limit: float) -> None:
        """All trainers call it. The norm is that of the whole model's gradient."""
        if self._agree_on_skipping():
            return
        local = self._local_parameters()
        remote = self._client.ask("squared_norm", self._groups(), float(self._engine.replica.rounds.scale), self._clips)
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
        self._clips = []
        self._is_skipped = None
        self._client.zero_grad()

    def fetch_state(self) -> dict[str, Any]:
        return self._client.fetch("optimizer_state")

    def unhook(self) -> None:
        self._update_hooks.close()
        for handle in self._handles:
            handle.remove()

    def close(self, parameters: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        """Make it an ordinary optimizer of `parameters`, which are back from the server."""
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

    def _begin_step(self, *_: Any) -> None:
        self._steps_begun += 1

    def _agree_on_skipping(self) -> bool:
        """All trainers call it. Returns, once the server has every gradient, whether this update is left out."""
        if self._is_skipped is None:
            not_finite = self._engine.agreement.exchange("the server's gradients", self._client.take_not_finite())
            self._guard.settle()
            is_rejected_already = self._guard.skipped_steps != self._skipped_steps_seen  # for a local gradient
            if any(not_finite) and not is_rejected_already and self._on_nonfinite != "ignore":
                self._guard.reject(self._engine.committed_step, not_finite)
            self._is_skipped = self._guard.skipped_steps > self._skipped_steps_seen
            self._skipped_steps_seen = self._guard.skipped_steps
        return self._is_skipped

    def _on_phase(self, phase: Phase) -> None:
        if phase is Phase.UPDATE:
            self._step_remote()

    def _step_remote(self) -> None:
        """Called each time that the optimizer's closure has returned."""
        if not self._steps_begun:
            raise ConfigurationError(
                f"{type(self.optimizer).__name__} evaluates the loss several times a step, which the parameter "
                "server cannot follow. Use an optimizer that evaluates it once."
            )
        self._steps_begun -= 1
        skip = self._agree_on_skipping()
        scale = float(self._engine.replica.rounds.scale)
        self._client.step(StepRequest(self._groups(), scale, self._clips, skip, torch.get_default_dtype()))
        self._clips = []
        self._is_skipped = None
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
        if self._client.fetches_for_state_dict:
            remote = self.fetch_state()
            state = {index: remote[name] for index, name in self._indices(saved).items() if name in remote}
            saved["state"] = dict(sorted({**saved["state"], **state}.items()))

    def _split_state(self, _: Any, saved: dict[str, Any]) -> dict[str, Any]:
        names = self._indices(saved)
        if self._client.rank == 0:
            state = {name: saved["state"][index] for index, name in names.items() if index in saved["state"]}
            self._client.ask("load_optimizer_state", self._groups(), bulk.offer(state))
        local = {index: entry for index, entry in saved["state"].items() if index not in names}
        # Without a copy, the state would remain a map of the checkpoint's file, which may be written over.
        return {**saved, "state": copy.deepcopy(local)}
