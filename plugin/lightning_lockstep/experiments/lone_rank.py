"""One process that holds what a rank would, so that a rank's memory can be measured without the others."""

from typing import Any

import torch
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn
from typing_extensions import override

from lightning_lockstep import LockstepStrategy
from lightning_lockstep.data.structures import move
from lightning_lockstep.parameter_server.selection import select

_CPU = torch.device("cpu")


class LoneRank(SingleDeviceStrategy):
    """Takes the place of `strategy`, and changes the model for good.

    Under a parameter server's strategy the remote submodules stay on the CPU, as they would on the server.
    """

    def __init__(self, device: torch.device, strategy: Strategy) -> None:
        super().__init__(device)
        self.remote = list(getattr(strategy, "remote", ()))
        self._replaced = strategy
        self._second_copy: list[torch.Tensor] = []
        self._remote_depth = 0

    @override
    def model_to_device(self) -> None:
        model = self.model
        assert model is not None
        roots = select(model, self.remote) if self.remote else {}
        for name in roots:
            model.set_submodule(name, nn.Identity())
        model.to(self.root_device)
        if self._holds_gradients_twice():
            trained = [p for p in model.parameters() if p.requires_grad and not nn.parameter.is_lazy(p)]
            self._second_copy = [torch.empty_like(parameter) for parameter in trained]
        for name, root in roots.items():
            model.set_submodule(name, root)
        for module in nn.ModuleList(roots.values()).modules():
            self._keep_on_cpu(module)

    @override
    def teardown(self) -> None:
        self._second_copy = []
        super().teardown()

    def _holds_gradients_twice(self) -> bool:
        """On a GPU, Lockstep's buckets are the gradients, unless the module has a `backward` of its own.

        By default Lightning's `ddp` keeps its buckets beside `.grad`. Distributed Autograd keeps a copy in its context.
        """
        return type(self._replaced) is not LockstepStrategy or is_overridden("backward", self.lightning_module)

    def _keep_on_cpu(self, module: Any) -> None:
        if any(parameter.is_meta for parameter in module.parameters(recurse=False)):
            module.to_empty(device=_CPU, recurse=False).reset_parameters()
        module.register_forward_pre_hook(self._send, prepend=True, with_kwargs=True)
        module.register_forward_hook(self._receive)

    def _send(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        self._remote_depth += 1
        return move((args, kwargs), self.root_device, _CPU)

    def _receive(self, module: nn.Module, args: tuple, output: Any) -> Any:
        self._remote_depth -= 1
        return output if self._remote_depth else move(output, _CPU, self.root_device)
