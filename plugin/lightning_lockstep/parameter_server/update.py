"""The server's side of a training step: the trainers' gradients, and an ordinary optimizer."""

import inspect
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.gradients import sparse

# A parameter group with names in place of its remote parameters, and without the others.
Group = dict[str, Any]
Clip = tuple[Literal["scale", "clamp"], float]


class OptimizerSpec(NamedTuple):
    """What the server needs to build an optimizer like the trainers'."""

    kind: type[torch.optim.Optimizer]
    defaults: dict[str, Any]
    attributes: dict[str, Any]
    groups: list[Group]


class StepRequest(NamedTuple):
    """`scale` turns the sum of the trainers' gradients into one process's. With `skip`, they are dropped."""

    groups: list[Group]
    scale: float
    clips: list[Clip]
    skip: bool
    default_dtype: torch.dtype  # optimizers count their steps in it


class Updater:
    def __init__(self, parameters: Mapping[str, nn.Parameter], spec: OptimizerSpec) -> None:
        self._parameters = parameters
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._pending: dict[int, dict[str, Tensor]] = {}  # the gradients that are not yet in `.grad`, by rank and name
        accepted = inspect.signature(spec.kind).parameters
        arguments = {key: value for key, value in spec.defaults.items() if key in accepted}
        try:
            self.optimizer = spec.kind([self._resolve(group) for group in spec.groups], **arguments)  # type: ignore[call-arg]
        except TypeError as error:
            raise ConfigurationError(
                f"The parameter server cannot build {spec.kind.__name__}(groups, **optimizer.defaults): {error}. "
                "Use an optimizer that takes its parameter groups and the options in its `defaults`."
            ) from None
        self.optimizer.defaults.update(spec.defaults)
        vars(self.optimizer).update(spec.attributes)

    def add(self, rank: int, gradients: Mapping[Tensor, Tensor]) -> str | None:
        """Keep one backward's gradients. Returns the name of the first that is not finite."""
        pending = self._pending.setdefault(rank, {})
        not_finite_name = None
        for parameter, gradient in gradients.items():
            if (name := self._names.get(id(parameter))) is not None:
                if gradient.is_sparse:  # its values may be another gradient's too, and are scaled in place later
                    gradient = gradient.clone()
                pending[name] = _add(pending.get(name), gradient)
                if not_finite_name is None and not sparse.is_finite(gradient):
                    not_finite_name = name
        return not_finite_name

    def accumulated(self) -> dict[str, Tensor]:
        """The sum of the trainers' gradients so far, for a checkpoint between the batches of one update."""
        total: dict[str, Tensor] = {}
        for _, gradients in sorted(self._pending.items()):
            for name, gradient in gradients.items():
                total[name] = _add(total[name], gradient) if name in total else gradient.clone()
        return total

    def resume(self, total: Mapping[str, Tensor]) -> None:
        self._pending = {0: dict(total)}

    def drop_gradients(self, rank: int) -> None:
        self._pending.pop(rank, None)
        self._clear_grads()

    def squared_norm(self, groups: list[Group], scale: float, clips: list[Clip]) -> float:
        """Give the squared norm of the averaged gradient after `clips`. Every trainer's must have been added."""
        self._sum_into_grads(scale)
        total = 0.0
        for name in (name for group in groups for name in group["params"]):
            if (gradient := self._parameters[name].grad) is not None:
                values = gradient.coalesce().values() if gradient.is_sparse else gradient
                total += float(torch.linalg.vector_norm(_clipped(values.clone(), clips) if clips else values)) ** 2
        return total

    def step(self, step: StepRequest) -> None:
        try:
            if not step.skip:
                self._set_groups(step.groups)
                self._sum_into_grads(step.scale)
                for parameter in self._parameters.values() if step.clips else ():
                    if (gradient := parameter.grad) is not None:
                        parameter.grad = gradient = gradient.coalesce() if gradient.is_sparse else gradient
                        _clipped(sparse.values_of(gradient), step.clips)
                torch.set_default_dtype(step.default_dtype)
                self.optimizer.step()
        finally:
            self._pending.clear()
            self._clear_grads()

    def state(self) -> dict[str, Any]:
        state = self.optimizer.state
        return {name: state[parameter] for name, parameter in self._parameters.items() if state.get(parameter)}

    def load(self, groups: list[Group], state: Mapping[str, Any]) -> None:
        """Load the state through `load_state_dict`, which converts dtypes and upgrades old checkpoints."""
        self._set_groups(groups)
        saved = self.optimizer.state_dict()
        names = [name for group in groups for name in group["params"]]
        saved["state"] = {index: state[name] for index, name in enumerate(names) if name in state}
        self.optimizer.load_state_dict(saved)

    def _resolve(self, group: Group) -> dict[str, Any]:
        return {**group, "params": [self._parameters[name] for name in group["params"]]}

    def _set_groups(self, groups: list[Group]) -> None:
        """Take on the trainers' learning rates, and any group that they have added."""
        self.optimizer.param_groups[:] = map(self._resolve, groups)

    def _sum_into_grads(self, scale: float) -> None:
        """Sum the trainers' gradients in rank order, so that a run can be repeated bit for bit."""
        if not self._pending:  # they have been summed for a norm
            return
        for rank in sorted(self._pending):
            for name, gradient in self._pending.pop(rank).items():
                self._parameters[name].grad = _add(self._parameters[name].grad, gradient)
        for parameter in self._parameters.values() if scale != 1 else ():
            if parameter.grad is not None:
                sparse.values_of(parameter.grad).mul_(scale)

    def _clear_grads(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None


def _add(total: Tensor | None, gradient: Tensor) -> Tensor:
    if total is None:
        return gradient
    return gradient + total if total.is_sparse else total.add_(gradient)


def _clipped(values: Tensor, clips: list[Clip]) -> Tensor:
    for how, amount in clips:
        if how == "clamp":
            values.clamp_(-amount, amount)
        elif amount != 1:
            values.mul_(amount)
    return values
