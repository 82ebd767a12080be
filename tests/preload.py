"""What the fork server of `tests.ranks` imports once, so that its children need not."""

import contextlib
import gc
import importlib

for name in ("pytest", "encodings.idna", "torch._dynamo", "tests.ranks", "tests.toys"):
    importlib.import_module(name)

# `tests/site/sitecustomize.py` has the answer remembered, so that no child's Trainer has to search for it.
importlib.import_module("lightning.fabric.utilities.registry").entry_points(group="lightning.pytorch.callbacks_factory")

# The first step of an optimizer imports this, in the versions of torch that have it.
with contextlib.suppress(ImportError):
    importlib.import_module("torch.profiler._cupti_monitor")

# A child's first collection would otherwise touch, and so copy, every page of these modules.
gc.collect()
gc.freeze()
