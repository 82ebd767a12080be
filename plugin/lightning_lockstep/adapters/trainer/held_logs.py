"""Holding calls of `self.log` back until their step has ended.

The calls of an attempt that runs out of memory can then be dropped, and those of a batch's parts can be made as one.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import torch

from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.loss_logs import LossLogs, is_same
from lightning_lockstep.gradients.entropy import scalar
from lightning_lockstep.gradients.loss_graph import NO_TERMS
from lightning_lockstep.metrics.means import one_mean
from lightning_lockstep.metrics.pieces import Piece, piece_of, pooled
from lightning_lockstep.metrics.values import reduce_values


class LogCall(NamedTuple):
    """`copy` holds a tensor as it was when it was logged, in case the step goes on to change it in place."""

    arguments: dict[str, Any]
    copy: torch.Tensor | None
    version: int | None

    @property
    def value(self) -> Any:
        given = self.arguments["value"]
        return given if self.copy is None or self.version == _version(given) is not None else self.copy


class _OfPart(NamedTuple):
    arguments: dict[str, Any]  # with a value that has no graph
    samples: int
    piece: Piece | None  # for a number
    as_loss: Piece | None  # if it equals the loss, which on one small part may be chance


class HeldLogs:
    def __init__(self, context: Context, losses: LossLogs) -> None:
        self._context, self._losses, self._divisors = context, losses, context.engine.divisors
        self._signature = inspect.signature(context.lightning.pl.LightningModule.log)
        self._calls: list[LogCall] | None = None

    def patch(self) -> None:
        self._context.patches.wrap(self._context.module, "log", self._log)

    @contextmanager
    def holding(self) -> Iterator[list[LogCall]]:
        self._calls = calls = list[LogCall]()
        try:
            yield calls
        finally:
            self._calls = None

    def release(self, calls: list[LogCall]) -> None:
        for call in calls:
            self._context.module.log(**{**call.arguments, "value": call.value})

    def read(self, calls: list[LogCall], samples: int, loss: Any = None, units: Any = None) -> dict[Any, _OfPart]:
        """Read the values of one part's calls, before its backward. `units` is the weight that came with its loss."""
        found: dict[Any, _OfPart] = {}
        for call in calls:
            name, value, piece, as_loss = call.arguments["name"], call.value, None, None
            if isinstance(value, Real) or (isinstance(value, torch.Tensor) and value.numel() == 1):
                size = call.arguments.get("batch_size")
                read = partial(self._piece, samples if size is None else size, samples)
                piece, as_loss = read(value), read(loss, units) if loss is not None and is_same(value, loss) else None
            arguments = {**call.arguments, "value": value.detach() if isinstance(value, torch.Tensor) else value}
            found[name, sum(key[0] == name for key in found)] = _OfPart(arguments, samples, piece, as_loss)
        return found

    def release_joined(self, parts: list[dict[Any, _OfPart]], rows: int) -> None:
        for key in dict.fromkeys(key for part in parts for key in part):
            arguments, piece = _joined([part[key] for part in parts if key in part], rows)
            with self._losses.told(piece):
                self._context.module.log(**arguments)

    def _piece(self, size: Any, samples: int, value: Any, units: Any = None) -> Piece:
        on_device, reader = self._divisors.stay_on_device, self._divisors.reader
        terms = reader.read(value) if getattr(value, "grad_fn", None) is not None else NO_TERMS
        piece = piece_of(value, terms, scalar(size, on_device), samples, on_device)
        if units is not None and piece.means is None:
            return piece._replace(rest=0.0, means=one_mean(piece.value, scalar(units, on_device), piece.weight))
        return piece

    @torch.compiler.disable
    def _log(self, log: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._calls is None:
            return log(*args, **kwargs)
        _, *named = self._signature.bind(None, *args, **kwargs).arguments.items()
        value = (arguments := dict(named))["value"]
        is_tensor = isinstance(value, torch.Tensor)
        self._calls.append(
            LogCall(arguments, value.clone(), _version(value)) if is_tensor else LogCall(arguments, None, None)
        )


def _joined(parts: list[_OfPart], rows: int) -> tuple[dict[str, Any], Piece | None]:
    """The arguments that the whole batch would have had. A Metric has seen all parts by itself."""
    arguments, pieces = dict(parts[-1].arguments), [part.piece for part in parts if part.piece is not None]
    if len(pieces) < len(parts):
        return arguments, None
    if len(losses := [part.as_loss for part in parts if part.as_loss is not None]) == len(parts):
        pieces = losses
    sizes = [part.arguments.get("batch_size") for part in parts]
    if None not in sizes and not _is_constant(sizes, [part.samples for part in parts], rows):
        arguments["batch_size"] = sum(sizes)
    elif None not in sizes:
        pieces = [Piece(piece.value, part.samples, piece.value) for piece, part in zip(pieces, parts, strict=True)]
    reduction = arguments.get("reduce_fx", "mean")
    reduction = str(getattr(reduction, "__name__", reduction)).lower()
    whole = pooled(pieces) if reduction in ("mean", "avg") else None
    value, like = (
        whole.value if whole else reduce_values(reduction, [piece.value for piece in pieces]),
        arguments["value"],
    )
    if isinstance(like, torch.Tensor):
        dtype = like.dtype if like.is_floating_point() else torch.get_default_dtype()
        value = torch.as_tensor(value, dtype=dtype, device=like.device)
    return {**arguments, "value": value if isinstance(like, torch.Tensor) else float(value)}, whole


def _is_constant(sizes: list[Any], samples: list[int], rows: int) -> bool:
    """Whether `batch_size` is a setting, and no count of what each part held."""
    is_one_number = all(isinstance(size, int) and size == sizes[0] for size in sizes)
    return is_one_number and sizes != samples and (sizes[0] in (1, rows) or len(set(samples)) > 1)


def _version(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version
