"""The placeholder that a trainer holds for a remote weight."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from lightning_lockstep.errors import ConfigurationError

_NEED_NO_VALUES = {
    *("__get__", "__set__", "__hash__", "__len__", "__dir__", "size", "dim", "ndimension", "numel", "nelement"),
    *("stride", "storage_offset", "element_size", "is_floating_point", "is_complex", "is_contiguous", "is_inference"),
    *("get_device", "untyped_storage", "data_ptr", "requires_grad_"),
    *("empty_like", "zeros_like", "ones_like", "full_like"),  # Adagrad makes its state in its constructor
}
_HOOKS = ("register_hook", "register_post_accumulate_grad_hook")
_VIEWS = ("T", "mT", "H", "mH", "real", "imag")


class WeightSource(Protocol):
    """The trainer's way to the real weights."""

    device: torch.device

    def read(self, name: str, differentiable: bool) -> Tensor: ...

    def write(self, name: str, value: Tensor) -> None: ...

    def gradient_was_read(self, name: str) -> None: ...


class RemoteTensor(Tensor):
    """A tensor on the meta device with a remote weight's shape, dtype and place in `parameters()`.

    `configure_optimizers` groups it like any other. Code that computes with it gets a copy from the server.
    """

    remote_name: str
    source: WeightSource

    @staticmethod
    def of(tensor: Tensor, name: str, source: WeightSource) -> "RemoteTensor":
        empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        placeholder = Tensor._make_subclass(RemoteTensor, empty, tensor.requires_grad)
        vars(placeholder).update(
            vars(tensor), remote_name=name, source=source, _is_param=isinstance(tensor, nn.Parameter)
        )
        return placeholder

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        # Reading `tensor.grad`, say, arrives as the `__get__` of a descriptor that has the attribute's name.
        attribute = getattr(getattr(function, "__self__", None), "__name__", None)
        first = args[0] if args and isinstance(args[0], RemoteTensor) else None
        with torch._C.DisableTorchFunctionSubclass():
            if first is not None:
                if (name, attribute) == ("__get__", "grad"):
                    first.source.gradient_was_read(first.remote_name)
                if name == "detach" or (name, attribute) == ("__get__", "data"):
                    empty = torch.empty(first.shape, dtype=first.dtype, device="meta")
                    return RemoteTensor.of(empty, first.remote_name, first.source)
                if (name, attribute) == ("__set__", "data") or name == "copy_":
                    first.source.write(first.remote_name, _values_of(args[1]))
                    return first
                if name in _HOOKS:
                    raise hook_refused(first.remote_name)
                if name in _NEED_NO_VALUES and attribute not in _VIEWS:
                    return function(*args, **kwargs)
                if name == "new" or name.startswith("new_"):
                    return function(torch.empty(0, dtype=first.dtype, device=first.source.device), *args[1:], **kwargs)
                if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
                    raise edit_refused(first.remote_name)
            args, kwargs = pytree.tree_map_only(
                RemoteTensor, lambda t: t.source.read(t.remote_name, t.requires_grad), (args, kwargs)
            )
        return function(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<'{self.remote_name}' of shape {tuple(self.shape)}, on the parameter server>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        raise self._cannot_be_copied()

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise self._cannot_be_copied()

    def _cannot_be_copied(self) -> ConfigurationError:
        return ConfigurationError(
            f"'{self.remote_name}' is on the parameter server, so its module cannot be copied or pickled during a "
            "Trainer call. Use `state_dict()`, which fetches the weights."
        )


def _values_of(tensor: Tensor) -> Tensor:
    return tensor.source.read(tensor.remote_name, False) if isinstance(tensor, RemoteTensor) else tensor


def name_of(tensor: Tensor) -> str | None:
    return tensor.remote_name if isinstance(tensor, RemoteTensor) else None


def hook_refused(name: str) -> ConfigurationError:
    return ConfigurationError(
        f"A gradient hook on '{name}' would never run, since that weight's gradient stays on the parameter server. "
        "Register it inside the remote module's `forward`, or keep the module on the trainers."
    )


def edit_refused(name: str) -> ConfigurationError:
    return ConfigurationError(
        f"'{name}' is on the parameter server, and a trainer's edit in place would not reach it. Edit it inside the "
        "remote module's `forward`, or replace all of it with `copy_` or `load_state_dict`."
    )
