"""Giving BatchNorm layers that are not synced the running statistics of all ranks' samples.

The layers run as they are. What they did to their buffers rides in the next record, and every rank then makes the
update that one process would have made from the joined inputs. A *pass* holds at most one call of each layer, so a
layer that is called twice makes two passes, which are pooled one after the other.

Compiled code makes its calls out of sight. The layers' counters still show them, and their inputs are taken to have as
many values for each sample as when the step last ran eagerly.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.device_numbers import Weighted
from lightning_lockstep.comm.records import MOST_NUMBERS, Field, Fields, Parts
from lightning_lockstep.compiler import keep_from_compiler
from lightning_lockstep.gradients import replication
from lightning_lockstep.gradients.batch_norm_layers import BUFFERS, LayerBuffers, WatchedCall, has_buffers
from lightning_lockstep.gradients.batch_norm_pooling import CUMULATIVE, Array, Statistics

_NAME = "running statistics"
# The record must stay small. Calls beyond the last pass share it, and are pooled as if they were one.
_FEWEST_PASSES = 8
_MOST_PASSES = 256


class Samples(NamedTuple):
    """What this rank is running."""

    rows: int
    are_own: bool  # False on a stand-in, whose samples are a copy of another rank's


class RunningStatistics:
    """A `RecordContributor`. `samples` gives None between batches, when a call counts as the user's edit.

    The layers in `synced` get all ranks' statistics by themselves.
    """

    def __init__(self, agreement: Agreement, samples: Callable[[], Samples | None]) -> None:
        self.synced = WeakSet[nn.Module]()
        self._world = agreement.world
        self._samples = samples
        self._layers: list[_BatchNorm] = []
        self._buffers = LayerBuffers([], self._world.device)
        # The rest goes by a layer's index. This is the number of values that a sample last gave each of its channels.
        self._per_sample: dict[int, float] = {}
        self._unseen: dict[int, float] = {}  # the same, for the layers that this step may be calling in compiled code
        self._calls: dict[int, tuple[int, float | None]] = {}  # of this pass, each with its count and its momentum
        self._start: Statistics | None = None  # before the first pass
        self._latest: Statistics | None = None  # before this pass
        self._versions: list[int] = []  # of the counters, before this pass
        self._passes: list[tuple[Array, Statistics]] = []  # each with its terms, and its change on this rank
        self._next_pass = 0

    @property
    def is_pending(self) -> bool:
        """Whether the buffers hold calls that have yet to be pooled."""
        return bool(self._passes or self._calls) or self._has_unseen_calls()

    def poolable(self, module: nn.Module) -> dict[str, _BatchNorm]:
        """By the prefix of their buffers' names, the layers of `module` that `watch` can take."""
        ignored, found = replication.ignored_names(module), {}
        for path, layer in module.named_modules():
            if not isinstance(layer, _BatchNorm) or isinstance(layer, nn.SyncBatchNorm) or layer in self.synced:
                continue
            prefix = f"{path}." if path else ""
            if has_buffers(layer, self._world.device) and ignored.isdisjoint(prefix + name for name in BUFFERS):
                found[prefix] = layer
        return found

    def watch(self, layers: Sequence[_BatchNorm]) -> None:
        """All ranks call this with the same layers, which take the place of the earlier ones."""
        if list(layers) == self._layers:
            return
        self.forget()
        self._buffers = LayerBuffers.of(layers, self._world.device)
        for layer in self._layers:
            WatchedCall.remove(layer)
        self._layers = list(layers)
        self._per_sample = {}
        for index, layer in enumerate(self._layers):
            WatchedCall(layer, partial(self._note_call, index))

    def watches(self, layer: _BatchNorm) -> bool:
        return layer in self._layers

    def begin_step(self) -> None:
        """Call this before the user's step, which may run compiled code."""
        if not (self._passes or self._calls):
            self.forget()
            if any(layer.training for layer in self._layers):
                self._read_start()
        self._unseen = self._per_sample.copy()

    def end_step(self) -> None:
        """From here on, a change of the buffers that no visible call has made is the user's edit."""
        if self._calls or self._has_unseen_calls():
            self._end_pass()
        self._unseen = {}

    def end_part(self) -> None:
        """A batch that runs in parts calls this after each. They are pooled as ranks are."""
        if self._start is not None:
            self._end_pass()
            self._buffers.write(self._start)
            self._latest = self._start
            self._next_pass = 0

    def forget(self) -> None:
        """Take the buffers as they are, with nothing to pool."""
        self._start = None
        self._latest = None
        self._calls = {}
        self._unseen = {}
        self._passes = []
        self._next_pass = 0

    def outgoing(self) -> Fields:
        if self._calls or self._has_unseen_calls():
            self._end_pass()
        return {self._field(number): self._for_record(terms) for number, (terms, _) in enumerate(self._passes)}

    def incoming(self, parts: Parts) -> None:
        if (_NAME, 0) not in parts or (self._start is None and not self._read_start()):
            return
        running, number = self._start, 0
        assert running is not None
        while given := [part.value for part in parts.get((_NAME, number), ()) if part.field == self._field(number)]:
            own_change = self._passes[number][1] if number < len(self._passes) else None
            running = self._buffers.pooling.update(running, self._sum_of(given), own_change)
            number += 1
        self._world.note_input()
        self._buffers.write(running)
        unseen = self._unseen
        self.forget()
        if unseen and self._read_start():  # A manual step goes on after its backward.
            self._unseen = unseen

    def _note_call(self, index: int, layer: _BatchNorm, x: Tensor) -> None:
        if self._start is None and (self._samples() is None or not self._read_start()):
            return
        counter = layer._buffers["num_batches_tracked"]
        if counter is not self._buffers.counters[index]:  # `torch.func.functional_call` has put another there.
            return
        if counter._version != self._versions[index]:  # The layer has run in this pass already, so another begins.
            self._unseen.pop(index, None)
            most = max(_FEWEST_PASSES, min(_MOST_PASSES, 2 * MOST_NUMBERS // self._buffers.pooling.size))
            if self._next_pass + 1 < most:
                self._end_pass()
        self._calls[index] = x.numel() // layer.num_features, layer.momentum

    def _has_unseen_calls(self) -> bool:
        return bool(self._unseen) and self._start is not None and self._buffers.versions() != self._versions

    def _read_start(self) -> bool:
        """Read the buffers as they are before the first pass.

        Returns False if there are no layers, or they have left the device or stopped tracking.
        """
        if not self._layers:
            return False
        if not self._buffers.are_those_of(self._layers):
            if not all(has_buffers(layer, self._world.device) for layer in self._layers):
                return False
            self._buffers = LayerBuffers.of(self._layers, self._world.device)
        self._start = self._latest = self._buffers.read()
        self._versions = self._buffers.versions()
        return True

    def _end_pass(self) -> None:
        """Turn the change in the buffers since the pass began into this rank's terms for the record."""
        samples = self._samples() or Samples(rows=0, are_own=False)
        before = self._latest
        layers = self._layers
        assert before is not None
        self._per_sample |= {index: count / (samples.rows or 1) for index, (count, _) in self._calls.items()}
        self._unseen = {index: n for index, n in self._unseen.items() if index not in self._calls}
        counts, momenta = [0.0] * len(layers), [0.0] * len(layers)
        if samples.are_own:
            unseen = {i: (n * samples.rows, layers[i].momentum) for i, n in self._unseen.items() if layers[i].training}
            for index, (count, momentum) in (unseen | self._calls).items():
                counts[index] = count
                momenta[index] = CUMULATIVE if momentum is None else momentum
        self._calls = {}
        self._latest = self._buffers.read()
        self._versions = self._buffers.versions()
        terms, change = self._buffers.pooling.terms(before, self._latest, counts, momenta)
        if self._next_pass < len(self._passes):
            self._passes[self._next_pass] = self._passes[self._next_pass][0] + terms, change
        else:
            self._passes.append((terms, change))
        self._next_pass += 1

    def _for_record(self, terms: Array) -> Any:
        if self._world.defers_collectives:
            return Weighted(terms)
        return terms.cpu().numpy() if isinstance(terms, Tensor) else terms

    def _sum_of(self, given: list[Any]) -> Array:
        if self._world.defers_collectives:
            return given[0].weighted_sum
        return self._buffers.pooling.on_device(sum(given[1:], given[0]))

    def _field(self, number: int) -> Field:
        on_device = self._world.defers_collectives  # There a field has a weight too.
        return Field((_NAME, number), self._buffers.pooling.size + on_device, on_device=on_device)


keep_from_compiler(RunningStatistics._note_call, with_callees=True)
