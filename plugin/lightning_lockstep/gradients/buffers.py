"""Giving all ranks one rank's buffers before each step, as DDP does, except for what `RunningStatistics` pools."""

import zlib
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.flat import copy_all
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.comm.records import MOST_NUMBERS, Field, Fields, Parts, checksum_field, checksums_differ
from lightning_lockstep.gradients import drift, replication
from lightning_lockstep.gradients.batch_norm_layers import BUFFERS
from lightning_lockstep.gradients.running_statistics import RunningStatistics
from lightning_lockstep.job.notices import Notices

_WORD_BYTES = 4  # A record's float64 holds 32 bits exactly.
_ALIGNMENT_BYTES = 16
_CHANGED = Field("buffers changed", 0)
_CHECKSUM = "buffers' checksum"
# On an accelerator a checksum makes the host wait, so it is taken only in the first batches and then now and again.
_FIRST_BATCHES = 3
_BATCHES_BETWEEN_CHECKSUMS = 100


class BufferSync:
    """Buffers ride in the record that ends a batch, unless they are large or on an accelerator.

    The ranks agree on which buffers they have in common whenever any rank's have changed their names, shapes or dtypes.
    One whose shape differs by rank is a cache that grew, and is left alone.

    A checksum in the same record shows whether a rank is about to lose what it wrote, and the user is then told.
    """

    def __init__(
        self, agreement: Agreement, module: nn.Module, notices: Notices, statistics: RunningStatistics
    ) -> None:
        self._statistics = statistics
        self._agreement = agreement
        self._module = module
        self._notices = notices
        self._ignored = replication.ignored_names(module)
        # A *table* is one submodule's `_buffers`. Each is listed with the prefix of its buffers' names.
        self._tables: list[tuple[str, dict[str, torch.Tensor | None]]] = []
        self._description: list[Any] = []  # this rank's names, shapes and dtypes when the ranks last agreed
        self._common: list[str] = []  # the buffers that all ranks have, and that travel after each batch
        self._outgoing: list[torch.Tensor] = []  # their tensors, between `outgoing` and `incoming`
        self._batches_since_sync = 0
        self._reported: set[str] = set()
        self._checksummed: list[int] = []  # the places in `_common` of the buffers that the checksum covers
        # Small buffers on the CPU are copied through `_views` into `_words`, which go into the record as `_field`.
        self._field: Field | None = None
        self._words = np.zeros(0, np.int32)
        self._views: list[torch.Tensor] = []
        self._is_word_checksummed = np.zeros(0, bool)

    def buffers(self) -> dict[str, torch.Tensor]:
        return {
            name: buffer
            for prefix, table in self._tables
            if table
            for key, buffer in table.items()
            if buffer is not None and (name := prefix + key) not in self._ignored
        }

    @torch.no_grad()
    def sync(self, source: int) -> None:
        """All ranks call this between batches. It looks for new layers too, and has exchanges of its own."""
        self._agree_and_broadcast(source)
        self._batches_since_sync = 0

    @torch.no_grad()
    def outgoing(self, source: int, is_standing_in: bool) -> Fields:
        """What this rank puts in the record that ends a batch, after which all have the buffers of `source`."""
        buffers = self.buffers()
        if _describe(buffers) != self._description:
            return {_CHANGED: ()}
        if not self._common:
            return {}
        self._outgoing = [buffers[name] for name in self._common]
        is_source = self._agreement.rank == source
        compares = self._checksum_is_due() and not is_standing_in
        fields: dict[Field, Any] = {}
        if self._field is not None and (is_source or compares):
            copy_all(self._views, self._outgoing)
            if is_source:
                fields[self._field] = self._words
        if compares:
            fields.update(checksum_field(_CHECKSUM, self._checksum()))
        return fields

    @torch.no_grad()
    def incoming(self, source: int, is_standing_in: bool, parts: Parts) -> None:
        """All ranks call this with the record that `outgoing` went into."""
        buffers = self._outgoing
        self._outgoing = []
        self._batches_since_sync += 1
        if _CHANGED.name in parts or checksums_differ(parts, _CHECKSUM):
            self._report_lost_updates(is_standing_in)
            self._agree_and_broadcast(source)
        elif not buffers:
            return
        elif self._field is None:
            replication.broadcast(self._agreement, buffers, source, Phase.BUFFERS)
        elif self._agreement.rank != source:
            self._words[:] = parts[self._field.name][0].value
            replication.overwrite_all(buffers, self._views)

    def _checksum_is_due(self) -> bool:
        if not self._checksummed:
            return False
        if self._agreement.world.device.type == "cpu":
            return True
        batches = self._batches_since_sync
        return batches < _FIRST_BATCHES or batches % _BATCHES_BETWEEN_CHECKSUMS == 0

    def _checksum(self) -> int:
        if self._field is not None:
            return zlib.crc32(self._words[self._is_word_checksummed].data)
        return hash(tuple(drift.checksums([self._outgoing[place] for place in self._checksummed])))

    def _report_lost_updates(self, is_standing_in: bool) -> None:
        """All ranks call this. It names the buffers that differ among those that had samples."""
        self._find_tables()
        may_differ = self._reported | _batch_norm_statistics(self._module)
        buffers = {name: each for name, each in self.buffers().items() if name not in may_differ and _is_plain(each)}
        everyone = self._agreement.exchange(Phase.BUFFERS, None if is_standing_in else drift.describe(buffers))
        names = list(drift.differences([theirs for theirs in everyone if theirs is not None] or [{}]))
        if not names:
            return
        self._reported.update(names)
        listed = ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
        self._notices.once(
            ("lost buffer", names[0]),
            f"The ranks wrote different values to the buffer{'s' * (len(names) > 1)} {listed}. After each batch "
            "all take rank 0's, as under ddp, so the other ranks' updates are thrown away. Update it from all "
            "ranks' samples, with `lightning_lockstep.gather` or an all-reduce, or list it in "
            "`_ddp_params_and_buffers_to_ignore` if each rank is to keep its own.",
        )

    def _agree_and_broadcast(self, source: int) -> None:
        """All ranks call this. They find the buffers that all have, take `source`'s, and choose which ones travel."""
        self._find_tables()
        buffers = self.buffers()
        layers = self._statistics.poolable(self._module)
        always_pooled = {prefix: _is_always_pooled(layer) for prefix, layer in layers.items()}
        everyone = self._agreement.exchange(
            Phase.BUFFERS, (_describe(buffers), always_pooled, self._statistics.is_pending)
        )
        descriptions, always_pooled_by_rank, are_pending = zip(*everyone, strict=True)
        common = _common_names(descriptions)
        statistics = _batch_norm_statistics(self._module)
        # Under Fabric the first sync of an epoch comes after a forward, whose statistics must not be overwritten.
        not_yet_pooled = statistics if any(are_pending) else ()
        sent = [buffers[name] for name in common if name not in not_yet_pooled]
        replication.broadcast(self._agreement, sent, source, Phase.BUFFERS)

        common_layers = {
            prefix: layers[prefix]
            for prefix in always_pooled_by_rank[0]
            if prefix + "running_mean" in common and all(prefix in theirs for theirs in always_pooled_by_rank)
        }
        if not any(are_pending):
            self._statistics.watch(list(common_layers.values()))
        kept_equal_by_pooling = {
            prefix
            for prefix, layer in common_layers.items()
            if self._statistics.watches(layer) and all(theirs[prefix] for theirs in always_pooled_by_rank)
        }
        self._tables = [(prefix, table) for prefix, table in self._tables if prefix not in kept_equal_by_pooling]
        buffers = self.buffers()
        self._description = _describe(buffers)
        self._common = [name for name in common if name in buffers]
        may_differ = self._reported | statistics
        self._checksummed = [place for place, name in enumerate(self._common) if name not in may_differ]
        self._lay_out([buffers[name] for name in self._common])

    def _lay_out(self, buffers: list[torch.Tensor]) -> None:
        """Make room for the buffers in the record. If they cannot travel there, `_field` stays None."""
        sizes_bytes = [-(-buffer.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for buffer in buffers]
        *offsets, total_bytes = accumulate(sizes_bytes, initial=0)
        self._field = None
        self._views = []
        if 0 < total_bytes // _WORD_BYTES < MOST_NUMBERS and self._agreement.world.device.type == "cpu":
            with torch.inference_mode(False):
                flat = torch.zeros(total_bytes, dtype=torch.uint8)
                self._views = [
                    flat[offset : offset + buffer.nbytes].view(buffer.dtype).view(buffer.shape)
                    for offset, buffer in zip(offsets, buffers, strict=True)
                ]
            self._words = flat.numpy().view(np.int32)
            is_checksummed = np.isin(np.arange(len(buffers)), self._checksummed)
            self._is_word_checksummed = np.repeat(is_checksummed, np.array(sizes_bytes) // _WORD_BYTES)
            self._field = Field("buffers", len(self._words))

    def _find_tables(self) -> None:
        """The tables are read anew after each batch, since modules add buffers and assign new tensors to them."""
        self._tables = [(f"{path}." if path else "", owner._buffers) for path, owner in self._module.named_modules()]


def _describe(buffers: dict[str, torch.Tensor]) -> list[Any]:
    """Each buffer's name with its shape and dtype, or with None if it cannot be sent."""
    return [(name, (buffer.shape, buffer.dtype) if _is_plain(buffer) else None) for name, buffer in buffers.items()]


def _common_names(descriptions: Sequence[list[Any]]) -> dict[str, None]:
    """The buffers that can be sent, and have one shape and dtype on all ranks, as a set in rank 0's order."""
    first, *others = map(dict, descriptions)
    return dict.fromkeys(
        name for name, kind in first.items() if kind is not None and all(theirs.get(name) == kind for theirs in others)
    )


def _is_always_pooled(layer: _BatchNorm) -> bool:
    """Whether pooling keeps all of the layer's buffers equal, so that they need not travel after each batch."""
    return layer.training and type(layer).forward is _BatchNorm.forward and len(layer._buffers) == len(BUFFERS)


def _is_plain(buffer: torch.Tensor) -> bool:
    return buffer.layout is torch.strided and not buffer.is_meta


def _batch_norm_statistics(module: nn.Module) -> set[str]:
    """The names of BatchNorm's buffers, which differ by rank until they are pooled."""
    paths = (f"{path}." if path else "" for path, layer in module.named_modules() if isinstance(layer, _BatchNorm))
    return {path + name for path in paths for name in BUFFERS}


class BufferCopy:
    """A module's buffers as they are now. A step may write into them or replace them."""

    def __init__(self, module: nn.Module) -> None:
        self._places = [
            (owner, name, buffer)
            for owner in module.modules()
            for name, buffer in owner._buffers.items()
            if buffer is not None and not (buffer.is_meta or nn.parameter.is_lazy(buffer))
        ]
        self._values = [buffer.detach().clone() for _, _, buffer in self._places]

    def __len__(self) -> int:
        return len(self._places)

    def restore(self) -> None:
        for (owner, name, buffer), values in zip(self._places, self._values, strict=True):
            owner._buffers[name] = buffer if buffer.shape == values.shape else values.clone()
            replication.overwrite(owner._buffers[name], values)  # type: ignore[arg-type]
