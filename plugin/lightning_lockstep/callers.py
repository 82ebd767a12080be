"""Finding a caller on this thread's stack, and the names that its code uses."""

import sys
from collections.abc import Iterator
from types import CodeType, FrameType


def frames() -> Iterator[FrameType]:
    """The frame of the function that calls this, and then those of its callers."""
    return outwards_from(sys._getframe(1))


def nearest_caller(*skipped_packages: str) -> FrameType:
    """The innermost frame outside Lockstep and the packages named. If there is none, the outermost frame."""
    for frame in frames():
        if package_of(frame) not in ("lightning_lockstep", *skipped_packages):
            break
    return frame


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def package_of(frame: FrameType) -> str:
    """The top-level package of the frame's module."""
    return module_of(frame).partition(".")[0]


def outwards_from(frame: FrameType | None) -> Iterator[FrameType]:
    """`frame`, which may be of another thread, and then those of its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def names_in(code: CodeType) -> Iterator[str]:
    """The global names and attributes that `code` uses, also in the functions and comprehensions within it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
