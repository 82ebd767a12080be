import csv
import re
import threading
from types import SimpleNamespace

import pytest
from torch import nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.launch.fresh.payload import pack


def _in_a_submodule(model):
    model[1].handles = [None, {"lock": threading.Lock()}]


def _behind_a_cycle(model):
    model.helper = SimpleNamespace(owner=[model], stream=(i for i in range(3)))


def _in_a_closure(model):
    lock = threading.Lock()
    model.hook = lambda: lock


@pytest.mark.parametrize(
    ("spoil", "path", "fix"),
    [
        (_in_a_submodule, "model.1.handles[1]['lock']", "__getstate__"),
        (_behind_a_cycle, "model.helper.stream", "IterableDataset"),
        (_in_a_closure, "model.hook.<closure lock>", "setup()"),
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


CELL = """
def step(use):
    if use:
        return [lambda: bar.update(), lambda: writers["train"].flush(), lambda: rows.writerow([1]), enter][use - 1]()
    return writers["every"], bool(bar)

def enter():
    with lock:
        pass
"""


def test_what_only_rank_zero_needs_stays_there_and_says_so_to_a_rank_that_uses_it(in_rank, tmp_path):
    with tqdm(total=3) as bar, SummaryWriter(tmp_path) as writer, open(tmp_path / "log.csv", "w") as file:
        cell = {"bar": bar, "writers": {"train": writer, "every": 5}, "rows": csv.writer(file)}
        cell.update(__name__="__main__", lock=threading.Lock())
        exec(CELL, cell)
        step, callback = cell["step"], SimpleNamespace(log=file)

        def work():
            errors = []
            for use in (*(lambda i=i: step(i) for i in range(1, 5)), lambda: print("a", file=callback.log)):
                with pytest.raises(ConfigurationError, match=r"only rank 0 has.*is_global_zero") as caught:
                    use()
                errors.append(str(caught.value))
            return step(0), errors

        result, errors = in_rank(work)
    assert result == (5, True)
    names = ["<global bar>` (tqdm.std.tqdm)", "<global writers>['train']`", "<global rows>`", "<global lock>`", ".log`"]
    assert all(name in error for name, error in zip(names, errors, strict=True)), errors
