"""Reading from a thread's stack where the user's code is, and whether it waits in torch.distributed.

Torch's flight recorder cannot take the place of this. On gloo in torch 2.13 it has no entry for a send or a receive,
and it lists a pending call whether or not any thread waits for it, which proves no deadlock. Reading its 2,000 entries
also takes 50 ms, and the watchdog looks four times a second.

Of asynchronous waits, only `handle.wait()` on a variable, in the user's own code, is seen.
"""

import dis
import gc
import itertools
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import CodeType, FrameType

import torch.distributed as dist

from lightning_lockstep.callers import module_of, outwards_from, package_of

_LIBRARIES = {
    *("torch", "torchmetrics", "typing_extensions", "lightning_lockstep"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"),
}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep  # a fresh rank runs one of its files as `__main__`
_C10D = "torch.distributed.distributed_c10d"
_BLOCKING = ("all_", "barrier", "broadcast", "gather", "monitored_barrier", "new_", "recv", "reduce", "scatter", "send")
_PICKLING = ("_object_to_tensor", "_tensor_to_object")
_CALL_INSTRUCTIONS = ("PRECALL", "CALL")
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_NAME", "LOAD_GLOBAL")

Stack = list[tuple[FrameType, int]]  # frames with their lines, the innermost first


@dataclass(frozen=True)
class Collective:
    """A call into torch.distributed.

    Attributes:
        operation: The group's name and the function's, which ranks share if they are in the same collective.
        members: The group's ranks, or None for all.
        is_new: Whether no earlier sample has seen the thread in this very call.
        handle: The id of the `Work` that is waited for, if the call is asynchronous.
        is_open_to_threads: False for a collective on the default group, which under ddp only the main thread can use.
    """

    operation: str
    name: str
    members: list[int] | None
    is_new: bool = False
    handle: int = 0
    is_open_to_threads: bool = True


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector, so that another thread's stack can be read safely.

    In Python 3.11, making a frame object can start a collection, whose finalizers let the other thread run and pop that
    very frame.
    """
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def stack_of(frame: FrameType | None) -> Stack:
    """The stack from `frame` outwards.

    What runs inside `__torch_dispatch__` is left out, since for a plain tensor that would be native code.
    """
    stack = [(each, each.f_lineno) for each in outwards_from(frame)]
    handlers = [index for index, (frame, _) in enumerate(stack) if frame.f_code.co_name == "__torch_dispatch__"]
    return stack[handlers[-1] + 1 :] if handlers else stack


def stack_of_error(error: BaseException) -> Stack:
    inner = list(traceback.walk_tb(error.__traceback__))[::-1]
    return inner + (stack_of(inner[-1][0].f_back) if inner else [])


def user_location(stack: Stack) -> str:
    """The innermost line that belongs neither to Python nor to the training libraries, or else the innermost of all."""
    if not stack:
        return "an unknown place"
    frame, line = next((entry for entry in stack if is_users(entry[0])), stack[0])
    return f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"


def call_name(stack: Stack) -> str | None:
    """The torch.distributed function on the stack, with the library call that led the user's code to it."""
    library = _library_part(stack)
    if (entry := _c10d_entry(library)) is None:
        return None
    name = f"torch.distributed.{entry.f_code.co_name}"
    metrics = [frame for frame in library if module_of(frame).startswith("torchmetrics.")]
    if metrics and (metric := metrics[-1].f_locals.get("self")) is not None:
        return f"{type(metric).__name__}.compute() ({name})"
    return name


def group_members(stack: Stack) -> list[int] | None:
    """The ranks of the group in whose collective the stack is. None means all ranks."""
    with suppress(KeyError, ValueError):  # the group was destroyed meanwhile
        if (group := _group(stack)) and group.size() < dist.get_world_size():
            return dist.get_process_group_ranks(group)
    return None


def busy_threads(frames: Mapping[int, FrameType], main: int) -> list[str]:
    """The places of the threads that may yet do something for the user.

    Those run the program's own code, or the process will wait for them at its exit. Libraries' background threads and
    a pool's idle ones are not among them.
    """
    found = []
    for thread in threading.enumerate():
        if thread.ident == main or thread.name.startswith("lockstep") or thread.ident not in frames:
            continue
        stack = stack_of(frames[thread.ident or 0])
        is_own = any(is_users(frame) and "-packages" not in frame.f_code.co_filename for frame, _ in stack)
        is_idle = not stack or module_of(stack[0][0]) == "concurrent.futures.thread"
        if is_own or not (thread.daemon or is_idle or thread is threading.main_thread()):
            found.append(user_location(stack))
    return found


def awaits_our_thread(stack: Stack) -> bool:
    """Whether Lockstep's own code is blocked on the result of another thread."""
    callers = (
        module_of(frame) for frame, _ in stack if module_of(frame) not in ("threading", "concurrent.futures._base")
    )
    return bool(stack) and module_of(stack[0][0]) == "threading" and next(callers, "").startswith("lightning_lockstep.")


def sample_collective(stack: Stack) -> Collective | None:
    """The collective that a thread is in, if any. It is read off the stack, so collectives need no slow wrapper."""
    library = _library_part(stack)
    entry = _c10d_entry(library)
    if entry is None:
        return _wait_on_handle(stack[0][0]) if stack else None
    if any(frame.f_code.co_name in _PICKLING for frame in library):
        return None  # Pickling is no wait, and can go on long after the other ranks have left `gather_object`.
    # To know this call again, we clear a flag of its frame that only debuggers read. Holding the frame would keep its
    # tensors alive, and its id is no use, since the next call's frame may get the same one.
    is_new = entry.f_trace_lines
    entry.f_trace_lines = False
    operation = f"{getattr(_group(stack) or dist.group.WORLD, 'group_name', '')}:{entry.f_code.co_name}"
    is_open_to_threads = _group(stack) not in (None, dist.group.WORLD) or entry.f_code.co_name.startswith(
        ("send", "recv")
    )
    name = call_name(stack) or operation
    return Collective(operation, name, group_members(stack), is_new=is_new, is_open_to_threads=is_open_to_threads)


def _group(stack: Stack) -> dist.ProcessGroup | None:
    entry = _c10d_entry(_library_part(stack))
    group = entry.f_locals.get("group") if entry else None
    return group if isinstance(group, dist.ProcessGroup) else None


def _wait_on_handle(frame: FrameType) -> Collective | None:
    """`work.wait()` after `async_op=True` has no Python frame of its own, so the caller's frame has to tell."""
    variable = _variable_waited_on(frame.f_code, frame.f_lasti) if is_users(frame) else None
    if variable is None:
        return None
    work = frame.f_locals.get(variable, frame.f_globals.get(variable))
    if not isinstance(work, dist.Work):
        return None
    return Collective(":wait", "the wait() of an asynchronous collective", None, handle=id(work))


def _variable_waited_on(code: CodeType, offset: int) -> str | None:
    """The `name`, if the instruction at `offset` is the call in `name.wait()`."""
    if "wait" not in code.co_names:
        return None
    so_far = [each for each in dis.get_instructions(code) if each.offset <= offset and each.opname != "EXTENDED_ARG"]
    if not so_far or so_far[-1].opname not in _CALL_INSTRUCTIONS:
        return None
    *_, owner, method = (each for each in so_far if each.opname not in (*_CALL_INSTRUCTIONS, "PUSH_NULL"))
    is_wait = method.opname in ("LOAD_METHOD", "LOAD_ATTR") and method.argval == "wait"
    is_variable = any(load in owner.opname for load in _VARIABLE_LOADS) and not method.is_jump_target
    if not (is_wait and is_variable):
        return None
    # From Python 3.13, one instruction can serve two variables.
    return owner.argval[-1] if isinstance(owner.argval, tuple) else owner.argval


def _library_part(stack: Stack) -> list[FrameType]:
    """The frames inside the user's innermost one."""
    return list(itertools.takewhile(lambda frame: not is_users(frame), (frame for frame, _ in stack)))


def _c10d_entry(frames: Iterable[FrameType]) -> FrameType | None:
    """The outermost call to a function of torch.distributed that can block."""
    found = [frame for frame in frames if module_of(frame) == _C10D and frame.f_code.co_name.startswith(_BLOCKING)]
    return found[-1] if found else None


def other_library_of(instance: object) -> str | None:
    """The installed package that defines its class, unless that is torch, Lightning or the like."""
    module = type(instance).__module__
    package = module.partition(".")[0]
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    return package if f"-packages{os.sep}" in path and package not in _LIBRARIES else None


def is_users(frame: FrameType) -> bool:
    """Whether the frame's code belongs neither to Python nor to torch, Lightning, Lockstep or the like."""
    path = frame.f_code.co_filename
    standard = path.startswith("<frozen") or (path.startswith(_STANDARD_LIBRARY) and "-packages" not in path)
    return not (standard or path.startswith(_PACKAGE)) and package_of(frame) not in _LIBRARIES
