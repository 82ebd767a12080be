"""Trainer calls made from this very process, as from a notebook: it must be left as it was found."""

import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import lightning as L
import psutil
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch.distributed.optim import ZeroRedundancyOptimizer

from lightning_lockstep import LockstepError, LockstepStrategy
from lightning_lockstep.errors import ConfigurationError, PartedWaysError, RankFailedError
from lightning_lockstep.launch import worker_processes
from tests.launch.jobs import Model, at, loader, trainer, unbroken_weights


def process_state():
    return {
        "variables": {name: os.environ.get(name) for name in ("LOCAL_RANK", "WORLD_SIZE", "NODE_RANK", "MASTER_PORT")},
        "interface": os.environ.get("GLOO_SOCKET_IFNAME"),
        "threads": (torch.get_num_threads(), [t.name for t in threading.enumerate() if "watchdog" in t.name]),
        "handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGURG)],
        "hook": sys.excepthook,
        "group": dist.is_initialized(),
    }


def ranks_alive():
    """Fresh ranks are children of the warm interpreter."""
    return [rank for child in psutil.Process().children() for rank in child.children()]


@pytest.fixture(autouse=True)
def nothing_is_left(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    before = process_state()
    yield
    assert process_state() == before
    assert not ranks_alive()


@pytest.mark.parametrize(("method", "devices"), [("auto", 3), ("auto", 1), ("spawn", 2), ("fork", 2)])
def test_the_caller_keeps_the_run_and_can_go_on(method, devices, tmp_path):
    fitted, model = trainer(devices, LockstepStrategy(start_method=method), max_epochs=1), Model()
    fitted.fit(model, loader())
    assert fitted.test(model, loader(), verbose=False)[0]["loss"] == pytest.approx(
        model(torch.arange(23.0)).mean().item()
    )
    fitted.fit_loop.max_epochs = 2
    fitted.fit(model, loader())
    fitted.save_checkpoint(tmp_path / "x.ckpt")
    assert torch.load(tmp_path / "x.ckpt")["global_step"] == 2 * -(-23 // (2 * devices))


def test_the_caller_can_save_an_optimizer_that_was_spread_over_the_ranks(tmp_path):
    class Spread(Model):
        def __init__(self, in_step=None):
            super().__init__(in_step)
            self.scale = torch.nn.Parameter(torch.ones(1))

        def forward(self, ids):
            return super().forward(ids * self.scale)

        def configure_optimizers(self):
            if self.trainer.world_size == 1:
                return super().configure_optimizers()
            return ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam, lr=0.1)

    def saved_state(run, data):
        run.fit(model := Spread(), data)
        run.test(model, data, verbose=False)
        run.save_checkpoint(tmp_path / "x.ckpt")
        return torch.load(tmp_path / "x.ckpt")["optimizer_states"][0]["state"]

    sockets = set(psutil.Process().net_connections("tcp"))
    expected = saved_state(trainer(1, "auto"), torch.utils.data.DataLoader(torch.arange(23.0), batch_size=4))
    torch.testing.assert_close(saved_state(fitted := trainer(), loader()), expected, rtol=1e-4, atol=1e-5)
    assert fitted.optimizers and set(psutil.Process().net_connections("tcp")) <= sockets

    with pytest.raises(RankFailedError):
        (failed := trainer()).fit(Spread(at(1, 1, lambda _: 1 / 0)), loader())
    with pytest.raises(LockstepError, match="weights_only=True"):
        failed.save_checkpoint(tmp_path / "x.ckpt")
    failed.save_checkpoint(tmp_path / "x.ckpt", weights_only=True)


def test_a_collective_after_the_call_raises():
    sockets = set(psutil.Process().net_connections("tcp"))
    (fitted := trainer()).fit(model := Model(), loader())
    assert set(psutil.Process().net_connections("tcp")) <= sockets
    torch.testing.assert_close(model.weight, unbroken_weights())
    with pytest.raises(LockstepError):
        model.all_gather(torch.ones(1))
    assert fitted.state.finished


def test_a_ranks_traceback_arrives_and_callbacks_hear_of_it_once(tmp_path):
    class Counter(L.Callback):
        calls = 0

        def on_exception(self, *_):
            self.calls += 1

    failing = trainer(callbacks=[counter := Counter(), OnExceptionCheckpoint(tmp_path)], enable_checkpointing=True)
    with pytest.raises(RankFailedError, match=r"(?s)in training_step.*Rank 1 raised ZeroDivisionError"):
        failing.fit(Model(at(2, 1, lambda _: 1 / 0)), loader(num_workers=1))
    assert counter.calls == 1 and counter in failing.callbacks
    assert torch.load(tmp_path / "on_exception.ckpt")["global_step"] == 2


def test_a_failure_in_a_ranks_last_hook_is_not_lost():
    class Late(Model):
        def on_fit_end(self):
            time.sleep(0.3 * self.global_rank)
            assert self.global_rank == 0, "too late"

    with pytest.raises(RankFailedError, match="too late"):
        trainer().fit(Late(), loader())


def test_a_callback_that_raises_on_exception_does_not_prevent_teardown():
    class Clumsy(L.Callback):
        def on_exception(self, *_):
            raise KeyError("again")

    with pytest.raises(KeyError, match="again"):
        trainer(callbacks=Clumsy()).fit(Model(at(1, 0, lambda _: 1 / 0)), loader())


def test_a_killed_rank_is_named_with_its_signal():
    with pytest.raises(RankFailedError, match="Rank 1 was killed by SIGKILL"):
        trainer().fit(Model(at(1, 1, lambda _: os.kill(os.getpid(), signal.SIGKILL))), loader())


def test_ctrl_c_ends_a_busy_rank_and_not_the_caller():
    def in_step(model):
        time.sleep(60) if model.global_rank else signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        trainer().fit(Model(in_step), loader())


def test_a_sigterm_to_every_process_of_the_job_ends_in_a_checkpoint(tmp_path):
    def preempt(model):
        (rank,) = ranks_alive()
        for process in (rank.parent(), rank, psutil.Process()):
            process.terminate()

    stopped = trainer(callbacks=OnExceptionCheckpoint(tmp_path), enable_checkpointing=True, default_root_dir=tmp_path)
    with pytest.raises(SystemExit) as stop:
        stopped.fit(Model(at(1, 0, preempt)), loader())
    assert stop.value.code == 143 and torch.load(tmp_path / "on_exception.ckpt")["global_step"] == 2


def test_a_second_thread_is_refused_while_the_first_starts_its_ranks():
    def start_with_a_rival(*args, start=worker_processes.start_local_ranks):
        monkeypatch.undo()
        with ThreadPoolExecutor() as pool, pytest.raises(ConfigurationError, match="Another thread"):
            pool.submit(trainer().fit, Model(), loader()).result()
        return start(*args)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(worker_processes, "start_local_ranks", start_with_a_rival)
        trainer().fit(model := Model(), loader())
    torch.testing.assert_close(model.weight, unbroken_weights())


def test_a_save_on_rank_zero_alone_is_reported(tmp_path):
    with pytest.raises(PartedWaysError, match=r"rank 0: waiting in \S*save_checkpoint"):
        trainer().fit(Model(at(1, 0, lambda model: model.trainer.save_checkpoint(tmp_path / "x.ckpt"))), loader())


def test_sys_exit_on_one_rank_is_no_success():
    with pytest.raises(PartedWaysError, match="rank 1: finished"):
        trainer().fit(Model(at(1, 1, lambda _: sys.exit())), loader())


def test_a_taken_port_ends_the_ranks_that_were_started(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as held, monkeypatch.context() as patch:
        patch.setenv("MASTER_PORT", str(held.getsockname()[1]))
        with pytest.raises(ConfigurationError, match="given by MASTER_PORT"):
            trainer().fit(Model(), loader())


def test_a_rendezvous_file_does_not_outlive_the_start(tmp_path):
    seen = []
    strategy = LockstepStrategy(init_method=f"file://{tmp_path}/meet")
    trainer(strategy=strategy).fit(Model(lambda _: seen.extend(tmp_path.iterdir())), loader())
    assert not seen


@pytest.mark.parametrize(("method", "message"), [("popen", "plain script"), ("clone", "Choose one of 'auto'")])
def test_a_start_method_that_cannot_work_is_refused(method, message):
    with pytest.raises(ConfigurationError, match=message):
        trainer(strategy=LockstepStrategy(start_method=method)).fit(Model(), loader())
