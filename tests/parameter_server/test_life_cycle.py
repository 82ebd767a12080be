"""How the server starts and ends."""

import ipaddress
import os
import signal
import time

import lightning.pytorch as pl
import psutil
import pytest
import torch
from torch import nn
from torch.distributed import rpc
from torch.testing import assert_close

from lightning_lockstep.errors import LockstepWarning, RankFailedError
from lightning_lockstep.job import listeners
from lightning_lockstep.job.causes import Cause
from lightning_lockstep.job.lifetime import current_world
from lightning_lockstep.launch import fresh
from lightning_lockstep.launch.server import Session
from lightning_lockstep.parameter_server import wire
from tests.parameter_server.models import Rnn, alone, loader, served
from tests.ranks import run_ranks, try_ranks

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


class Witness(nn.Linear):
    """Notes where it runs."""

    def __init__(self):
        super().__init__(6, 13)
        self.register_buffer("pid", torch.tensor(0))

    def forward(self, states):
        self.pid.fill_(os.getpid())
        return super().forward(states)


class Watched(Rnn):
    def build(self):
        self.decoder = Witness()

    def on_train_batch_end(self, *_):
        self.server = int(self.decoder.pid)


class At(pl.Callback):
    def __init__(self, rank, act):
        self.rank, self.act = rank, act

    def on_train_batch_start(self, trainer, model, batch, index):
        if (trainer.global_step, trainer.global_rank) == (2, self.rank):
            self.act(model)


def test_everything_listens_on_loopback_and_nothing_is_left():
    def look(model):
        for pid in (os.getpid(), model.server):
            model.listening += [c.laddr.ip for c in psutil.Process(pid).net_connections() if c.status == "LISTEN"]
        model.server_maps = [entry.path for entry in psutil.Process(model.server).memory_maps()]

    model = Watched()
    model.listening = []
    served(callbacks=[At(0, look)]).fit(model, loader())
    assert model.server != os.getpid()
    assert len(model.listening) >= 2
    assert all(ipaddress.ip_address(address).is_loopback for address in model.listening)
    assert not [path for path in model.server_maps if path.startswith("/dev/shm/") and "/sem." not in path]
    assert not psutil.pid_exists(model.server)
    assert not rpc.api._is_current_rpc_agent_set()


def test_a_caller_without_the_token_is_not_taken_for_the_server(monkeypatch):
    strangers, start = [], fresh.start_ranks

    def call_first(serve, *args, **options):
        if isinstance(invitation := serve.args[0], listeners.Invitation):
            for token in ("", "0" * len(invitation.token)):
                strangers.append(listeners.call(invitation._replace(token=token), None, 5))
        return start(serve, *args, **options)

    monkeypatch.setattr(fresh, "start_ranks", call_first)
    model, expected = Rnn(), Rnn()
    served().fit(model, loader())
    alone().fit(expected, loader())
    assert_close(model.state_dict(), expected.state_dict())
    assert len(strangers) == 2
    for stranger in strangers:
        with stranger:
            assert stranger.recv(1) == b""


def test_a_sigterm_for_the_server_alone_stops_the_job():
    def job():
        terminate = At(0, lambda model: os.kill(model.server, signal.SIGTERM))
        served(max_epochs=-1, callbacks=[terminate]).fit(Watched(), loader())

    assert "SIGTERMException" in try_ranks(job, 2, timeout_s=60)[0].error


def test_the_servers_death_ends_the_trainers_and_the_next_call_works():
    model = Watched()
    kill = At(1, lambda model: os.kill(model.server, signal.SIGKILL))
    with (
        pytest.warns(LockstepWarning, match="lost"),
        pytest.raises(RankFailedError, match=r"The parameter server \(pid \d+ .* was killed by SIGKILL"),
    ):
        served(devices=2, max_epochs=-1, callbacks=[kill]).fit(model, loader(2))
    assert model.embedding.weight.isnan().all()
    model.load_state_dict(Watched().state_dict())
    served().fit(model, loader())
    assert model.embedding.weight.isfinite().all()


def test_a_trainers_death_ends_the_server_and_rank_0_keeps_the_weights():
    model = Watched()
    die = At(1, lambda model: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(RankFailedError, match="Rank 1"):
        served(devices=2, max_epochs=-1, callbacks=[die]).fit(model, loader(2))
    assert not psutil.pid_exists(model.server)
    expected = Watched()
    alone(max_steps=2).fit(expected, loader(4))
    assert_close(model.embedding.weight, expected.embedding.weight)


def test_an_error_on_the_server_comes_with_its_traceback():
    with pytest.raises(RankFailedError, match=r"(?s)parameter server raised IndexError.*in embedding"):
        served().fit(Rnn(words=3), loader())


def test_one_rank_more_than_devices_is_the_server_for_the_whole_job():
    def job():
        model, trainer = Rnn(), served(devices=2)
        trainer.fit(model, loader(2))
        return model.state_dict(), trainer.test(model, loader(2), verbose=False)

    *trainers, server = try_ranks(job, 3)
    assert "SystemExit: 0" in server.error
    expected = Rnn()
    alone().fit(expected, loader(4))
    for outcome in trainers:
        assert outcome.error is None
        assert_close(outcome.value[0], expected.state_dict())
        assert outcome.value[1] == [pytest.approx(alone().test(expected, loader(), verbose=False)[0])]


@pytest.mark.parametrize("victim", ["rank 0", "server"])
def test_a_death_ends_all_ranks_of_a_launched_job(victim):
    def kill(model):
        os.kill(model.server if victim == "server" else os.getpid(), signal.SIGKILL)
        time.sleep(1)

    def job():
        served(devices=2, max_epochs=-1, callbacks=[At(0, kill)]).fit(Watched(), loader(2))

    outcomes = try_ranks(job, 3, timeout_s=40)
    assert all(outcome.exit_code != 0 for outcome in outcomes)
    if victim == "server":
        assert all("The parameter server" in outcome.error for outcome in outcomes[:2])
    else:
        assert "rank 0 is gone" in outcomes[2].output


def test_a_failure_that_arrives_during_a_failed_join_does_not_stop_the_clean_up():
    def job():
        join, close = wire.join, Session.close

        def join_and_fail(*args):
            join(*args)
            raise TimeoutError("joining")

        def close_interrupted(session, *, together):
            Session.close = close
            current_world().report(Cause("died", None, "The parameter server is gone."))
            signal.raise_signal(signal.SIGURG)
            close(session, together=together)

        wire.join, Session.close = join_and_fail, close_interrupted
        with pytest.raises((TimeoutError, RankFailedError)):
            served().fit(Rnn(), loader())
        return rpc.api._is_current_rpc_agent_set()

    assert run_ranks(job, 1, timeout_s=60) == [False]


def test_ctrl_c_that_reaches_the_server_too_leaves_rank_0_its_weights():
    def interrupt(model):
        os.kill(model.server, signal.SIGINT)
        time.sleep(0.5)
        raise KeyboardInterrupt

    def job():
        model = Watched()
        with pytest.raises((SystemExit, KeyboardInterrupt)):
            served(callbacks=[At(0, interrupt)]).fit(model, loader())
        return model.embedding.weight.detach().clone()

    expected = Watched()
    alone(max_steps=2).fit(expected, loader())
    assert_close(try_ranks(job, 2, timeout_s=60)[0].value, expected.embedding.weight)


def test_a_server_that_does_not_answer_is_ended_after_a_trainers_death():
    def stop_and_die(model):
        os.kill(model.server, signal.SIGSTOP)
        time.sleep(0.5)  # until rank 0 waits in RPC
        os.kill(os.getpid(), signal.SIGKILL)

    class Asking(Watched):
        def on_train_batch_start(self, batch, index):
            if self.global_step == 2:
                time.sleep(0.2)
                self.embedding(batch[0])

    model = Asking()
    with pytest.warns(LockstepWarning, match="lost"), pytest.raises(RankFailedError, match="Rank 1"):
        served(devices=2, max_epochs=-1, callbacks=[At(1, stop_and_die)]).fit(model, loader(2))
    assert not psutil.pid_exists(model.server)
