"""Pickling a value without its tensors, so that those can travel in another way."""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
from torch import Tensor

TensorByName = Callable[[str], Tensor]


class SkeletonPickler(cloudpickle.Pickler):
    """Writes a value's *skeleton*, which has an index into `tensors` in the place of each tensor.

    A tensor for which `name_of` gives a name is written as that name, and is not collected.
    """

    def __init__(self, file: io.BytesIO, name_of: Callable[[Tensor], str | None] = lambda _: None) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Tensor] = []
        self._name_of = name_of
        self._index_of: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | str | None:
        if not isinstance(value, Tensor):
            return None
        if (name := self._name_of(value)) is not None:
            return name
        # A tensor that occurs twice must arrive as one object, for tied weights and for attention's fast path.
        if id(value) not in self._index_of:
            self._index_of[id(value)] = len(self.tensors)
            self.tensors.append(value)
        return self._index_of[id(value)]


class SkeletonUnpickler(pickle.Unpickler):
    def __init__(self, skeleton: bytes, tensors: Sequence[Tensor], named: TensorByName | None = None) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._tensors = tensors
        self._named = named

    def persistent_load(self, key: int | str) -> Tensor:
        if isinstance(key, int):
            return self._tensors[key]
        assert self._named is not None
        return self._named(key)
