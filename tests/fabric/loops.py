"""Running one Fabric loop on several ranks, and in one process as its own oracle."""

import lightning as L
import torch

from lightning_lockstep.fabric import LockstepStrategy
from tests.ranks import run_ranks
from tests.toys import Toy, loader, weights, world_size


class Net(Toy):
    def forward(self, ids):
        return self.errors(ids)


def launched(precision=None, **options):
    """On the ranks of `tests.ranks`."""
    fabric = L.Fabric(
        strategy=LockstepStrategy(**options), accelerator="cpu", devices=world_size(), precision=precision
    )
    fabric.launch()
    return fabric


def set_up(fabric, net=None):
    net = net or Net()
    return fabric.setup(net, net.configure_optimizers())


def step(fabric, model, optimizer, ids):
    optimizer.zero_grad()
    fabric.backward(model(ids).mean())
    optimizer.step()


def train(fabric, batch_size, count=13, epochs=2, net=None):
    """With 13 samples, 3 ranks and batches of 2, two ranks have nothing in the last batch."""
    model, optimizer = set_up(fabric, net)
    batches = fabric.setup_dataloaders(loader(count, batch_size))
    for _ in range(epochs):
        for ids in batches:
            step(fabric, model, optimizer, ids)
    return weights(model)


def alone(loop, batch_size, precision=None):
    with torch.random.fork_rng():
        return loop(L.Fabric(accelerator="cpu", devices=1, precision=precision), batch_size)


def on_ranks(loop, size=3, **options):
    """`loop(fabric, batch_size)` on each rank."""
    return run_ranks(lambda: loop(launched(**options), 2), size)
