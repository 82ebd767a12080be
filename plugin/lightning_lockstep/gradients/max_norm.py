"""Embeddings with `max_norm`. Their forward shrinks, in place, the rows that it looks up, and those differ by rank."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.records import Field, Fields, Parts

_ROWS = Field("shrunk rows", None)

Rows = dict[str, tuple[torch.Tensor, torch.Tensor]]  # by table: the numbers of rows, and their values


class ShrunkRows:
    """Passes the rows that each rank has shrunk to all the others, in the next record that the ranks exchange.

    An exchange in the lookup itself would need all ranks to make the same lookups. The values travel, and not only the
    row numbers, since in float32 a row that is shrunk twice can differ from one that is shrunk once.
    """

    def __init__(self, agreement: Agreement) -> None:
        self.layers: dict[str, nn.Embedding | nn.EmbeddingBag] = {}  # by the table's name, the same on all ranks
        self._agreement = agreement
        self._shrunk: dict[str, list[torch.Tensor]] = {}

    def watching(self, name: str, is_standing_in: bool) -> TorchFunctionMode:
        """Wrap the layer's forward. This watches the lookup itself, since a subclass may compute its own indices."""

        def look_up(indices: torch.Tensor, call: Callable[[], Any]) -> Any:
            table = self.layers[name].weight.data
            rows = (indices.values() if indices.is_nested else indices).unique().long()
            rows = rows[(rows >= 0) & (rows < len(table))]  # the layer has its own error for the others
            before = table[rows]
            result = call()
            if is_standing_in:
                table[rows] = before
            elif len(rows := rows[(table[rows] != before).any(1)]):
                self._shrunk.setdefault(name, []).append(rows)
            return result

        return _Lookups(self.layers[name].weight, look_up)

    def outgoing(self) -> Fields:
        return {_ROWS: self._own_rows()} if self._shrunk else {}

    def incoming(self, parts: Parts) -> None:
        if _ROWS.name in parts:
            self._take([part.value for part in parts[_ROWS.name]])

    def share(self) -> None:
        """All ranks call this where no record is due. It has an exchange of its own if there are tables."""
        if self.layers:
            self._take(self._agreement.gather_objects(str(_ROWS.name), self._own_rows()))

    def _own_rows(self) -> Rows:
        numbers = {name: torch.cat(rows).unique() for name, rows in self._shrunk.items()}
        return {name: (rows, self.layers[name].weight.data[rows]) for name, rows in numbers.items()}

    def _take(self, everyone: list[Rows]) -> None:
        self._shrunk = {}
        for theirs in reversed(everyone):  # If several ranks shrank a row, the lowest one's value is kept.
            for name, (rows, values) in theirs.items():
                table = self.layers[name].weight.data  # This bypasses the version counter, since backward may follow.
                table[rows.to(table.device)] = values.to(table.device)


class _Lookups(TorchFunctionMode):
    def __init__(self, table: torch.Tensor, look_up: Callable[[torch.Tensor, Callable[[], Any]], Any]) -> None:
        super().__init__()
        self._table = table
        self._look_up = look_up

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (functional.embedding, functional.embedding_bag) and args[1] is self._table:
            return self._look_up(args[0], lambda: function(*args, **(kwargs or {})))
        return function(*args, **(kwargs or {}))
