"""What a rank is sent: the work and the caller's state in one pickle, with large buffers in files beside it."""

import importlib
import io
import marshal
import mmap
import pickle
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import cloudpickle
import torch

from lightning_lockstep.comm.objects import reduce_parametrized
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.launch import hook_states
from lightning_lockstep.launch.fresh import arrays, compiled
from lightning_lockstep.launch.fresh.left_out import LeftOut
from lightning_lockstep.launch.fresh.logs import LogSettings
from lightning_lockstep.launch.fresh.memory import Block, BlockReader, BlockWriter, anonymous_file
from lightning_lockstep.launch.fresh.modules import Modules, bind_to_main, in_main, warn_of_edits
from lightning_lockstep.launch.fresh.state import ProcessState
from lightning_lockstep.launch.fresh.unpicklable import Unpicklable, find_unpicklable


@contextmanager
def pack(work: Callable[..., object], roots: dict[str, object], log_dir: Path | None) -> Iterator[list[int]]:
    """Pickle `work` once for all ranks. Yields the descriptors of the pickle and of the files that hold its blocks.

    What cannot be pickled is left out if rank 0 may well be alone in using it. Otherwise this raises
    ConfigurationError with the path to it.
    """
    left_out: dict[int, Unpicklable] = {}
    content = work, ProcessState.capture(), LogSettings.capture(log_dir)
    while True:
        with anonymous_file() as file, BlockWriter() as blocks:
            pickle.dump(Modules.capture(), file)
            pickler = _PayloadPickler(file, blocks, left_out)
            try:
                pickler.dump(content)
            except Exception as error:
                if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno):
                    raise
                _leave_out_or_raise(error, {**roots, "work": work}, left_out)
                continue
            warn_of_edits(pickler.definitions)
            pickler.dump(in_main(pickler.definitions))
            file.flush()
            yield [file.fileno(), *blocks.descriptors]
            return


def _leave_out_or_raise(error: Exception, roots: dict[str, object], left_out: dict[int, Unpicklable]) -> None:
    known = len(left_out)
    while failure := find_unpicklable(roots, partial(_PayloadPickler, blocks=None, left_out=left_out)):
        dispensable = failure.dispensable_part()
        if dispensable is None or id(dispensable.value) in (*left_out, *map(id, roots.values())):
            raise failure.refusal() from error
        left_out[id(dispensable.value)] = dispensable
    if len(left_out) == known:
        raise ConfigurationError(f"The caller's settings cannot be pickled for the other ranks: {error}") from error


def unpack(descriptors: list[int], log: Path | None) -> Callable[..., object]:
    """Give this rank's process the caller's state, and return the work."""
    # Every rank has the same open file and so the same position in it. A map has a position of its own.
    with mmap.mmap(descriptors[0], 0, access=mmap.ACCESS_READ) as file:
        pickle.load(file).restore()
        unpickler = _PayloadUnpickler(file, BlockReader(descriptors[1:]))
        with warnings.catch_warnings(action="ignore"):  # the caller has shown the same warnings already
            work, state, logs = unpickler.load()
        bind_to_main(unpickler.load())
    # These come last, because unpickling imports modules, and those may seed, add handlers or register resolvers.
    logs.restore(log)
    state.restore()
    return work


class _PayloadPickler(cloudpickle.Pickler):
    """Without `blocks` it is a dry run, which leaves the contents of buffers out."""

    def __init__(self, file: IO[bytes], blocks: BlockWriter | None, left_out: dict[int, Unpicklable]) -> None:
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)
        self.definitions: list[Any] = []
        self._arrays = arrays.ArrayPickler(blocks)
        self._left_out = left_out

    def reducer_override(self, obj: Any) -> Any:
        if failure := self._left_out.get(id(obj)):
            return LeftOut, (failure.name, str(failure.error))
        if issubclass(type(obj), (type, types.FunctionType)):
            self.definitions.append(obj)
            by_value = super().reducer_override(obj)
            return by_value if by_value is NotImplemented else compiled.reduce(obj) or by_value
        if type(obj) is types.CodeType:
            return marshal.loads, (marshal.dumps(obj),)  # cloudpickle drops the file name, which tracebacks need
        elif _is_module_with_own_class(obj):
            return importlib.import_module, (obj.__name__,)
        elif type(obj) is Block:
            return _map_block, (obj.file, obj.offset, obj.size_bytes, obj.write_through, obj.inode)
        elif (reduced := self._arrays.reduce(obj) or hook_states.reduce(obj) or compiled.reduce(obj)) is not None:
            return reduced
        elif issubclass(type(obj), torch.jit.RecursiveScriptModule):
            return _load_script, (obj.save_to_buffer(),)
        elif issubclass(type(obj), torch.nn.Module):
            return compiled.with_compiled_call(obj, reduce_parametrized(obj)) or NotImplemented
        elif type(obj).__module__ == "tqdm.utils":  # its wrappers of streams pickle, and then cannot be unpickled
            raise TypeError("a progress bar holds this process's stream")
        elif obj is sys.stdout or obj is sys.stderr:
            return getattr, (sys, "stdout" if obj is sys.stdout else "stderr")
        return super().reducer_override(obj)


def _is_module_with_own_class(obj: Any) -> bool:
    """Cloudpickle takes a module with a class of its own, such as `torch.backends.cudnn`, for an ordinary object."""
    kind = type(obj)
    return kind is not types.ModuleType and issubclass(kind, types.ModuleType) and sys.modules.get(obj.__name__) is obj


def _map_block(*_: Any) -> memoryview:
    """A name for the pickle to hold. `_PayloadUnpickler` puts its own `BlockReader.map` in its place."""
    raise pickle.UnpicklingError("A block can be mapped only by the rank that was sent its file.")


def _load_script(data: bytes) -> torch.nn.Module:
    return torch.jit.load(io.BytesIO(data))


class _PayloadUnpickler(pickle.Unpickler):
    def __init__(self, file: mmap.mmap, blocks: BlockReader) -> None:
        super().__init__(file)
        self._blocks = blocks

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._blocks.map if found is _map_block else found
