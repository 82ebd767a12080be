"""Ranks that take turns in this process, which is all that joining a loss needs. Everything is in float64."""

from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.data import default_collate

from lightning_lockstep.comm.records import Part
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.data.rows import padded
from lightning_lockstep.losses.step_loss import StepLosses

STEPS, CLASSES = 5, 3


class Network(nn.Module):
    """It gives scores of the shape (samples, STEPS, CLASSES)."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.layers = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, CLASSES))
            self.gains = nn.Parameter(torch.tensor([0.4, -0.3]))
            self.build()
        self.double()

    def build(self):
        pass

    def forward(self, x):
        return self.layers(x)


def samples(count=30):
    """Lengths differ, and only every fifth sample has any `rare` step."""
    generator = torch.Generator().manual_seed(1)

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    made = []
    for number in range(count):
        mask = torch.arange(STEPS) <= number * number % 7 % STEPS
        tokens = torch.randint(CLASSES, (STEPS,), generator=generator)
        made.append(
            {
                "x": normal(STEPS, 4),
                "y": normal(STEPS, CLASSES),
                "mask": mask,
                "rare": mask & (number % 5 == 0),
                "tokens": tokens.masked_fill(~mask, -100),
                "label": tokens[0],
                "worth": normal(1)[0].abs() + 0.1,
            }
        )
    return made


class Outcome(NamedTuple):
    """`error` is the largest relative one in a gradient or a value."""

    error: float
    notices: list[str]

    @property
    def is_exact(self):
        return self.error < 1e-9


class Rank:
    def __init__(self, size, make_network):
        world = SimpleNamespace(defers_collectives=False, device=torch.device("cpu"))
        self.notices = {}
        notices = SimpleNamespace(once=self.notices.setdefault)
        self.losses = StepLosses(SimpleNamespace(size=size, world=world), notices, False, lambda: False)
        self.network = make_network()
        self.losses.recorder.watch(self.network)

    def forward(self, step, batch, plan):
        self.network.zero_grad()
        self.losses.recorder.start("training", [(batch, plan)])
        try:
            loss = step(self.network, batch)
        finally:
            self.losses.recorder.stop()
        self.local = self.losses.read(loss, None, plan)
        return self.local.fields()

    def backward(self, parts, size):
        joined = self.losses.join(parts, None)
        self.losses.share_of(self.local, joined, joined.divisor, size).backward()
        self.losses.recorder.release()
        return gradient_of(self.network), joined.value


def gradient_of(network):
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in network.parameters()])


def as_step(loss):
    """A loss takes the network, its scores and the batch."""
    return lambda network, batch: loss(network, network(batch["x"]), batch)


def compare(step, counts_by_step, *, oracle=None, make_network=Network, pads=False, collate=default_collate):
    """Run a step for each list of the ranks' sample counts. One process runs `oracle` on the joint batches."""
    size, data, error = len(counts_by_step[0]), iter(samples()), 0.0
    ranks, alone = [Rank(size, make_network) for _ in range(size)], make_network()
    for counts in counts_by_step:
        by_rank = [[next(data) for _ in range(count)] for count in counts]
        parts = {}
        for number, rank in enumerate(ranks):
            batch, plan = collate(by_rank[number]), BatchPlan.of(counts, number)
            if pads:
                batch = padded(batch, plan.count, max(counts))
                plan = BatchPlan(counts, plan.count, max(counts), plan.is_ragged, is_padded=True)
            for field, value in rank.forward(step, batch, plan).items():
                parts.setdefault(field.name, []).append(Part(field, number, value))
        gradients, values = zip(*(rank.backward(parts, size) for rank in ranks), strict=True)
        assert len(set(map(repr, values))) == 1, values

        alone.zero_grad()
        loss = (oracle or step)(alone, collate([sample for own in by_rank for sample in own]))
        loss.backward()
        for got, expected in ((sum(gradients) / size, gradient_of(alone)), (values[0], loss.detach())):
            error = max(error, float(((got - expected).norm() / expected.norm().clamp(min=1e-3)).nan_to_num(1.0)))
    return Outcome(error, list(ranks[0].notices.values()))
