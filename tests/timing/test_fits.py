"""What a fit charges to each part. The clock stands still unless the test moves it, so no real time is measured."""

from contextlib import contextmanager

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_lockstep import DataParallelStrategy
from lightning_lockstep.adapters.patches import Patches
from lightning_lockstep.adapters.trainer import fit_loop
from lightning_lockstep.adapters.trainer.timed_loop import time_other_strategy
from lightning_lockstep.timing.advice import Balance
from lightning_lockstep.timing.clock import StepClock
from lightning_lockstep.timing.step_times import pool
from tests.fabric.loops import launched
from tests.ranks import run_ranks
from tests.toys import Stream, Toy, notices, rank, trainer

EXPECTED = {"data": 2, "forward": 10, "backward": 100, "exchange": 0, "waiting": 0, "update": 1000, "other": 10000}
NOW = [0.0]


@contextmanager
def made_up_time():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StepClock, "_now", lambda self: NOW[0])
        yield


def spend(seconds):
    NOW[0] += seconds


class Slow(list):
    def __getitem__(self, index):
        spend(1)
        return index


class SlowSGD(torch.optim.SGD):
    def step(self, closure=None):
        loss = closure and closure()
        spend(1000)
        return loss


class Model(Toy):
    def forward(self, ids):
        return self.errors(ids)

    def loss(self, ids):
        spend(10)
        (errors := self.errors(ids)).register_hook(lambda _: spend(100))
        return errors.mean()

    def on_train_batch_end(self, *_):
        spend(10000)

    def validation_step(self, ids, index):
        spend(7)

    def configure_optimizers(self):
        return SlowSGD(self.parameters())


class Manual(Model):
    def training_step(self, ids, index):
        self.manual_backward(self.loss(ids))
        self.optimizers(use_pl_optimizer=index % 2 == 0).step()


@made_up_time()
def fit(model, strategy, **options):
    model.automatic_optimization = not isinstance(model, Manual)
    run = trainer(strategy, max_epochs=2, val_check_interval=2, **options)
    run.fit(model, DataLoader(Slow(range(12)), 2), DataLoader(Slow(range(4)), 2))
    return run


@pytest.mark.parametrize("kind", [Model, Manual])
def test_every_rank_gets_all_ranks_times(kind):
    assert run_ranks(lambda: fit(kind(), {}).strategy.step_times) == [[EXPECTED] * 2] * 2


def test_a_wait_in_the_users_own_collective_is_no_part_of_forward():
    class Reduces(Model):
        def loss(self, ids):
            waits.append(3 if rank() else 9)
            dist.all_reduce(torch.ones(1))
            return super().loss(ids)

    def work():
        original = dist.Work.wait

        def wait(handle):
            spend(waits.pop() if waits else 0)  # Only a call's first wait takes time.
            return original(handle)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dist.Work, "wait", wait)
            return fit(Reduces(), {}).strategy.step_times

    waits = []
    assert run_ranks(work)[0] == [{**EXPECTED, "exchange": 3, "waiting": 6}, {**EXPECTED, "exchange": 3}]


def test_the_advice_is_told_whether_the_training_batches_were_balanced():
    class Gathers(Toy):
        def loss(self, ids):
            self.all_gather(ids)
            return super().loss(ids)

    def work():
        told, samples = [], DataLoader(range(8), 2)
        with pytest.MonkeyPatch.context() as patch, notices():
            patch.setattr(fit_loop, "report", lambda times, prints_table, balance: told.append(balance))
            for model, loader in [(Toy(), samples), (Gathers(), samples), (Toy(), DataLoader(Stream([4, 4]), 2))]:
                trainer({"balance_by": list}).fit(model, loader)
        return told

    assert run_ranks(work)[0] == [Balance.APPLIED, Balance.HELD_BACK, Balance.HELD_BACK]


def test_data_parallel_is_one_rank_and_prints_its_table(capsys):
    strategy = DataParallelStrategy(print_step_times=True)
    assert strategy.step_times == []
    fit(Model(), strategy, devices=2)
    assert strategy.step_times == [EXPECTED]
    assert "as the mean of 11:" in capsys.readouterr().out


def test_lightnings_own_strategy_can_be_timed():
    class Timer(L.Callback):
        def on_train_start(self, run, module):
            self.patches = Patches()
            self.clock = time_other_strategy(run, self.patches)

        def on_train_end(self, run, module):
            self.patches.undo()

    fit(Model(), "auto", callbacks=[timer := Timer()])
    assert pool([timer.clock.tally()]).as_list() == [EXPECTED]


def test_fabric_leaves_out_evaluation_and_the_time_between_epochs():
    def loop():
        fabric, net = launched(), Model()
        _, optimizer = fabric.setup(net, net.configure_optimizers())
        batches = fabric.setup_dataloaders(DataLoader(Slow(range(12)), 2))
        for _ in range(2):
            for ids in batches:
                fabric.backward(net.loss(ids))
                optimizer.step()
            with torch.no_grad():
                for _ in batches:
                    spend(7)
            spend(5)
        return fabric.strategy.step_times

    assert run_ranks(lambda: made_up_time()(loop)()) == [[{**EXPECTED, "other": 0}] * 2] * 2
