"""Taking a stream that has `state_dict` and `load_state_dict` back to an earlier place."""

import copy
from collections.abc import Iterator
from typing import Any, Self, TypedDict

from lightning_lockstep.data import hugging_face
from lightning_lockstep.data.shard import length_of


class Place(TypedDict):
    """A `state` from after `batches` batches of a pass, and the `reads` of that pass and each later one since then.

    Without a state, the reads are all that the loader has had.
    """

    state: Any
    batches: int
    reads: list[int]


def is_stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def has_whole_state(loader: Any) -> bool:
    """Whether the loader's state brings back every sample that is left. Otherwise it is read again up to its place."""
    return is_stateful(loader) and not hugging_face.loses_buffer(loader)


class StatefulSource:
    """Iterates over a stateful loader, and knows how to bring a new one to the same place.

    Loaders disagree about a state from after their last batch: for some nothing is left, and others begin the next
    pass. So a place holds the state from before the latest batch, and going back to it reads that batch again.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._place = Place(state=None, batches=0, reads=[])
        self._batches: Iterator[Any] | None = None
        self._given = 0  # the batches of this pass so far, with those from before a state that was loaded
        self._latest_state: Any = None
        self._loaded_at: int | None = None  # the batches before a loaded state, until the next pass begins from it
        self._is_new = False
        self.is_in_restored_pass = False

    @property
    def place(self) -> Place:
        return {**self._place, "reads": list(self._place["reads"])}

    def load(self, state: Any, batches: int) -> None:
        """Have the next pass go on from a state that was taken after so many batches."""
        self._loader.load_state_dict(copy.deepcopy(state))
        self._place = Place(state=state, batches=batches, reads=[])
        self._loaded_at = batches

    def begin_pass(self, is_new: bool = False) -> Self:
        """`is_new` says that the loader is as the program made it, and as a resumed program will make it again."""
        self._is_new |= is_new
        self._given = self._loaded_at or 0
        self.is_in_restored_pass = self._loaded_at is not None
        self._batches = iter(self._loader)
        self._latest_state = None
        self._loaded_at = None
        self._place["reads"].append(0)
        return self

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._batches is None:
            raise StopIteration
        self._place["reads"][-1] += 1
        try:
            batch = next(self._batches)
        except StopIteration:
            self._batches = None
            raise
        earlier = self._latest_state
        self._latest_state = copy.deepcopy(self._loader.state_dict())
        self._given += 1
        # Until each worker has given a batch, the state may still hold its place in the previous pass.
        if earlier is not None and self._given > getattr(self._loader, "num_workers", 0):
            self._place = Place(state=earlier, batches=self._given - 1, reads=[1])
        elif self._place["state"] is None and not self._is_new and length_of(self._loader) != 1:
            # This loader may have been read before we got it, so repeating our reads on a new one would not do. The
            # state from after this batch serves instead, unless it is the only batch and so the last.
            self._place = Place(state=self._latest_state, batches=self._given, reads=[0])
        return batch

    def go_to(self, place: Place) -> Iterator[None]:
        """Load the place's state and repeat its reads. It yields before each pass, for the caller to prepare it."""
        for number, reads in enumerate(place["reads"]):
            yield
            if number == 0 and place["state"] is not None:
                self.load(place["state"], place["batches"])
            self.begin_pass(is_new=place["state"] is None)
            for _ in range(reads):
                next(self, None)

    def leave_restored_pass(self) -> bool:
        """Have the loader let go of the state that it was given. Returns False if its pass was cut short.

        Lightning stops at a loader's length, and some loaders, such as litdata's, let go only when they are asked for
        a batch beyond that.
        """
        self.is_in_restored_pass = False
        batches = self._batches
        length = length_of(self._loader)
        if batches is not None and self._given == length:
            next(batches, None)
        hugging_face.forget_state(self._loader)
        return batches is None or length is None or self._given >= length

    def close(self) -> None:
        self._batches = None
