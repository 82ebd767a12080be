"""What Hugging Face's streams do with a state, which no public attribute of theirs tells."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

_MOST_PARTS = 256  # A longer list or dict is taken to hold samples, and is not searched for streams.


def loses_buffer(loader: Any) -> bool:
    """Whether the loader reads a shuffled stream, whose state leaves out the samples in its shuffle buffer."""
    return any(_has_buffer(stream._ex_iterable) for stream in _streams_in(loader) if hasattr(stream, "_ex_iterable"))


def forget_state(loader: Any) -> None:
    """A stream starts every later pass from the state that it was given, until `set_epoch` is called."""
    for stream in _streams_in(loader):
        if stream is not loader and getattr(loader, "persistent_workers", False):
            loader.load_state_dict({})  # torchdata then replaces the workers, whose copies of the stream hold the state
        stream._starting_state_dict = None


def _streams_in(owner: Any, depth: int = 4) -> Iterator[Any]:
    """The Hugging Face streams that a loader reads, also through data sets that wrap them."""
    if "_starting_state_dict" in getattr(owner, "__dict__", ()):
        yield owner
    elif depth:
        for part in _parts(owner):
            yield from _streams_in(part, depth - 1)


def _parts(owner: Any) -> list[Any]:
    if isinstance(owner, IterableDataset):
        return list(vars(owner).values())
    if isinstance(owner, dict | list | tuple):
        return list(owner.values() if isinstance(owner, dict) else owner) if len(owner) <= _MOST_PARTS else []
    return [owner.dataset] if "dataset" in getattr(owner, "__dict__", ()) else []


def _has_buffer(stage: Any) -> bool:
    """A stream is a tree of stages, such as a map over a shuffle over several sources."""
    sources = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", ())
    return hasattr(stage, "buffer_size") or any(map(_has_buffer, sources))
