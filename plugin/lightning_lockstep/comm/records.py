"""Records, which are what the ranks exchange in every step.

A record is one vector of float64s, which the ranks add up, so its size does not depend on the number of ranks. It has:

1. Four numbers that say where the rank is, so that ranks which have parted ways notice it.
2. A flag that asks for a second round.
3. The *header*, a NamedTuple of up to six numbers.
4. The *fields*, each as a 1 that says that this rank gave it, followed by its numbers.

A new field has no place in the vector yet. The ranks then gather their fields as pickles in a *second round*, and all
give it the same place for later records.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch

from lightning_lockstep.comm import device_numbers, objects
from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.all_reduce import AllReduce
from lightning_lockstep.comm.phases import Phase

Header = TypeVar("Header", bound=tuple[float, ...])

# A larger field always takes the second round.
MOST_NUMBERS = 1 << 18
_MOST_IDLE_FIELDS = 1024  # how many fields may keep their places without being sent
_HEADER_START = 5
_FIELDS_START = 11
_CHECKSUM_BITS = (1 << 20) - 1  # The squares of such numbers add up exactly, over thousands of ranks.
_PHASE_NUMBERS = {phase: number for number, phase in enumerate(Phase)}
_TOP_12_BITS = np.int64(-1 << 41)


class Field(NamedTuple):
    """Describes one entry of a record, which is `size` numbers.

    With a `size` of None the value can be any object, and always takes the second round.
    """

    name: Hashable
    size: int | None
    spec: Hashable = None  # whatever else a rank needs to read the numbers
    per_rank: bool = False  # The numbers cannot be summed, so each rank has a place of its own.
    # The value is a `Weighted`, whose weight counts in `size`. It is summed on the accelerator, and comes back as a
    # `Total`.
    on_device: bool = False


class Part(NamedTuple):
    """What one rank gave for a field, or with a `rank` of None the sum of what several gave."""

    field: Field
    rank: int | None
    value: Any
    ranks: int = 1  # how many gave it


Fields = Mapping[Field, Any]
Parts = dict[Hashable, list[Part]]


class RecordContributor(Protocol):
    """Something that adds its fields to the engine's records, and so needs no exchange of its own."""

    def outgoing(self) -> Fields: ...

    def incoming(self, parts: Parts) -> None: ...


def summed(parts: Parts, name: Hashable) -> list[float]:
    """The ranks' sum of a field that some rank has given."""
    first, *others = parts[name]
    total = np.asarray(first.value, np.float64)
    for part in others:
        total = total + part.value
    return total.tolist()


def checksum_field(name: Hashable, checksum: int) -> Fields:
    """A number for `checksums_differ` to compare. It is sent with its square, so the sums give the ranks' variance."""
    checksum &= _CHECKSUM_BITS
    return {Field(name, 3): (1, checksum, checksum * checksum)}


def checksums_differ(parts: Parts, name: Hashable) -> bool:
    """Whether the ranks that gave a `checksum_field` gave different numbers, which is when their variance is not 0."""
    if name not in parts:
        return False
    ranks, total, squares = map(int, summed(parts, name))
    return total * total != squares * ranks


def object_field(name: Hashable, value: Any, least_size: int) -> tuple[Field, np.ndarray]:
    """A small object that only one rank gives, as numbers for `object_in` to read.

    Pass the previous field's size as `least_size`. The size is a power of two and then never shrinks, so the field
    seldom needs a new place and a second round.
    """
    packed = objects.pack(value)
    size = max(least_size, 1 << (len(packed) // 2).bit_length())
    return Field(name, size), np.frombuffer(packed.ljust(4 * size), np.uint32)


def object_in(part: Part) -> Any:
    return objects.unpack(np.asarray(part.value).astype(np.uint32).tobytes())  # A pickle knows where it ends.


class RecordChannel:
    """One series of records, which remembers the places of their fields.

    All ranks call `exchange` together. Or they `pack`, add the vectors up by other means such as a gradient bucket, and
    `unpack`. Each channel has a process group of its own, since gloo aborts the process if two ranks' messages differ
    in size.
    """

    def __init__(self, agreement: Agreement, name: str) -> None:
        self._agreement = agreement
        self._name = name
        self._all_reduce: AllReduce | None = None
        self._places: dict[Field, tuple[int, int]] = {}  # where each field starts, and its width for one rank
        self.size = _FIELDS_START

    def exchange(self, phase: Phase, header: Header, fields: Fields) -> tuple[Header, Parts]:
        """The sum of all ranks' headers, and the parts of their fields by name."""
        if self._agreement.size == 1 and not self._agreement.world.defers_collectives:
            return header, by_name([fields])
        before = self._agreement.clock.meet(phase)
        total = self.add(phase, self.pack(phase, header, fields))
        header, parts = self.unpack(phase, total, type(header), fields)
        self._agreement.clock.switch(before)
        return header, parts

    def pack(self, phase: Phase, header: tuple[float, ...], fields: Fields) -> np.ndarray:
        """This rank's record as a vector."""
        vector = np.zeros(self.size)
        needs_second_round = 0
        vector[_HEADER_START : _HEADER_START + len(header)] = header
        for field, value in fields.items():
            if (known := self._places.get(field)) is None:
                needs_second_round = 1
                continue
            place, width = known
            place += self._agreement.rank * width * field.per_rank
            vector[place] = 1
            if not field.on_device:
                vector[place + 1 : place + width] = value
        vector[:_HEADER_START] = *self._position(phase), needs_second_round
        return vector

    def add(self, phase: Phase, vector: np.ndarray) -> np.ndarray:
        """All ranks call this with their packed vectors, and get the sum."""
        agreement = self._agreement
        if agreement.size == 1 or agreement.in_shared_memory:
            first, *others = map(np.frombuffer, agreement.exchange(phase, vector.tobytes()))
            with np.errstate(invalid="ignore", over="ignore"):
                return sum(others, first.copy())
        agreement.check()
        agreement.meetings += 1
        if self._all_reduce is None:
            self._all_reduce = AllReduce(agreement, agreement.group(self._name, backend="gloo"), self._name)
        self._all_reduce.run(torch.from_numpy(vector), phase)
        return vector

    def unpack(self, phase: Phase, total: np.ndarray, kind: type[Header], fields: Fields) -> tuple[Header, Parts]:
        """Read the ranks' `total`, with a second round if any needs one. `fields` are those that this rank packed."""
        agreement = self._agreement
        numbers = total[:_FIELDS_START].tolist()
        *positions, needs_second_round = numbers[:_HEADER_START]
        header = numbers[_HEADER_START:]
        if positions != (np.array(self._position(phase)) * agreement.size).tolist():
            agreement.world.part_ways(phase)
        parts = self._second_round(phase, fields) if needs_second_round else self._read(total)
        if agreement.world.defers_collectives:
            self._add_on_device(phase, parts, fields)
        return kind(*header[: len(kind._fields)]), parts  # type: ignore[attr-defined]

    def _position(self, phase: Phase) -> tuple[int, ...]:
        """This rank's phase, and a digest of the collectives that it has queued on its device, each with its square.

        The ranks' sums of these are the world size times this rank's only if all ranks have the same.
        """
        number = _PHASE_NUMBERS[phase]
        digest = self._agreement.world.device_calls.digest
        return number, number * number, digest, digest * digest

    def _read(self, total: np.ndarray) -> Parts:
        parts: Parts = {}
        for field, (place, width) in self._places.items():
            for rank in range(self._agreement.size) if field.per_rank else (None,):
                if total[place]:
                    part = Part(field, rank, total[place + 1 : place + width], int(total[place]))
                    parts.setdefault(field.name, []).append(part)
                place += width
        return parts

    def _second_round(self, phase: Phase, fields: Fields) -> Parts:
        """Gather the ranks' fields as objects, and give each of them a place in later records."""
        mine = {field: None if field.on_device else value for field, value in fields.items()}
        everyone = self._agreement.gather_objects(phase, mine)
        given = [field for theirs in everyone for field in theirs if 0 < self._width(field) <= MOST_NUMBERS]
        # A field that has changed its size gives up its earlier place.
        names = {field.name for field in given}
        sizes = {(field.name, field.size) for field in given}
        earlier = [field for field in self._places if field.name not in names or (field.name, field.size) in sizes]
        # Fields that are never sent again must not pile up.
        if sum(map(self._width, earlier)) > 2 * MOST_NUMBERS or len(earlier) > len(given) + _MOST_IDLE_FIELDS:
            earlier = []
        self._places = {}
        self.size = _FIELDS_START
        for field in dict.fromkeys([*earlier, *given]):
            self._places[field] = self.size, _host_width(field)
            self.size += self._width(field)
        return by_name(everyone)

    def _add_on_device(self, phase: Phase, parts: Parts, fields: Fields) -> None:
        """Sum the `on_device` fields in one call on the accelerator. `parts` says which ones any rank has given."""
        places = Counter[tuple[Field, int | None]]()
        for part in (part for found in parts.values() for part in found if part.field.on_device):
            places[part.field, part.rank if part.field.per_rank else None] += part.ranks
        if not places:
            return
        own = [fields.get(field) if rank in (None, self._agreement.rank) else None for field, rank in places]
        totals = device_numbers.add_up(self._agreement, phase, own, [(field.size or 0) - 1 for field, _ in places])
        for name in {field.name for field, _ in places}:
            parts[name] = [part for part in parts[name] if not part.field.on_device]
        for ((field, rank), ranks), total in zip(places.items(), totals, strict=True):
            parts[field.name].append(Part(field, rank, total, ranks))

    def _width(self, field: Field) -> int:
        return 0 if field.size is None else _host_width(field) * (self._agreement.size if field.per_rank else 1)


def to_float32(vector: np.ndarray) -> np.ndarray:
    """Split each number into two float32s, its leading bits and the rest, so that a record can travel in a bucket.

    Leading bits of a similar size add up exactly, so a value that all ranks log comes back as it was.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        leading = (vector.view(np.int64) & _TOP_12_BITS).view(np.float64)
        return np.concatenate([leading, np.where(np.isfinite(vector), vector - leading, 0)]).astype(np.float32)


def from_float32(halves: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return halves.reshape(2, -1).sum(0, dtype=np.float64)


def _host_width(field: Field) -> int:
    """The places that a field takes in the host's vector. The first counts the ranks that gave the field."""
    return 1 if field.on_device else 1 + (field.size or 0)


def by_name(everyone: list[Fields] | list[dict[Field, Any]]) -> Parts:
    """The ranks' fields as a record's parts, one for each rank, without adding any up."""
    parts: Parts = {}
    for rank, fields in enumerate(everyone):
        for field, value in fields.items():
            parts.setdefault(field.name, []).append(Part(field, rank, value))
    return parts
