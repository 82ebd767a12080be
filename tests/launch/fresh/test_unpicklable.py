import re
import threading
from types import SimpleNamespace

import pytest
from torch import nn

from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.launch.fresh.payload import pack


def _in_a_submodule(model):
    model[1].handles = [None, {"lock": threading.Lock()}]


def _behind_a_cycle(model):
    model.helper = SimpleNamespace(owner=[model], stream=(i for i in range(3)))


def _in_a_closure(model):
    lock = threading.Lock()
    model.hook = lambda: lock


def _in_a_global_of_a_cells_class(model, expression="lock"):
    cell = {"__name__": "__main__", "lock": threading.Lock()}
    exec(f"class Head:\n    def step(self):\n        return {expression}", cell)
    model.head = cell["Head"]()


def _in_a_global_of_nested_code(model):
    _in_a_global_of_a_cells_class(model, "lambda: lock")


@pytest.mark.parametrize(
    ("spoil", "path", "fix"),
    [
        (_in_a_submodule, "model.1.handles[1]['lock']", "__getstate__"),
        (_behind_a_cycle, "model.helper.stream", "IterableDataset"),
        (_in_a_closure, "model.hook.<closure lock>", "setup()"),
        (_in_a_global_of_a_cells_class, "model.head.step.<global lock>", "global variable"),
        (_in_a_global_of_nested_code, "model.head.step", "global variable"),
    ],
)
def test_the_error_gives_the_path_and_the_fix(spoil, path, fix):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    spoil(model)
    with (
        pytest.raises(ConfigurationError, match=f"`{re.escape(path)}`.*{re.escape(fix)}"),
        pack(lambda: model, {"trainer": SimpleNamespace(), "model": model}, None),
    ):
        pass
