"""A user's program that is drawn from a seed, for N ranks and for the one process that they must equal."""

import random
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, WeightedRandomSampler

from tests.adapters.test_loader_habits import ReadsAhead
from tests.toys import TRANSPORTS, Toy, features, loader, rank, stands_in, weights

SAMPLED = ("in order", "shuffled", "weighted", "sampler with set_epoch", "batch sampler", "curriculum", "own sampler")
STREAMED = ("dealt stream", "stream a rank", "stateful stream a rank")
TEST_DATA = ("dealt out", "own sampler", "whole on each rank")
HABITS = (
    *("teacher", "counter", "rate set in the step", "branch", "None from the step", "clipping", "validation"),
    *("sum before each batch", "gather before each epoch", "barrier after each batch", "manual optimization"),
    *("batch norm", "growing table", "a rank's own parameter", "walk before each epoch"),
)


@dataclass
class Draw:
    seed: int
    size: int
    count: int
    batch_size: int
    accumulate: int
    source: str
    collate: str
    habits: list[str]
    limits: dict[str, int]
    has_length: bool
    drop_last: bool
    workers: int
    split_batches: bool
    transport: str
    in_a_thread: bool
    balance_by: str | None
    test_data: str
    stop_by: str
    moment: float

    @classmethod
    def from_seed(cls, seed, size):
        draw = random.Random(f"{seed} {size}")
        source = draw.choice(SAMPLED + STREAMED)
        habits = [habit for habit in HABITS if draw.random() < 0.35]
        is_regular = source in SAMPLED and source not in ("batch sampler", "own sampler")
        balance_by = draw.choice([None, "padded", "sum"]) if source != "own sampler" else None
        count, batch_size = draw.randint(1, 26), draw.randint(1, 4)
        per_rank = -(-count // size)
        if source == "own sampler" and (per_rank % batch_size or batch_size) == 2:
            count = per_rank * size  # The model has a BatchNorm, for which a repeat would stay in a last batch of two.
        limits = [{}, {}, {"max_steps": draw.randint(1, 9)}, {"limit_train_batches": draw.randint(1, 4)}]
        collate = draw.choice(["default", "dict", "drops samples"] if source in SAMPLED else ["default", "dict"])
        return cls(
            seed=seed,
            size=size,
            count=count,
            batch_size=batch_size,
            accumulate=1 if "manual optimization" in habits else draw.randint(1, 3),
            source=source,
            collate=collate,
            habits=habits,
            limits=draw.choice(limits[:3] if "stateful" in source else limits),
            has_length=draw.random() < 0.5,
            drop_last=is_regular and count >= batch_size * size and draw.random() < 0.2,
            # With workers, one process has drawn its first order before the walk draws.
            workers=int(source in SAMPLED and draw.random() < 0.08 and "walk before each epoch" not in habits),
            split_batches=(is_regular or source == "dealt stream") and draw.random() < 0.3,
            transport=draw.choice(TRANSPORTS),
            # A subclass's own `__iter__` reads its sampler early, and its dropped samples cannot be counted.
            in_a_thread=source != "curriculum" and collate != "drops samples" and draw.random() < 0.25,
            balance_by=balance_by,
            test_data="dealt out"
            if balance_by or source == "dealt stream"
            else draw.choice(["dealt out", "own sampler", "whole on each rank"]),
            stop_by=draw.choice(["checkpoint", "signal"]),
            moment=draw.random(),
        )


class ByEpoch:
    def __init__(self, count):
        self.count, self.epoch = count, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(self.count), self.count))


class Curriculum:
    """Each index is from the half of the data that the number of updates picks by the time that it is read."""

    def __init__(self, count, model):
        self.count, self.model = count, model

    def __len__(self):
        return self.count

    def __iter__(self):
        for index in range(self.count):
            yield index + self.count * (self.model.global_step % 2)


class UnevenBatches:
    """Batches of 1, 2, 3, 1... samples, of which `joined` at a time make one."""

    def __init__(self, sampler, joined):
        self.sampler = sampler
        edges = [edge for edge in range(len(sampler)) if edge % 6 in (0, 1, 3)]
        self.edges = [*edges[::joined], len(sampler)]

    def __len__(self):
        return len(self.edges) - 1

    def __iter__(self):
        order = list(self.sampler)
        yield from (order[start:stop] for start, stop in zip(self.edges, self.edges[1:], strict=False))


class Ids(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))


class SizedIds(Ids):
    def __len__(self):
        return self.count


class Batches:
    """The streams of `ranks`, which differ in length and by epoch, joined batch by batch."""

    def __init__(self, draw, ranks):
        edges = [0, *sorted(random.Random(draw.seed).choices(range(draw.count), k=draw.size - 1)), draw.count]
        own = [range(edges[r] + r, edges[r + 1] + r + 1) for r in ranks]
        starts = range(0, max(map(len, own)), draw.batch_size)
        self.batches = [[each for ids in own for each in ids[start : start + draw.batch_size]] for start in starts]
        self.collate = COLLATES[draw.collate] or torch.tensor

    def __iter__(self):
        return map(self.collate, self.batches)


class StatefulBatches(Batches):
    """Like litdata's loader, it counts epochs, and lets go of a loaded state only once it is read to its end."""

    at, epoch, is_restored = 0, 0, False

    def __iter__(self):
        if not self.is_restored:
            self.at, self.epoch = 0, self.epoch + 1
        while self.at < len(self.batches):
            self.at += 1
            yield self.collate([each + self.epoch for each in self.batches[self.at - 1]])
        self.is_restored = False

    def state_dict(self):
        return {"at": self.at, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.at, self.epoch, self.is_restored = state["at"], state["epoch"], state["at"] < len(self.batches)


def with_length(kind):
    return type(kind.__name__, (kind,), {"__len__": lambda self: len(self.batches)})


def without_missing(samples):
    kept = [sample for sample in samples if sample is not None]
    return torch.tensor(kept) if kept else None


COLLATES = {
    "default": None,
    "dict": lambda ids: {"ids": torch.tensor(ids), "names": [str(each) for each in ids]},
    "drops samples": without_missing,
}


def own_sampler(draw, alone):
    return None if alone else DistributedSampler(range(draw.count), draw.size, rank(), shuffle=False)


def evaluation_data(draw, alone, kind="dealt out"):
    is_global = alone or kind == "whole on each rank" or (draw.split_batches and kind == "dealt out")
    batch_size = draw.batch_size * (draw.size if is_global else 1)
    if kind == "whole on each rank":
        return DataLoader(Ids(draw.count), batch_size)
    return loader(draw.count, batch_size, sampler=own_sampler(draw, alone) if kind == "own sampler" else None)


def training_data(draw, alone, model):
    batch_size = draw.batch_size * (draw.size if alone or draw.split_batches else 1)
    options = {"collate_fn": COLLATES[draw.collate], "num_workers": draw.workers}
    if draw.source.endswith("a rank"):
        kind = StatefulBatches if "stateful" in draw.source else Batches
        return (with_length(kind) if draw.has_length else kind)(draw, range(draw.size) if alone else [rank()])
    if draw.source == "dealt stream":
        return DataLoader((SizedIds if draw.has_length else Ids)(draw.count), batch_size, **options)
    ids = range(draw.count * (2 if draw.source == "curriculum" else 1))
    data = [None if draw.collate == "drops samples" and each % 5 == 3 else each for each in ids]
    if draw.source == "batch sampler":
        return DataLoader(data, batch_sampler=UnevenBatches(RandomSampler(data), draw.size if alone else 1), **options)
    sampler = {
        "in order": None,
        "shuffled": RandomSampler(data),
        "weighted": WeightedRandomSampler(range(1, draw.count + 1), draw.count),
        "sampler with set_epoch": ByEpoch(draw.count),
        "curriculum": Curriculum(draw.count, model),
        "own sampler": own_sampler(draw, alone),
    }[draw.source]
    kind = ReadsAhead if draw.in_a_thread else DataLoader
    return kind(data, batch_size, sampler=sampler, drop_last=draw.drop_last, **options)


def ids_of(batch):
    return batch["ids"] if isinstance(batch, dict) else batch


class Model(Toy):
    """Whatever a habit keeps feeds into the loss, so the weights show any difference."""

    def __init__(self, habits):
        super().__init__()
        self.habits, self.automatic_optimization = habits, "manual optimization" not in habits
        self.own = torch.full((1,), float(rank()), dtype=torch.float64, requires_grad=True)

    def build(self):
        self.error, self.rare = torchmetrics.MeanSquaredError(), nn.Linear(3, 1)
        self.running = torchmetrics.RunningMean(window=2)
        self.norm, self.table = nn.BatchNorm1d(1, momentum=None, affine=False), nn.Parameter(torch.zeros(1))
        self.register_buffer("teacher", self.body.weight.detach().clone())
        for name in ("calls", "total", "gathered"):
            self.register_buffer(name, torch.zeros(()))

    def training_step(self, batch, index):
        ids = ids_of(batch)
        if "rate set in the step" in self.habits:
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.95
        if "counter" in self.habits:
            self.calls += 1
        errors = self.errors(ids) * (2 + (self.calls + self.total + self.gathered).sin())
        if "teacher" in self.habits:
            self.teacher.lerp_(self.body.weight.detach(), 0.3)
            errors = errors + (self.hidden(ids) - features(ids) @ self.teacher.T).square().mean(1)
        if "branch" in self.habits and (chosen := ids % 7 == 2).any():
            errors = errors + self.rare(features(ids)).squeeze(1).square() * chosen
        if "batch norm" in self.habits:  # Its output would depend on the division into ranks, so it is not used.
            for view in (ids, ids * ids):
                self.norm(features(view).unsqueeze(1))
        if "growing table" in self.habits:
            errors = errors + (self.table[ids % len(self.table)] - 1).square()
        loss = errors.mean()
        self.log("train", loss, on_step=False, on_epoch=True, batch_size=len(ids))
        if "None from the step" in self.habits and index == 1:
            return None
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()
        return None

    def grow_table(self):
        """It gains a row in a new parameter and in the old one by turns, and its optimizer's state goes along."""
        optimizer, old = self.trainer.optimizers[0], self.table
        state = optimizer.state.pop(old, {})
        values = nn.functional.pad(old.detach(), (0, 1))
        if len(old) % 2:
            self.table = nn.Parameter(values)
        else:
            old.data, old.grad = values, None
        group = optimizer.param_groups[0]
        group["params"] = [self.table if parameter is old else parameter for parameter in group["params"]]
        optimizer.state[self.table] = {k: nn.functional.pad(v, (0, 1)) if v.dim() else v for k, v in state.items()}

    def on_load_checkpoint(self, checkpoint):
        self.table.data = checkpoint["state_dict"]["table"].clone()

    def ending(self):
        """All that training has left. A rank's own parameter has no gradient, and so must be as the rank made it."""
        return torch.cat([weights(self), self.norm.running_mean, self.norm.running_var, self.own.detach() - rank()])

    def on_train_batch_start(self, batch, index):
        if "growing table" in self.habits and len(self.table) <= self.global_step // 2:
            self.grow_table()
        if "sum before each batch" in self.habits:
            total = ids_of(batch).sum() * (not stands_in(self))
            if self.trainer.world_size > 1:
                dist.all_reduce(total)
            self.total += total

    def on_train_batch_end(self, outputs, batch, index):
        if "barrier after each batch" in self.habits:
            self.trainer.strategy.barrier()

    def on_train_epoch_start(self):
        data = self.trainer.train_dataloader
        if "walk before each epoch" in self.habits and isinstance(getattr(data, "dataset", None), list):
            assert len(list(data)) == len(data)
        if "gather before each epoch" in self.habits:
            self.gathered.copy_(self.all_gather(self.head.bias.detach().sum()).mean())

    def validation_step(self, ids, index):
        self.log("validation", self.loss(ids))

    def test_step(self, ids, index):
        self.error.update(self.predict_step(ids, index), ids.double())
        self.running(self.loss(ids))
        self.log_dict({"error": self.error, "loss": self.loss(ids), "running": self.running})
        self.log("count", float(len(ids)), reduce_fx="sum")

    def predict_step(self, ids, index):
        return self.head(self.hidden(ids)).squeeze(1)

    def configure_optimizers(self):
        outside = [self.own] if "a rank's own parameter" in self.habits else []
        optimizer = torch.optim.Adam([*self.parameters(), *outside], lr=0.02, eps=1e-4)
        if not self.automatic_optimization:
            return optimizer
        schedulers = [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]
        if "validation" in self.habits:
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.1)
            schedulers.append({"scheduler": plateau, "monitor": "validation", "strict": False})
        return [optimizer], schedulers
