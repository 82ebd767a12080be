"""Switching off causes of a difference. These are changes to torch itself, in processes that end with `verify`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_batch_norm = torch.batch_norm

CallSite = tuple[tuple[str, int, int], ...]


class LossTerm(NamedTuple):
    """A term of the loss, by the call that reduced it to one number.

    `site` has a file, a line and an instruction for each frame, the innermost first. `turn` counts the step's calls
    from there, and -1 stands for them all.
    """

    site: CallSite
    turn: int = -1


@dataclass(frozen=True)
class Conditions:
    """`detached_terms` are terms of the loss that keep their value and give no gradient."""

    replaces_draws: bool = False
    freezes_batch_norm: bool = False
    detached_terms: frozenset[LossTerm] = frozenset()


@functools.cache
def switch_off_dropout() -> torch.library.Library:
    """Switch dropout off for good at the dispatcher, which every layer, function, thread and compiler goes through."""
    aten, library = torch.ops.aten, torch.library.Library("aten", "IMPL")
    operators = [getattr(aten, name + suffix).default for name in _DROPOUTS for suffix in ("", "_")]
    operators += [getattr(getattr(aten, name), overload) for name in _RECURRENT for overload in ("input", "data")]
    for operator in (*operators, aten.scaled_dot_product_attention.default):
        names = [argument.name for argument in operator._schema.arguments]
        place = next(index for index, name in enumerate(names) if name in ("p", "dropout", "dropout_p"))
        for key in ("AutogradCPU", "AutogradCUDA"):
            library.impl(operator, functools.partial(_without_dropout, operator, place), key)
    return library


def _without_dropout(operator: Any, place: int, *args: Any, **kwargs: Any) -> Any:
    return operator.decompose(*(0.0 if index == place else arg for index, arg in enumerate(args)), **kwargs)


def switch_off_tf32() -> None:
    """Have float32 computed in full. TF32, which cuDNN uses by default, rounds as coarsely as float16 does.

    Torch has an older and a newer set of switches, and raises if it finds them in disagreement.
    """
    backends: Any = torch.backends
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = False
    for operator in (backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.conv, backends.mkldnn.rnn):
        operator.fp32_precision = "ieee"


def watch_batch_norm(is_frozen: bool) -> list[float]:
    """Patch `torch.batch_norm`. The returned list gets a checksum of the input of each call that uses batch statistics.

    A layer that is synced across ranks makes no such call. `is_frozen` has all calls use fixed statistics.
    """
    inputs: list[float] = []

    def batch_norm(input: torch.Tensor, *args: Any) -> torch.Tensor:
        weight, bias, mean, variance, training, *rest = args
        if training and is_frozen:
            if mean is None:
                mean, variance = input.new_zeros(input.shape[1]), input.new_ones(input.shape[1])
            return _batch_norm(input, weight, bias, mean, variance, False, *rest)
        if training:
            has_values = type(input) in (torch.Tensor, nn.Parameter)  # a traced tensor has none
            inputs.append(input.detach().double().square().sum().item() if has_values else float("nan"))
        return _batch_norm(input, *args)

    torch.batch_norm = batch_norm  # type: ignore[assignment]
    return inputs


def freeze_layers(module: nn.Module) -> None:
    """Put BatchNorm layers in eval mode, since a synced layer bypasses the patch of `watch_batch_norm`."""
    for layer in module.modules():
        if isinstance(layer, _BatchNorm):
            layer.eval()


def with_constant_draw(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], drawn: Any) -> Any:
    """If `function` draws independent random elements, fill its result `drawn` with a constant from their range."""

    def argument(index: int, name: str, default: Any) -> Any:
        return kwargs.get(name, args[index] if index < len(args) else default)

    match getattr(function, "__name__", None):
        case "rand" | "rand_like" | "randn" | "randn_like" | "exponential_":
            value = 0.6
        case "uniform_":
            value = 0.4 * argument(1, "from", 0) + 0.6 * argument(2, "to", 1)
        case "normal_":
            value = argument(1, "mean", 0) + 0.6 * argument(2, "std", 1)
        case "normal":
            value = argument(0, "mean", 0) + 0.6 * argument(1, "std", 1)
        case "bernoulli" | "bernoulli_":
            value = 1
        case "randint" | "randint_like":
            bounds = [0, *(each for each in (*args, kwargs.get("low"), kwargs.get("high")) if isinstance(each, int))]
            value = (bounds[-2] + bounds[-1]) // 2
        case _:
            return drawn
    drawn.data.copy_(torch.as_tensor(value).detach())
    return drawn
