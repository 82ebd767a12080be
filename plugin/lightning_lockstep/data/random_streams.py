"""The two streams of random numbers that take turns in the global generators of torch, Python and NumPy.

The *common* stream is the same on all ranks. Samplers, hooks and optimizers draw from it, so whatever they decide at
random, all ranks decide alike. A rank's *own* stream takes its place while the rank loads samples and runs a step, so
that augmentation and dropout differ by rank.

A hook that seeds a generator expects the next step to follow that seed, even if it gave the same seed before. All three
generators are Mersenne Twisters, whose state has 31 bits that no later draw depends on. We keep a *tag* there. Whatever
replaces the state also replaces the tag, and the own stream is then seeded anew from that state and the rank.
"""

import random
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch

from lightning_lockstep import devices
from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.data import randomness
from lightning_lockstep.data.randomness import RandomState

_NAME = "sharing the random state"
_TAG_BITS = (1 << 31) - 1  # in the first word of the twister's state
_FIRST_TORCH_WORD = 6  # Torch's state begins with the seed and the position, which take six words of 32 bits.

Tags = list[int | None]  # of torch's, Python's and NumPy's generator


class OwnStream(TypedDict):
    """A rank's own stream in a checkpoint. `tags` is None if it goes with whichever common state was saved."""

    state: RandomState
    tags: Tags | None


@dataclass
class _Generators:
    """The states of the global generators. NumPy's is slow to copy, so its whole bit generator is swapped."""

    torch: torch.Tensor
    python: tuple[Any, ...]
    device: Any
    numpy_bits: np.random.BitGenerator
    numpy: dict[str, Any] | None

    def with_numpy_state(self) -> "_Generators":
        return replace(self, numpy=self.numpy or {**self.numpy_bits.state, "has_gauss": 0, "gauss": 0.0})

    def first_words(self) -> list[int | None]:
        """They hold the tags. NumPy has none if the user has installed another kind of bit generator."""
        assert self.numpy is not None
        return [
            int(self.torch.numpy().view(np.uint32)[_FIRST_TORCH_WORD]),
            self.python[1][0],
            int(self.numpy["state"]["key"][0]) if type(self.numpy_bits) is np.random.MT19937 else None,
        ]

    def numpy_bytes(self) -> bytes:
        assert self.numpy is not None
        state = self.numpy["state"]
        if type(self.numpy_bits) is np.random.MT19937:
            return state["key"].tobytes() + bytes([state["pos"] % 256, state["pos"] // 256, self.numpy["has_gauss"]])
        return repr(state).encode()

    def checksum(self) -> int:
        checksum = zlib.crc32(self.torch.numpy().data, hash(self.python[1]) % 2**32)
        if self.device is not None:
            checksum = zlib.crc32(self.device.numpy().data, checksum)
        return zlib.crc32(self.numpy_bytes(), checksum)


class FrozenStreams(NamedTuple):
    """Both streams at one moment. This is quick to take, and only `states` does the work that a checkpoint needs."""

    common: _Generators
    own: _Generators | None
    tags: Tags | None
    device_type: str

    def states(self) -> tuple[RandomState, OwnStream | None]:
        own = None if self.own is None else OwnStream(state=self._state(self.own), tags=self.tags)
        return self._state(self.common), own

    def _state(self, generators: _Generators) -> RandomState:
        assert generators.numpy is not None
        state = randomness.from_parts(generators.torch, generators.python, generators.numpy)
        return state if generators.device is None else {**state, self.device_type: generators.device}


class RandomStreams:
    """Until `split` is called, and on a single rank, there is one stream and nothing is swapped.

    `have_parted` says that some ranks drew more from the common stream than others, so that what they drew may differ.
    """

    _aside: _Generators  # the stream that is not in use
    _before_step: _Generators  # the common stream as it last made way for the own one
    _own_before_step: _Generators  # the own stream at that moment

    def __init__(self, agreement: Agreement) -> None:
        self.is_split = False
        self.is_own = False
        self.have_parted = False
        self._agreement = agreement
        self._device = agreement.world.device
        self._device_generator: torch.Generator | None = None
        self._tags: Tags | None = None
        self._agreed: torch.Tensor | None = None
        self._began_equal = True

    def split(self) -> None:
        """All ranks call this. Rank 0's present state becomes the common stream."""
        if self._agreement.size == 1:
            return
        own = randomness.digest(torch.get_rng_state())
        self._began_equal = len(set(self._agreement.exchange(_NAME, own))) == 1
        self._device_generator = devices.generator_of(self._device)
        self.is_split = True
        self.take_common(self._agreement.broadcast_object(_NAME, self.common_state()))
        self._aside = self._read()
        self._write(self._seed_own(self._read()))

    def join(self) -> None:
        """All ranks call this at the end. Ranks whose generators differed before `split` differ again after it."""
        self.agree()
        if not self._began_equal:
            randomness.diverge(self._agreement.rank, self._device)

    def own(self) -> AbstractContextManager[None]:
        return self._using(own=True) if self.is_split and not self.is_own else nullcontext()

    def common(self) -> AbstractContextManager[None]:
        return self._using(own=False) if self.is_own else nullcontext()

    def use(self, own: bool) -> None:
        """Does what `own` and `common` do, for code that begins in one method and ends in another."""
        if own == self.is_own or not self.is_split:
            return
        present = self._read(with_numpy_state=own)
        if own:
            if present.first_words() != self._tags:
                present = self._seed_own(present)
            self._before_step = present
            self._own_before_step = self._aside
        self._swap(present)

    def checksum(self) -> int:
        """Of the common stream, for the ranks to compare."""
        if not self.is_split:
            return 0
        common = self._aside if self.is_own else self._read()
        self._agreed = common.torch
        return common.checksum()

    def agreed_generator(self) -> torch.Generator | None:
        """A copy of torch's common generator as it was when the ranks last compared it."""
        return None if self._agreed is None else torch.Generator().set_state(self._agreed)

    def checksum_before_step(self) -> int:
        """As `checksum`, but of the common stream as it last made way for the own one, which saves reading it."""
        return self._before_step.checksum() if self.is_split else 0

    def agree(self) -> None:
        """All ranks call this. It compares the common stream in an exchange of its own, and mends a difference."""
        if self.is_split and len(set(self._agreement.exchange(_NAME, self.checksum()))) > 1:
            self.follow_rank_zero()

    def follow_rank_zero(self) -> None:
        """All ranks call this once they know that their copies of the common stream differ."""
        self.take_common(self._agreement.broadcast_object(_NAME, self.common_state()))
        self.have_parted = True

    def common_state(self) -> tuple[RandomState, Tags | None] | None:
        """What another rank needs to `take_common`."""
        with self.common():
            return (randomness.capture(self._device), self._tags) if self.is_split else None

    def take_common(self, theirs: tuple[RandomState, Tags | None] | None) -> None:
        if theirs is not None:
            with self.common():
                state, self._tags = theirs
                self._agreed = state["torch"]
                randomness.restore(state, self._device)

    def freeze(self) -> FrozenStreams:
        self._device_generator = devices.generator_of(self._device)
        present = self._read()
        if not self.is_split:
            return FrozenStreams(present, None, None, self._device.type)
        other = self._aside.with_numpy_state()
        common, own = (other, present) if self.is_own else (present, other)
        return FrozenStreams(common, own, self._tags, self._device.type)

    def freeze_before_loading(self) -> FrozenStreams:
        """For the hooks that follow the loading of a batch: the streams as that began, which costs a step nothing.

        The rank's own NumPy generator is swapped without a copy, so it stays as it is now. So do all on a single rank.
        """
        if not self.is_split:
            return self.freeze()
        own = self._own_before_step.with_numpy_state()
        return FrozenStreams(self._before_step, own, self._tags, self._device.type)

    def restore(self, common: RandomState, own: OwnStream | None, tags: Tags | None) -> None:
        """Call this between steps. Without `own`, this rank gets a new stream. All ranks must pass the same `tags`."""
        randomness.restore(common, self._device)
        if not self.is_split:
            return
        if own is None:
            self._tags = None
            self._seed_own(self._read())
        else:
            self._swap(self._read())
            randomness.restore(own["state"], self._device)
            self._swap(self._read())
        randomness.restore(common, self._device)
        self._tags = tags or self._read().first_words()

    @contextmanager
    def _using(self, own: bool) -> Iterator[None]:
        self.use(own)
        try:
            yield
        finally:
            self.use(not own)

    def _seed_own(self, common: _Generators) -> _Generators:
        """Seed those of the own generators whose common twin has lost its tag, and return `common` with new tags."""
        own, rank, words = self._aside, self._agreement.rank, common.first_words()
        torch_is_new, python_is_new, numpy_is_new = (
            self._tags is None or word != self._tags[place] for place, word in enumerate(words)
        )
        if torch_is_new:
            digest = randomness.digest(common.torch)
            seed = randomness.digest(digest, rank)
            own.torch = torch.Generator().manual_seed(seed).get_state()
            if self._device_generator is not None:
                own.device = self._device_generator.manual_seed(seed).get_state()
            common.torch.numpy().view(np.uint32)[_FIRST_TORCH_WORD] = _tagged(words[0], digest)
        if python_is_new:
            version, state, gauss = common.python
            digest = randomness.digest(hash(state))
            own.python = random.Random(randomness.digest(digest, rank)).getstate()
            common.python = version, (_tagged(words[1], digest), *state[1:]), gauss
        if numpy_is_new:
            assert common.numpy is not None
            digest = randomness.digest(common.numpy_bytes())
            own.numpy_bits = type(common.numpy_bits)(randomness.digest(digest, rank))
            own.numpy = None
            if words[2] is not None:
                common.numpy["state"]["key"][0] = _tagged(words[2], digest)
                np.random.set_state(common.numpy)
        self._tags = common.first_words()
        return common

    def _swap(self, present: _Generators) -> None:
        self._write(self._aside)
        self._aside = present
        self.is_own = not self.is_own

    def _read(self, with_numpy_state: bool = True) -> _Generators:
        return _Generators(
            torch=torch.default_generator.get_state(),
            python=random.getstate(),
            device=None if self._device_generator is None else self._device_generator.get_state(),
            numpy_bits=np.random.get_bit_generator(),  # type: ignore[attr-defined]
            numpy=np.random.get_state(legacy=False) if with_numpy_state else None,
        )

    def _write(self, states: _Generators) -> None:
        torch.default_generator.set_state(states.torch)
        random.setstate(states.python)
        if self._device_generator is not None:
            self._device_generator.set_state(states.device)
        np.random.set_bit_generator(states.numpy_bits)  # type: ignore[attr-defined]
        # NumPy makes normal numbers in pairs, and a change of bit generator drops the one that it has kept.
        if states.numpy is not None and states.numpy["has_gauss"]:
            np.random.set_state(states.numpy)


def _tagged(word: int | None, digest: int) -> int:
    assert word is not None
    return word & ~_TAG_BITS | digest & _TAG_BITS
