"""Faults that a run must outlive: `python -m tests.chaos.survival`. Exits with 1 if any round went wrong.

A round kills a rank, or has one run out of memory. After a kill the job starts again, on any number of ranks. It must
end on the weights and buffers of one unbroken process, repeat no step that a survivor had finished, and leave nothing.
"""

import argparse
import itertools
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import lightning as L
import psutil
import torch
from torch import nn

from tests import toys
from tests.gpu.hardware import Hardware
from tests.gpu.models import Logged, state_of
from tests.ranks import try_ranks

SAMPLES, GLOBAL_BATCH, EPOCHS = 50, 12, 3
BATCHES = EPOCHS * -(-SAMPLES // GLOBAL_BATCH)
_MOST_CALLS = 6000  # a batch and a validation make about this many


@dataclass(frozen=True)
class Plan:
    """The fault comes in batch number `batch` of the run. A kill comes `calls` Python calls after that began."""

    fault: str
    where: str
    size: int
    next_size: int
    rank: int
    batch: int
    calls: int
    room: int
    accumulation: int = 1
    validates_every: int | None = None
    own_generator: bool = False
    workers: int = 0
    is_manual: bool = False

    @classmethod
    def drawn(cls, seed):
        draw = random.Random(seed)
        fault, size = draw.choice(("kill", "kill", "kill", "forward", "backward")), draw.choice((2, 3))
        is_manual = fault == "kill" and draw.random() < 0.15
        return cls(
            fault=fault,
            where=draw.choice(("shared_memory", "distributed", "simulated GPU")),
            size=size,
            next_size=draw.choice((1, 2, 3)),
            rank=draw.randrange(size),
            batch=draw.randrange(BATCHES - 3),
            calls=int(draw.random() ** 2 * _MOST_CALLS),
            room=draw.choice((1, 2, 3)),
            accumulation=1 if is_manual else draw.choice((1, 1, 2, 3)),
            validates_every=draw.choice((None, None, 2)),
            own_generator=draw.random() < 0.3,
            workers=draw.choice((0, 0, 0, 1)),
            is_manual=is_manual,
        )


class Model(Logged):
    """It has state in its optimizer, in a scheduler, in a buffer that the step moves and in one that a hook does."""

    def __init__(self, plan, strikes):
        super().__init__()
        self.plan, self.strikes, self.automatic_optimization = plan, strikes, not plan.is_manual

    def build(self):
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("average", torch.zeros(4, 3))

    def hidden(self, ids):
        hidden, plan = super().hidden(ids), self.plan
        if plan.fault == "kill":
            return self.norm(torch.stack([hidden, hidden.square()], dim=2)).mean(2)
        if self.is_struck and len(ids) > plan.room:
            if plan.fault == "forward" or not hidden.requires_grad:
                _run_out()
            hidden.register_hook(_run_out)
        return hidden

    @property
    def is_struck(self):
        is_due = self.trainer.fit_loop.total_batch_idx >= self.plan.batch
        return self.strikes and self.global_rank == self.plan.rank and is_due

    def training_step(self, ids, index):
        loss = super().training_step(ids, index)
        if not self.plan.is_manual:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()
        self.lr_schedulers().step()

    def on_train_batch_start(self, *_):
        if self.is_struck and self.plan.fault == "kill" and sys.getprofile() is None:
            sys.setprofile(partial(_count_down, itertools.count(self.plan.calls, -1), os.getpid()))

    def on_train_batch_end(self, *_):
        self.average.lerp_(self.body.weight.detach(), 0.3)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Witness(L.Callback):
    """Writes down each step that a rank has finished, and its processes."""

    def __init__(self, folder):
        self.folder = folder

    def on_train_start(self, trainer, module):
        (self.folder / f"first{trainer.global_rank}").write_text(str(trainer.global_step))

    def on_train_batch_end(self, trainer, *_):
        with open(self.folder / f"steps{trainer.global_rank}", "a") as file:
            print(trainer.global_step, file=file)
        with open(self.folder / "processes", "a") as file:
            file.write("".join(f"{process.pid}\n" for process in multiprocessing.active_children()))


def _run_out(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


def _count_down(counter, pid, frame, event, _):
    if event == "call" and next(counter) <= 0 and os.getpid() == pid:
        os.kill(pid, signal.SIGKILL)


def _fit(plan, make_trainer, strikes=False, **options):
    L.seed_everything(0, verbose=False)
    generator = torch.Generator().manual_seed(1) if plan.own_generator else None
    data = toys.loader(SAMPLES, GLOBAL_BATCH, shuffle=True, generator=generator, num_workers=plan.workers)
    trainer = make_trainer(
        max_epochs=EPOCHS, accumulate_grad_batches=plan.accumulation, val_check_interval=plan.validates_every, **options
    )
    trainer.fit(model := Model(plan, strikes), data, toys.loader(14, GLOBAL_BATCH))
    return state_of(model)


def _start(plan, size, folder, strikes):
    strategy = {"split_batches": True, "rescue_dir": folder / "rescue", "unused_parameters": "ignore"}
    strategy |= {"on_oom": "raise" if plan.fault == "kill" else "split", **toys.ONE_PARAMETER_A_BUCKET}
    options = {"strikes": strikes, "callbacks": [Witness(folder)], "sync_batchnorm": plan.fault == "kill"}
    if plan.where == "simulated GPU":
        hardware = Hardware.simulated(size)
        return hardware.attempt(partial(_fit, plan, partial(hardware.trainer, strategy), **options), timeout_s=60)
    make_trainer = partial(toys.trainer, {**strategy, "transport": plan.where})
    return try_ranks(partial(_fit, plan, make_trainer, **options), size, timeout_s=60)


def _unbroken(plan):
    """With a generator of its own, only a loader with workers shuffles in one process as in a plain loop."""
    alone = Plan(**{**vars(plan), "workers": int(plan.own_generator)})
    return try_ranks(partial(_fit, alone, partial(toys.trainer, "auto")), 1)[0].value


def play(plan):
    """Returns what went wrong."""
    with tempfile.TemporaryDirectory() as name:
        folder, problems = Path(name), []
        (folder / "processes").touch()
        outcomes = first = _start(plan, plan.size, folder, strikes=True)
        if plan.fault == "kill":
            if 0 in (codes := [outcome.exit_code for outcome in outcomes]) or codes[plan.rank] != -signal.SIGKILL:
                problems.append(f"wrong exit: {codes}")
            survivors = [path for path in folder.glob("steps*") if path.name != f"steps{plan.rank}"]
            finished = max((int(path.read_text().split()[-1]) for path in survivors), default=0)
            outcomes = _start(plan, plan.next_size, folder, strikes=False)
            if (resumed_at := int((folder / "first0").read_text())) < finished:
                problems.append(f"steps lost: {finished} were done, and it resumed at {resumed_at}")
        elif "ran out of memory" not in outcomes[0].output:
            problems.append("no batch was split")
        expected = _unbroken(plan)
        if any(each.value is None for each in outcomes):
            problems.append("it did not finish")
        elif not (gap := max((each.value - expected).abs().max() for each in outcomes)) < 1e-8:
            problems.append(f"weights or buffers differ by {gap:.2g}")
        problems += [f"file left: {path.name}" for path in (folder / "rescue").iterdir()]
        problems += [f"process left: {pid}" for pid in _still_there(set((folder / "processes").read_text().split()))]
    logs = [f"--- {each.output[-600:]}\n{(each.error or '')[-600:]}" for each in (*first, *outcomes)]
    return problems + logs if problems else []


def _still_there(pids):
    deadline = time.monotonic() + 2
    while (alive := [pid for pid in pids if _lives(int(pid))]) and time.monotonic() < deadline:
        time.sleep(0.05)
    return alive


def _lives(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="the first round's. Each further round takes the next")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    kinds, failures = Counter(), 0
    for seed in range(options.seed, options.seed + options.rounds):
        plan = Plan.drawn(seed)
        kinds[f"{plan.fault}, {plan.where}"] += 1
        if problems := play(plan):
            failures += 1
            print(f"Seed {seed}: {plan}", *problems, sep="\n", flush=True)
    print(*(f"{kind:<28}{count:>4}" for kind, count in sorted(kinds.items())), sep="\n")
    print(f"{options.rounds} rounds, {failures} went wrong")
    return bool(failures)


if __name__ == "__main__":
    from tests.chaos import survival  # so that the ranks find its classes by name

    sys.exit(survival.main())
