"""`balance_by`: which loaders and batches are divided by work, and not by count."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from lightning_lockstep.data.batching import Batching, difference
from lightning_lockstep.data.division import Division, divide
from lightning_lockstep.data.indices import as_array
from lightning_lockstep.data.lengths import DataLengths, LengthReader, LengthsError
from lightning_lockstep.errors import ConfigurationError, ReplicaMismatchError


class LoaderLengths:
    """The lengths of one loader's samples. `name` is for messages, as in "train loader".

    `paired` are the loaders whose samples go with this one's by position, itself among them.
    """

    def __init__(self, reader: LengthReader, dataset: Any, name: str) -> None:
        self.name = name
        self.paired = [self]
        self._reader = reader
        self._dataset = dataset
        self._lengths: DataLengths | None = None
        self._checksum = 0

    def refresh(self) -> int:
        """Before each pass, since a hook may have changed the data set. Returns a checksum for `check`."""
        try:
            lengths = self._reader.read(self._dataset)
        except LengthsError as error:
            raise self.refusal(str(error)) from error.__cause__
        if lengths is not self._lengths:
            self._lengths = lengths
            self._checksum = zlib.crc32(lengths.values.tobytes())
        return self._checksum

    def check(self, everyone: Sequence[Batching]) -> None:
        """Raise unless all ranks can come to the same division of each batch."""
        if everyone[0].keeps_own:
            raise self.refusal(
                "each rank has a sampler of its own. Leave out the DistributedSampler and use_distributed_sampler=False"
            )
        if found := difference([each.batch_size for each in everyone]):
            raise self.refusal(f"its batch size is {found}, and balancing would overrule that. Give all ranks the same")
        if found := difference([f"{each.lengths_checksum:08x}" for each in everyone]):
            raise ReplicaMismatchError(
                f"The lengths that balance_by finds for the {self.name} differ by rank: their checksum is {found}. "
                "Compute them in the same way on all ranks, without random numbers."
            )

    def of(self, indices: list[Any]) -> np.ndarray:
        """The lengths of these samples, with a row for each paired loader."""
        try:
            places = as_array(indices)
            if places.ndim == 1 and places.dtype.kind in "iu":
                return np.stack([each._lengths.values[places] for each in self.paired if each._lengths is not None])
        except (IndexError, ValueError):
            pass
        raise self.refusal(f"its sampler yields {indices[:3]!r}, which are not all positions in the data set")

    def refusal(self, reason: str) -> ConfigurationError:
        return ConfigurationError(f"balance_by cannot balance the {self.name}, since {reason}.")

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the loader takes no part in the run, and does not balance."""
        return type(None), ()


class Balancing(NamedTuple):
    """How the batches of one stage are balanced. All ranks get the same answers from its functions.

    `obstacle` says why the stage must be left unbalanced from now on, if it must. `tries_first` says to leave the next
    pass's first batch unbalanced, since only running a step shows whether there is an obstacle. `least_samples` is the
    fewest samples that a rank should have.
    """

    cost: str
    obstacle: Callable[[], str | None]
    least_samples: Callable[[], int]
    tries_first: Callable[[], bool]

    def divide(self, lengths: np.ndarray, plain_counts: list[int], least: int) -> Division | None:
        owners = divide(lengths, plain_counts, self.cost, least)
        return None if owners is None else Division(owners, lengths.sum(axis=0), plain_counts)


def least_samples(modules: Iterable[nn.Module], trains: bool) -> int:
    """BatchNorm may refuse a single sample whenever it normalises by the batch's own statistics."""
    layers = (layer for module in modules for layer in module.modules())
    norms = (layer for layer in layers if isinstance(layer, nn.modules.batchnorm._BatchNorm))
    return 2 if any(trains or layer.training or not layer.track_running_stats for layer in norms) else 1
