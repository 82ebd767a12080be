"""A small model whose batches are sample ids, and the one-process loop that is its oracle.

Everything is in float64, so that a wrong weighting cannot hide in rounding.
"""

import itertools
import os
import warnings
from contextlib import contextmanager

import lightning as L
import torch
from packaging.version import Version
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_lockstep import LockstepStrategy, LockstepWarning

TRANSPORTS = ["shared_memory", "distributed"]
LIGHTNING = Version(L.__version__).release
ONE_PARAMETER_A_BUCKET = {"bucket_cap_mb": 0}


def rank():
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else int(os.environ.get("RANK", 0))


def world_size():
    """Lightning deletes the variable when a call ends."""
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else int(os.environ["WORLD_SIZE"])


def stands_in(module):
    return getattr(module.trainer.strategy, "is_standing_in", False)


def reducer_of(trainer):
    return trainer.strategy._run.engine.replica.reducer


def collectives_so_far():
    return sum(group._get_sequence_number_for_group() for group in torch.distributed.distributed_c10d._world.pg_map)


def features(ids):
    ids = torch.as_tensor(ids).double()
    return torch.stack([ids.sin(), ids.cos(), (ids / 3).sin()], dim=1)


class Toy(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.seen = []
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.body, self.head = nn.Linear(3, 4), nn.Linear(4, 1)
            self.build()
        self.double()

    def build(self):
        pass

    def hidden(self, ids):
        return self.body(features(ids)).tanh()

    def errors(self, ids):
        return (self.head(self.hidden(ids)).squeeze(1) - (ids % 5) / 4).square()

    def loss(self, ids):
        return self.errors(ids).mean()

    def training_step(self, ids, index):
        if not stands_in(self):
            self.seen.append(ids.tolist())
        return self.loss(ids)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5, weight_decay=0.01)


class Stream(IterableDataset):
    """Rank r yields the next `lengths[r]` ids."""

    def __init__(self, lengths):
        self.lengths = lengths

    def __iter__(self):
        return iter(torch.arange(sum(self.lengths[: rank()]), sum(self.lengths[: rank() + 1])))


def loader(count=11, batch_size=2, **options):
    return DataLoader(torch.arange(count), batch_size=batch_size, **options)


def transports_in_turn(values):
    """Pairs for `parametrize`, in a test whose subject is not the transport."""
    return list(zip(values, itertools.cycle(TRANSPORTS)))


def trainer(strategy=None, **options):
    """On the ranks of `tests.ranks`. `strategy` is a dict of LockstepStrategy's options, or "auto" for one process.

    Any other name or Strategy goes to the Trainer as it is.
    """
    alone = strategy == "auto"
    defaults = {
        "accelerator": "cpu",
        "devices": 1 if alone else options.get("devices") or world_size(),
        "strategy": LockstepStrategy(**(strategy or {})) if isinstance(strategy, dict | None) else strategy,
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return L.Trainer(**{**defaults, **options})


def weights(module):
    return torch.cat([parameter.detach().double().flatten() for parameter in module.parameters()])


def fitted(model, data, strategy=None, **options):
    trainer(strategy, **options).fit(model, data)
    return weights(model)


def plain(model, batches, accumulate=1):
    """The oracle: plain torch in one process."""
    optimizer, batches = model.configure_optimizers(), [torch.as_tensor(batch) for batch in batches]
    for start in range(0, len(batches), accumulate):
        optimizer.zero_grad()
        for batch in batches[start : start + accumulate]:
            (model.loss(batch) / accumulate).backward()
        optimizer.step()
    return weights(model)


def assert_all_equal(by_rank, expected, tolerance=1e-10):
    """The ranks agree bit for bit, and with the oracle to within rounding."""
    for theirs in by_rank[1:]:
        torch.testing.assert_close(theirs, by_rank[0], rtol=0, atol=0)
    torch.testing.assert_close(by_rank[0], expected, rtol=0, atol=tolerance)


@contextmanager
def notices():
    """Collects the texts of Lockstep's warnings."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts.extend(str(warning.message) for warning in caught if warning.category is LockstepWarning)
