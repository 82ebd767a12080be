"""Reading the samples' lengths that `balance_by` names."""

from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from lightning_lockstep.data.columns import ARRAYS
from lightning_lockstep.data.indices import as_array


class LengthsError(Exception):
    """Its text completes "balance_by cannot balance the loader, since ..."."""


class DataLengths:
    """One data set's lengths. It holds the data set, so that nothing else can come to have its id."""

    def __init__(self, dataset: Any, values: np.ndarray, parts: list["DataLengths"]) -> None:
        self.values = values
        self._dataset = dataset
        self._parts = parts


class LengthReader:
    """Reads each data set's lengths once, and keeps them for as long as a loader holds the result."""

    def __init__(self, balance_by: str | Callable[[Any], Any]) -> None:
        self._balance_by = balance_by
        self._known = WeakValueDictionary[int, DataLengths]()

    def read(self, dataset: Any) -> DataLengths:
        """A Subset or a ConcatDataset that has no lengths of its own gets them from the data sets in it."""
        if not hasattr(dataset, "__len__"):
            raise LengthsError(f"its {type(dataset).__name__} has no __len__")
        known = self._known.get(id(dataset))
        if known is None or len(known.values) != len(dataset):
            known = self._known[id(dataset)] = self._read_anew(dataset)
        return known

    def _read_anew(self, dataset: Any) -> DataLengths:
        try:
            return DataLengths(dataset, _checked(self._ask(dataset), dataset), [])
        except LengthsError:
            if not isinstance(dataset, Subset | ConcatDataset):
                raise
        if isinstance(dataset, Subset):
            whole = self.read(dataset.dataset)
            return DataLengths(dataset, whole.values[as_array(dataset.indices).astype(np.int64)], [whole])
        parts = [self.read(part) for part in dataset.datasets]
        return DataLengths(dataset, np.concatenate([part.values for part in parts]), parts)

    def _ask(self, dataset: Any) -> Any:
        name, kind = self._balance_by, type(dataset).__name__
        if not isinstance(name, str):
            try:
                lengths = name(dataset)
                return list(lengths) if isinstance(lengths, Iterator) else lengths
            except Exception as error:  # The user's function may raise anything.
                raise LengthsError(f"the function raised {error!r} for its {kind}") from error
        columns = getattr(dataset, "column_names", None) or ()
        if name in columns and hasattr(dataset, "with_format"):
            return dataset.with_format("numpy")[name][:]  # This also sets aside a transform of the rows.
        if not hasattr(dataset, name):
            listed = f", only the columns {list(columns)}" if columns else ""
            raise LengthsError(f"its {kind} has no attribute or column {name!r}{listed}")
        found = getattr(dataset, name)
        return found() if callable(found) else found


def _checked(given: Any, dataset: Any) -> np.ndarray:
    kind = type(dataset).__name__
    if given is None:
        raise LengthsError(f"the lengths of its {kind} are None")
    if _holds_sequences(given):
        raise LengthsError(
            f"it finds a sequence for each sample of its {kind}, and not that sequence's length. Name a column or an "
            "attribute of lengths, or give a function such as `lambda data: [len(x) for x in data['input_ids']]`"
        )
    try:
        lengths = np.array(given.tolist() if isinstance(given, torch.Tensor) else given, np.float64)
    except (TypeError, ValueError) as error:
        raise LengthsError(f"the lengths of its {kind} are not one number for each sample ({error})") from None
    if lengths.shape != (len(dataset),):
        found = f"{len(lengths)} lengths" if lengths.ndim == 1 else f"lengths of shape {lengths.shape}"
        raise LengthsError(f"its {kind} has {len(dataset)} samples and {found}")
    if len(bad := np.flatnonzero(~np.isfinite(lengths) | (lengths < 0))):
        value = "missing" if np.isnan(lengths[bad[0]]) else f"{lengths[bad[0]]:g}"
        raise LengthsError(f"the length of sample {bad[0]} of its {kind} is {value}, and must be a number from 0 up")
    return lengths


def _holds_sequences(given: Any) -> bool:
    first = given[0] if _is_sequence(given) and len(given) else None
    return _is_sequence(first)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, ARRAYS) and value.ndim > 0)
