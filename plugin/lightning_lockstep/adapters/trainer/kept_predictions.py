"""Noticing a callback that collects predictions in a list, and so ends up with only its rank's."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.data.rows import leaves


def list_lengths(callbacks: Sequence[Any]) -> dict[tuple[int, str], int]:
    return {(id(callback), name): len(entries) for callback, name, entries in _lists(callbacks)}


def mention_kept_predictions(context: Context, before: dict[tuple[int, str], int], batches: int) -> None:
    """After this rank's `batches`, and before the epoch-end hooks can empty a list. `before` is from the start."""
    for callback, name, entries in _lists(context.trainer.callbacks):
        grew_with_batches = 0 < batches == len(entries) - before.get((id(callback), name), 0)
        if grew_with_batches and any(isinstance(leaf, torch.Tensor | np.ndarray) for leaf in leaves(entries[-1])):
            context.notices.once(
                "kept predictions",
                f"{type(callback).__name__}.{name} has collected only this rank's predictions, so a result made "
                "from it lacks the others'. `trainer.predict` returns them all. If a library calls that for you, have "
                "it predict with devices=1. If the callback gathers or saves them, pass return_predictions=False.",
            )


def _lists(callbacks: Sequence[Any]) -> Iterator[tuple[Any, str, list[Any]]]:
    for callback in callbacks:
        for name, value in vars(callback).items():
            if isinstance(value, list):
                yield callback, name, value
