"""Ending a Trainer call whose model still has weights on the meta device."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

from torch import nn

from lightning_lockstep.adapters.patches import Patches


@contextmanager
def meta_left_alone(model: nn.Module | None) -> Iterator[None]:
    """Teardown moves the model, which fails on weights that nothing has filled and so hides the first error."""
    patches = Patches()
    for module in model.modules() if model is not None else ():
        if any(tensor.is_meta for tensor in chain(module.parameters(recurse=False), module.buffers(recurse=False))):
            patches.set(module, "_apply", lambda *_, module=module, **__: module)
    try:
        yield
    finally:
        patches.undo()
