"""Shortens the start of every interpreter that the tests run. `tests/conftest.py` puts this folder on PYTHONPATH.

It changes only how the dependencies are imported, and imports none of them itself. `nox -s wheel` runs without it.
"""

import gc
import sys
from contextlib import contextmanager
from functools import cache
from importlib.machinery import PathFinder
from types import ModuleType


@contextmanager
def without_collections():
    """The objects of a large import stay for good, so the collector need not look at them, now or at the exit."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


@contextmanager
def without_scipys_signal():
    """Torchmetrics imports this large module only to see that it has `hamming`, which one audio metric needs."""
    stand_in = ModuleType("scipy.signal")
    stand_in.hamming = None
    sys.modules.setdefault(stand_in.__name__, stand_in)
    try:
        yield
    finally:
        if sys.modules[stand_in.__name__] is stand_in:
            del sys.modules[stand_in.__name__]


@contextmanager
def without_plots():
    """Torchmetrics imports Matplotlib wherever it finds it, for `Metric.plot`."""
    yield
    sys.modules["torchmetrics.utilities.imports"]._MATPLOTLIB_AVAILABLE = False


@contextmanager
def remembering_entry_points():
    """Every Trainer would otherwise read the metadata of all installed packages, in search of callbacks."""
    yield
    registry = sys.modules["lightning.fabric.utilities.registry"]
    registry.entry_points = cache(registry.entry_points)


CONTEXTS = {
    "torch": without_collections,
    "lightning": without_collections,
    "lightning.fabric.utilities.registry": remembering_entry_points,
    "torchmetrics": without_scipys_signal,
    "torchmetrics.utilities.imports": without_plots,
}


class Finder:
    """Runs the import of each module of CONTEXTS inside its context."""

    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name in CONTEXTS else None
        if spec and spec.loader:
            in_context = CONTEXTS[name]()
            spec.loader.exec_module = in_context(spec.loader.exec_module)
        return spec


sys.meta_path.insert(0, Finder())
