"""The parts of a nest that have rows: tensors, arrays, lists of plain values, and tuples of strings.

Unlike the guesses in `rows.py`, this goes by type alone, so ranks with different numbers of samples read a nest alike.
"""

from collections.abc import Callable, Sequence
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import torch

from lightning_lockstep.data import structures

ARRAYS = (torch.Tensor, np.ndarray)
_PLAIN: dict[type, tuple[type, ...]] = {list: (str, bytes, int, float), tuple: (str, bytes)}


def is_column(value: Any) -> bool:
    if isinstance(value, ARRAYS):
        return value.ndim > 0
    return type(value) in _PLAIN and all(isinstance(item, _PLAIN[type(value)]) for item in value)


def map_leaves(function: Callable[[str, Any], Any], value: Any, path: str = "x") -> Any:
    """Call `function` with the path and value of each column, and of each single value but None."""
    if value is None:
        return None
    if is_column(value) or (items := structures.parts(value)) is None:
        return function(path, value)
    mapped = {key: map_leaves(function, item, f"{path}[{key!r}]") for key, item in items.items()}
    return structures.rebuild(value, mapped)


def leaves_by_path(value: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_leaves(found.setdefault, value)
    return found


def in_turns(lists: Sequence[Sequence[Any]]) -> list[Any]:
    """The first entry of each list, then the second of each, and so on. The lists may differ in length."""
    absent = object()
    return [entry for turn in zip_longest(*lists, fillvalue=absent) for entry in turn if entry is not absent]


def concatenate(columns: Sequence[Any]) -> Any:
    """Join columns along their rows. One without rows may have any shape and dtype."""
    filled = [column for column in columns if len(column)] or [columns[0]]
    if isinstance(filled[0], ARRAYS):
        return torch.cat(filled) if isinstance(filled[0], torch.Tensor) else np.concatenate(filled)
    return type(filled[0])(chain.from_iterable(filled))


def pick_rows(column: Any, rows: np.ndarray) -> Any:
    if isinstance(column, list | tuple):
        return type(column)(column[row] for row in rows)
    if isinstance(column, torch.Tensor):
        return column.index_select(0, torch.from_numpy(rows).to(column.device, non_blocking=True))
    return column[rows]
