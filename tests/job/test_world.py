import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
import torchmetrics

from lightning_lockstep.errors import ConfigurationError, LockstepError, PartedWaysError, RankFailedError
from lightning_lockstep.job import interfaces
from lightning_lockstep.job.backends import choose_backend
from lightning_lockstep.job.lifetime import close_world, current_world, open_world
from lightning_lockstep.job.stores import parse_init_method
from tests.ranks import free_port, run_ranks, try_ranks
from tests.worlds import open_world_from_env


def total(group=None):
    value = torch.ones(1)
    dist.all_reduce(value, group=group)
    return int(value)


def listening_on():
    return {c.laddr.ip for c in psutil.Process().net_connections("tcp") if c.status == psutil.CONN_LISTEN}


def outcome_of(world, action):
    """What a Trainer call would raise."""
    try:
        action()
        time.sleep(30)
    except Exception as error:
        return world.fail(error)


def test_every_init_method_opens_on_loopback_and_leaves_nothing(tmp_path):
    methods = [None, "env://", f"tcp://localhost:{free_port()}", f"file://{tmp_path}/meet", f"file://{tmp_path}/meet"]

    def process_state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGURG)]
        return dict(os.environ), threading.enumerate(), sys.excepthook, handlers

    def work():
        before = process_state()
        for method in methods:
            world = open_world_from_env(init_method=method)
            assert open_world_from_env() is world is current_world()
            assert (total(), total(world.new_group()), world.machines) == (3, 3, [[0, 1, 2]])
            assert listening_on() == {"127.0.0.1"}
            closed = []
            world.on_close(lambda closed=closed: closed.append(dist.is_initialized()))
            close_world()
            assert closed == [True] and not dist.is_initialized() and process_state() == before
            with pytest.raises(LockstepError, match="ranks are gone"):
                world.check()
        assert not listening_on()

    run_ranks(work, 3)
    assert not list(tmp_path.iterdir())


def test_a_world_of_one_needs_no_variables():
    world = open_world_from_env()
    try:
        assert (world.size, total(world.new_group())) == (1, 1)
    finally:
        close_world()


def test_the_users_group_is_used_and_never_destroyed():
    def work():
        dist.init_process_group("gloo")
        os.environ["NODE_RANK"] = os.environ["RANK"]
        world = open_world_from_env()
        assert (total(world.new_group()), world.machines) == (2, [[0], [1]])
        close_world()
        return total()

    assert run_ranks(work) == [2, 2]


@pytest.mark.parametrize("content", ['{"lockstep": ["127.0.0.1", PORT]}', "\0\0left by torch"])
def test_a_stale_file_is_refused_and_kept(tmp_path, content):
    path = tmp_path / "meet"
    path.write_text(content.replace("PORT", str(free_port())))
    for outcome in try_ranks(lambda: open_world_from_env(init_method=f"file://{path}")):
        assert f"{path} already exists: it is stale" in outcome.error
    assert path.exists()


def test_a_taken_port_is_named(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as held:
        monkeypatch.setenv("MASTER_PORT", port := str(held.getsockname()[1]))
        with pytest.raises(ConfigurationError, match=f"port {port}, given by MASTER_PORT"):
            open_world_from_env()
    assert current_world() is None


def test_a_rank_that_never_comes_is_named(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(RankFailedError, match="for ranks 1, 2 to join"):
        open_world_from_env(timeout_s=0.2)


@pytest.mark.parametrize("backend", ["tcp", "glue"])
def test_an_absent_backend_lists_the_others(backend):
    with pytest.raises(ConfigurationError, match=f"'{backend}'.*Available backends: gloo"):
        choose_backend(backend, torch.device("cpu"))


@pytest.mark.parametrize("method", ["tcp://host", "tcp://host:http", "file://relative/path", "zeus://", "/tmp/x"])
def test_a_bad_init_method_is_refused(method):
    with pytest.raises(ConfigurationError, match="tcp://host:port"):
        parse_init_method(method, "127.0.0.1", 0, one_machine=True)


def test_an_exception_reaches_ranks_that_sleep_or_sit_in_gloo():
    def work():
        world = open_world_from_env()
        actions = [dist.barrier, lambda: None, lambda: int("bad sample")]
        error = outcome_of(world, actions[world.rank])
        return type(error), str(error)

    *others, raiser = run_ranks(work, 3, timeout_s=25)
    assert raiser[0] is ValueError
    for kind, text in others:
        assert kind is RankFailedError and "Traceback" in text
        assert text.splitlines()[-1].startswith("Rank 2 raised ValueError: invalid literal")


@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_is_noticed_though_a_forked_child_lives_on(victim):
    def work():
        world = open_world_from_env()
        if world.rank == victim:
            dist.barrier()  # the other rank has then opened its world too
            multiprocessing.get_context("fork").Process(target=time.sleep, args=(4,)).start()
            os.kill(os.getpid(), signal.SIGKILL)
        began = time.monotonic()
        return str(outcome_of(world, lambda: (dist.barrier(), dist.barrier()))), time.monotonic() - began < 4

    text, before_the_child_ended = try_ranks(work)[1 - victim].value
    assert text.startswith(f"Rank {victim} (process") and "SIGKILL" in text and before_the_child_ended


def wait_for_a_handle(group):
    handle = dist.all_reduce(torch.ones(1), group=group, async_op=True)
    handle.wait()


def test_the_users_own_collectives_are_seen_to_part_ways():
    def work():
        world = open_world_from_env()
        group = dist.new_group()
        metric = torchmetrics.SumMetric()
        metric.update(1.0)

        actions = [metric.compute, lambda: wait_for_a_handle(group), lambda: dist.recv(torch.ones(1), 0)]
        return outcome_of(world, actions[world.rank])

    for error in run_ranks(work, 3, timeout_s=25):
        assert isinstance(error, PartedWaysError)
        assert "rank 0: waiting in SumMetric.compute()" in str(error)
        assert "rank 1: waiting in the wait() of an asynchronous collective" in str(error)
        assert "rank 2: waiting in torch.distributed.recv" in str(error)
        assert " in wait_for_a_handle" in str(error) and " in outcome_of" in str(error)


@pytest.mark.parametrize("waiter", [0, 1])
def test_a_rank_that_left_is_not_blamed_on_the_connection(waiter):
    def work():
        world = open_world_from_env()
        return str(outcome_of(world, total)) if world.rank == waiter else None

    text = run_ranks(work)[waiter]
    assert f"rank {waiter}: waiting in torch.distributed.all_reduce" in text and f"rank {1 - waiter}: finished" in text


def test_slow_work_passes_until_the_timeout():
    def work():
        world = open_world_from_env(timeout_s=5)
        time.sleep(3.5 * world.rank)
        assert total() == 2
        return str(outcome_of(world, total if world.rank == 0 else lambda: None))

    for text in run_ranks(work):
        assert "Timed out after 5 s in torch.distributed.all_reduce, waiting for rank 1" in text
        assert "rank 1: working at" in text and "in outcome_of" in text


def test_ctrl_c_waits_for_the_end_of_an_uninterrupted_block():
    def work():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        world, steps = open_world_from_env(), []
        with pytest.raises(KeyboardInterrupt), world.uninterrupted():
            with world.uninterrupted():
                signal.raise_signal(signal.SIGINT)
            steps.append("whole")
        return steps

    assert run_ranks(work, 1) == [["whole"]]


def test_a_rank_that_cannot_make_its_group_frees_rank_zero_and_spoils_no_later_world():
    def work():
        if int(os.environ["RANK"]):
            os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
        with pytest.raises(RuntimeError, match="absent0"):
            open_as_in_a_notebook()
        os.environ.pop("GLOO_SOCKET_IFNAME", None)
        open_world_from_env(init_method=f"tcp://localhost:{port}")
        return total(), dist.group.WORLD.group_name

    port = free_port()
    assert run_ranks(work, timeout_s=25) == [(2, "0")] * 2  # the name that a new process would give it


def test_unpickling_what_was_gathered_counts_as_work():
    class Slow:
        def __reduce__(self):
            return time.sleep, (4,)

    def work():
        rank = open_world_from_env().rank
        dist.gather_object(Slow() if rank else None, None if rank else [None, None])
        return total()

    assert run_ranks(work) == [2, 2]


def open_as_in_a_notebook():
    """A world whose failure never ends the process, so that only a broken wait gets a rank out."""
    place = {"rank": int(os.environ["RANK"]), "size": int(os.environ["WORLD_SIZE"]), "address": "127.0.0.1"}
    defaults = {"device": torch.device("cpu"), "backend": None, "init_method": None, "one_machine": True}
    port = int(os.environ["MASTER_PORT"])
    return open_world(**place, **defaults, port=port, timeout=timedelta(minutes=30), lasts_for_job=False)


@contextmanager
def connecting_all_the_time(port):
    """Yields the connections that a thread of the user's opens to `port` meanwhile."""
    opened, stop = [], threading.Event()

    def connect():
        while not stop.wait(0.002) and len(opened) < 400:
            opened.append(socket.create_connection(("127.0.0.1", port)))
            opened[-1].settimeout(None)

    (thread := threading.Thread(target=connect)).start()
    try:
        yield opened
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("fault", ["in a collective", "in new_group"])
def test_a_failure_leaves_the_users_connections_as_they_were(fault):
    def work():
        socket.setdefaulttimeout(20)
        with connecting_all_the_time(port) as opened:
            world = open_as_in_a_notebook()
            groups = [world.new_group() for _ in range(3)]
            if world.rank == 1:
                os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
            actions = [lambda: total(groups[-1]), lambda: int("absent0")]
            error = outcome_of(world, world.new_group if fault == "in new_group" else actions[world.rank])
        close_world()
        assert "absent0" in str(error) and opened
        return sum(connection.send(b"x") != 1 or not os.get_blocking(connection.fileno()) for connection in opened)

    with socket.create_server(("127.0.0.1", 0), backlog=1000) as server:
        port = server.getsockname()[1]
        assert run_ranks(work, timeout_s=40) == [0, 0]


@pytest.mark.parametrize("count", [1, 2])
def test_a_wait_on_a_backends_work_is_broken_though_its_peer_never_hangs_up(count):
    def work():
        loopback = interfaces.loopback()
        os.environ["GLOO_SOCKET_IFNAME"] = ",".join([loopback] * count)
        world = open_as_in_a_notebook()
        backend = [world.new_group(), world.new_group()][1]._get_backend(torch.device("cpu"))
        if world.rank == 1:
            world.fail(ValueError("bad sample"))
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGSTOP)  # so its own watchdog closes nothing
            return None
        with ExitStack() as stack:
            stack.callback(os.kill, int(world.members[1].process.split()[1]), signal.SIGKILL)
            for pending in [backend.allreduce([torch.ones(5)]) for _ in range(2)]:  # one on each interface
                with pytest.raises(RankFailedError, match="bad sample"), world.waiting("gradients", "backward"):
                    pending.wait()
        return "freed"

    outcome = try_ranks(work, timeout_s=25)[0]
    assert (outcome.value, outcome.error) == ("freed", None)


def test_a_slow_wait_that_has_all_its_ranks_is_no_deadlock():
    def work():
        world = open_world_from_env()
        if world.rank < 2:
            with world.waiting("machines", "backward", ranks=[0, 1]):
                time.sleep(4.5)
        return total()

    assert run_ranks(work, 3, timeout_s=40) == [3, 3, 3]
