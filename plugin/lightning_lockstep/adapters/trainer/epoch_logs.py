"""The values that one loop logs for its epoch: merging them, and carrying their totals through a checkpoint."""

from typing import Any

import torch

from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.adapters.trainer.log_entries import Entries, Key, same_key
from lightning_lockstep.adapters.trainer.metrics import Metrics
from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.data.rows import leaves
from lightning_lockstep.metrics.batch_sizes import BatchSizes, constant_size
from lightning_lockstep.metrics.values import reduce_values


class EpochLogs:
    """`keys` and `batch_sizes` cover what this rank has logged since the last merge, and `samples` the whole epoch."""

    def __init__(self, context: Context, metrics: Metrics, results: Any) -> None:
        self._context, self._agreement, self._metrics = context, context.agreement, metrics
        self.results, self._entries = results, Entries(context)
        self.keys: dict[str, Key] = {}
        self.batch_sizes: dict[str, BatchSizes] = {}
        self.samples = 0

    def merge(self) -> None:
        """All ranks call this while the loop is running, and all then read the same values."""
        fresh = {name: key for name, key in self.keys.items() if not self.results[name].has_reset}
        everyone, batch_sizes = zip(*self._agreement.exchange(Phase.LOGS, (fresh, self.batch_sizes)), strict=True)
        self.keys, self.batch_sizes = {}, {}
        self._mention_constant_sizes(batch_sizes)
        if not any(everyone):
            return
        logged: dict[str, list[tuple[int | None, Key]]] = {}
        for rank, theirs in enumerate(everyone):
            for name, key in theirs.items():
                if key.includes(self._agreement.rank):
                    logged.setdefault(name, []).append((rank, key))
        keys = {name: same_key(given) for name, given in logged.items()}
        totals = {name: self._total(self._entries.get(name, key)) for name, key in keys.items()}
        contributions = self._agreement.gather_objects(Phase.LOGS, (totals, self.samples))
        for name, key in keys.items():
            given = [
                (total, samples)
                for rank, (theirs, samples) in enumerate(contributions)
                if (total := theirs.get(name)) is not None and key.includes(rank)
            ]
            result = self.results[name]
            parts: list[Any] = _by_samples(given) if key.by_samples else [part for part, _ in given]
            if result.is_tensor:
                merged, count = _pooled(key, parts)
                if key.reduction == "mean":
                    merged = torch.tensor(merged, dtype=torch.float64) / count
                result._computed = self._entries.tensor(merged, key, result.value)
            else:
                result._computed = self._metrics.compute(result.value, parts)

    def totals(self) -> dict[str, Any]:
        """What this rank has accumulated so far, as tensors and plain containers."""
        totals = {}
        for name, key in self.keys.items():
            result = self.results[name]
            if not result.has_reset and (total := self._total(result)) is not None and _is_plain(total):
                totals[name] = (tuple(key), total)
        return totals

    def restore(self, everyone: list[dict[str, Any]]) -> None:
        """Each rank takes back its own totals, and a share of those of any ranks that are no longer there."""
        everyone = everyone[self._agreement.rank :: self._agreement.size]
        # At an epoch's first batch Lightning resets all totals.
        self._context.trainer._logger_connector._first_loop_iter = False
        keys = {name: Key(*key) for totals in everyone for name, (key, _) in totals.items()}
        for name, key in keys.items():
            result, parts = self._entries.get(name, key), [totals[name][1] for totals in everyone if name in totals]
            if result.is_tensor:
                total, count = _pooled(key, parts)
                result.value, result._update_count = self._entries.tensor(total, key, None), 1
                result.cumulated_batch_size = torch.tensor(int(count), device=result.value.device)
            else:
                self._metrics.absorb(result.value, parts)
        self.keys.update(keys)

    def _total(self, result: Any) -> Any:
        if not result.is_tensor:
            return self._metrics.states(result.value)
        if not result._update_count:
            return None
        return float(result.value.detach()), float(getattr(result, "cumulated_batch_size", 1))

    def _mention_constant_sizes(self, everyone: tuple[dict[str, BatchSizes], ...]) -> None:
        for name in dict.fromkeys(name for theirs in everyone for name in theirs):
            if size := constant_size([theirs[name] for theirs in everyone if name in theirs]):
                self._context.notices.once(
                    "constant batch_size",
                    f"'{name}' was logged with a batch size of {size} whatever a rank's number of samples, so on a "
                    "ragged batch the ranks count alike. If it is a mean over samples, that is not one process's "
                    "value: pass their real number as `batch_size`.",
                )


def _pooled(key: Key, totals: list[tuple[float, float]]) -> tuple[Scalar, float]:
    """Lightning keeps a mean as a weighted sum and a count."""
    values, counts = zip(*totals, strict=True)
    return reduce_values(key.reduction, values), sum(counts)


def _by_samples(given: list[tuple[tuple[float, float], int]]) -> list[tuple[float, float]]:
    """A mean that a rank worked out from the outputs that it collected stands for as many samples as the rank had."""
    if len({samples for _, samples in given}) == 1:
        return [total for total, _ in given]
    return [(value * samples, count * samples) for (value, count), samples in given if samples]


def _is_plain(value: Any) -> bool:
    return all(isinstance(leaf, torch.Tensor | float | int | None) for leaf in leaves(value))
