"""The trainer's state that affects a remote module's call: recorded on the trainer, and replayed on the server."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.parameter_server import boundary, remote_tensor
from lightning_lockstep.parameter_server.pickling import TensorByName

Place = tuple[str, str]  # a module's name, and an attribute's

_ABSENT = object()
_STAY_ON_THE_TRAINER = {*vars(nn.Module()), "forward", "state_dict", "_apply"}
_CPU = torch.device("cpu")


class CallContext(NamedTuple):
    """The state in which a trainer makes one remote call.

    Attributes:
        context: The id of Distributed Autograd's context, if the call is part of a graph.
        training: A flag for the module and for each of its descendants.
        trainable: A flag for each of the module's parameters.
        attributes: The modules' plain attributes that were set since the last call.
        generator: The state of the CPU's random generator.
    """

    rank: int
    context: int | None
    grad_enabled: bool
    autocast: torch.dtype | None
    dtype: torch.dtype
    training: bytes
    trainable: bytes
    attributes: boundary.Message | None
    generator: bytes


class CallRecorder:
    """The trainer's side. `modules` are all that are remote, by name, and already hold placeholders."""

    def __init__(self, modules: Mapping[str, nn.Module], rank: int, device: torch.device) -> None:
        self._rank = rank
        self._device_type = device.type
        self._attributes = {id(module): dict(vars(module)) for module in modules.values()}
        self._parts = {id(module): _parts(module) for module in modules.values()}

    def describe(self, name: str, members: Mapping[str, nn.Module], context: int | None) -> CallContext:
        """Record the state for a call of the module `name`. `members` are that module and its descendants."""
        changes: dict[Place, Any] = {}
        for member_name, member in members.items():
            self._require_same_parts(member_name, member)
            changes.update(self._newly_set(member_name, member))
        with torch._C.DisableTorchFunctionSubclass():
            trainable = bytes([parameter.requires_grad for parameter in members[name].parameters()])
        casts = torch.is_autocast_enabled(self._device_type)
        return CallContext(
            rank=self._rank,
            context=context,
            grad_enabled=torch.is_grad_enabled(),
            autocast=torch.get_autocast_dtype(self._device_type) if casts else None,
            dtype=torch.get_default_dtype(),
            training=bytes([member.training for member in members.values()]),
            trainable=trainable,
            attributes=_sealed(changes) if changes else None,
            generator=generator_state(),
        )

    def _newly_set(self, name: str, module: nn.Module) -> dict[Place, Any]:
        """Find the attributes that were set since the last call, such as a dropout rate that a callback anneals."""
        known = self._attributes[id(module)]
        changed = {key: value for key, value in vars(module).items() if known.get(key, _ABSENT) is not value}
        known.update(changed)
        return {(name, key): value for key, value in changed.items() if key not in _STAY_ON_THE_TRAINER}

    def _require_same_parts(self, name: str, module: nn.Module) -> None:
        before = self._parts[id(module)]
        now = _parts(module)
        for key in before.keys() | now.keys():
            if before.get(key) is not now.get(key):
                raise ConfigurationError(
                    f"'{name}.{key}' was replaced, added or removed on a trainer, but '{name}' is on the parameter "
                    "server. Do that before the Trainer call, or change a tensor's values with `copy_`."
                )


def _parts(module: nn.Module) -> dict[str, Any]:
    return dict(chain(module._parameters.items(), module._buffers.items(), module._modules.items()))


def _sealed(changes: dict[Place, Any]) -> boundary.Message:
    message = boundary.seal(changes, graph=False, name_of=remote_tensor.name_of)
    if message.tracked:
        names = ", ".join(f"'{name}.{key}'" for name, key in changes)
        raise ConfigurationError(
            f"A tensor that needs a gradient was set among {names}, and none would come back from the parameter "
            "server. Pass it to the module as an argument."
        )
    return message


class CallReplayer:
    """The server's side. Its modules serve all trainers, but an attribute that one of them sets is that one's own."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        # For each attribute that a trainer has set: its value by trainer, and under None the one it began with.
        self._attributes: dict[Place, dict[int | None, Any]] = {}
        self._rank = 0
        self._in_graphs: set[Tensor] = set()  # the parameters that have been trainable in a graph since the last update

    @contextmanager
    def set_for(self, name: str, call: CallContext, named: TensorByName) -> Iterator[None]:
        """Take on a trainer's state for one call of the module `name`. `named` gives a weight by its name."""
        module = self._modules[name]
        for member, training in zip(module.modules(), call.training, strict=True):
            member.training = bool(training)
        set_generator(call.generator)
        torch.set_default_dtype(call.dtype)
        self._switch_to(call.rank)
        if call.attributes is not None:
            for (member_name, key), value in boundary.unseal(call.attributes, _CPU, named)[0].items():
                attributes = vars(self._modules[member_name])
                self._attributes.setdefault((member_name, key), {None: attributes.get(key, _ABSENT)})
                attributes[key] = value
        with ExitStack() as stack:
            for parameter, trainable in zip(module.parameters(), call.trainable, strict=True):
                parameter.requires_grad_(bool(trainable))
                if trainable and call.context is not None:
                    self._in_graphs.add(parameter)
                elif parameter in self._in_graphs:  # frozen for this call, but an earlier one's backward is to come
                    stack.callback(parameter.requires_grad_, True)
            stack.enter_context(torch.set_grad_enabled(call.grad_enabled))
            if call.autocast is not None:
                stack.enter_context(torch.autocast("cpu", call.autocast))
            yield

    def end_update(self) -> None:
        self._in_graphs.clear()

    def _switch_to(self, rank: int) -> None:
        """Put the previous trainer's attributes away, and give the modules this trainer's."""
        for (name, key), values in self._attributes.items():
            attributes = vars(self._modules[name])
            values[self._rank] = attributes.pop(key, _ABSENT)
            if (value := values.get(rank, values[None])) is not _ABSENT:
                attributes[key] = value
        self._rank = rank


def generator_state() -> bytes:
    return torch.get_rng_state().numpy().tobytes()


def set_generator(state: bytes) -> None:
    torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
