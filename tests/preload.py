"""What the fork server of `tests.ranks` imports once, so that its children need not."""

import gc
import importlib

for name in ("pytest", "torch._dynamo", "tests.ranks", "tests.toys"):
    importlib.import_module(name)

# A child's first collection would otherwise touch, and so copy, every page of these modules.
gc.collect()
gc.freeze()
