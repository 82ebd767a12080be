"""Lightning's entries for logged names, which a rank must also have for what only other ranks logged."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torchmetrics import Metric

from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.errors import ConfigurationError

SETTINGS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx")


class Key(NamedTuple):
    """Enough about a logged name for a rank that has not logged it. Checkpoints hold it as a tuple."""

    settings: tuple[Any, ...]
    dataloader_idx: int | None
    reduction: str
    metric_attribute: str | None
    is_double: bool
    ranks: tuple[int, ...] | None
    by_samples: bool = False

    def includes(self, rank: int) -> bool:
        """Whether the rank is in the `sync_dist_group` that the name was logged with."""
        return self.ranks is None or rank in self.ranks


def same_key(given: Sequence[tuple[int | None, Key]]) -> Key:
    """The key that these ranks logged one name with."""
    first_rank, first = given[0]
    for rank, key in given:
        if first[:4] != key[:4]:
            raise ConfigurationError(
                f"self.log({key.settings[1]!r}, ...) has other arguments on rank {rank} than on rank {first_rank}. "
                "Use the same on all ranks, or different names."
            )
    return first


class Entries:
    """Finds and makes Lightning's entries in the results of the loop that is running."""

    def __init__(self, context: Context) -> None:
        self._context, self._rank, self._device = context, context.agreement.rank, context.agreement.world.device
        self._result = context.lightning.result

    def get(self, name: str, key: Key) -> Any:
        """The entry for this name, which is made if this rank has not logged it."""
        results = self._context.trainer._results
        if name not in results:
            meta = self._result._Metadata(
                **dict(zip(SETTINGS, key.settings, strict=True)),
                reduce_fx=getattr(torch, key.reduction),
                dataloader_idx=key.dataloader_idx,
                metric_attribute=key.metric_attribute,
            )
            meta.sync = self._result._Sync(fn=self._result._Sync.no_op)
            results[name] = self._result._ResultMetric(meta, key.metric_attribute is None).to(self._device)
            if key.metric_attribute is not None:
                results[name].value = self._metric_named(key.metric_attribute)
        results[name].has_reset = False
        return results[name]

    def tensor(self, value: Scalar, key: Key, own: torch.Tensor | None) -> torch.Tensor:
        """A merged value as Lightning would hold it. With `enable_graph`, it keeps the graph of this rank's own."""
        dtype = torch.float64 if key.is_double else self._result._get_default_dtype()
        merged = torch.as_tensor(value, dtype=dtype, device=self._device)
        return merged + (own - own.detach()) if own is not None and own.requires_grad else merged

    def _metric_named(self, attribute: str) -> Metric:
        metric = dict(self._context.module.named_modules()).get(attribute)
        if not isinstance(metric, Metric):
            raise ConfigurationError(
                f"Another rank logged the Metric '{attribute}', which is not a submodule on rank {self._rank}. "
                "Make it an attribute of the LightningModule on every rank."
            )
        return metric
