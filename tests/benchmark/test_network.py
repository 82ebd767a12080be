"""The part `network` and its two hosts. Nothing here needs the machine to be fast."""

import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from lightning.pytorch.loops import _TrainingEpochLoop

from lightning_lockstep.experiments.benchmark.command import main
from lightning_lockstep.experiments.benchmark.hosts import NoHosts, two_hosts
from lightning_lockstep.experiments.benchmark.race import Race
from lightning_lockstep.experiments.benchmark.suite import BETWEEN_HOSTS, Suite
from lightning_lockstep.experiments.benchmark.workloads import WORKLOADS


def why_no_hosts():
    try:
        with two_hosts(0):
            return None
    except NoHosts as error:
        return str(error)


@pytest.fixture
def can_make_hosts():
    if reason := why_no_hosts():
        pytest.skip(reason)


def on(host, function):
    """A thread of its own goes to the host, so the test stays where it is."""
    with ThreadPoolExecutor(1, initializer=host.enter) as thread:
        return thread.submit(function).result()


def test_the_network_part_reports_every_race(tmp_path):
    command = [
        sys.executable,
        "-m",
        "lightning_lockstep.experiments.benchmark",
        "--only",
        "network",
        "--peers",
        "tuned",
    ]
    command += ["--rounds", "1", "--turn-s", "0.01", "--out", str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stderr
    races = json.loads((tmp_path / "benchmark.json").read_text())["races"]
    # DDP reduces each bucket, and broadcasts BatchNorm's buffers in one piece for each dtype. Lightning may add one.
    expected = {"network, small": 3, "network, deep": 3, "network, wide": 2, BETWEEN_HOSTS: 3}
    lightnings = hasattr(_TrainingEpochLoop, "_broadcast_sigterm_tensor")
    assert list(races) == list(expected)
    if reason := why_no_hosts():
        assert races.pop(BETWEEN_HOSTS)["skipped_because"] == reason
    for title, race in races.items():
        assert {name: len(times) for name, times in race["seconds"].items()} == {"lockstep": 1, "tuned": 1}
        assert [rank["collectives_per_step"] for rank in race["facts"]["tuned"]] == [expected[title] + lightnings] * 2
        # Through shared memory there would be none.
        assert all(rank["collectives_per_step"] >= 1 for rank in race["facts"]["lockstep"])
    assert "| Collectives a step |" in done.stdout


@pytest.mark.parametrize(
    ("name", "weights", "buffers"), [("small", 778, 6), ("deep", 16_282, 159), ("wide", 5_850_314, 0)]
)
def test_the_workloads_keep_their_sizes(name, weights, buffers):
    network = WORKLOADS[name].network()
    assert (sum(weight.numel() for weight in network.parameters()), len(list(network.buffers()))) == (weights, buffers)


def test_hosts_have_one_link_which_holds_packets_back_both_ways(can_make_hosts):
    with two_hosts(0.05) as (first, second):
        assert [set(on(host, psutil.net_if_addrs)) >= {"lo", "wire"} for host in (first, second)] == [True, True]
        with (
            on(first, lambda: socket.create_server((first.address, 0))) as server,
            on(second, lambda: socket.create_connection(server.getsockname(), timeout=60)) as near,
            server.accept()[0] as far,
        ):
            far.settimeout(60)
            assert far.getpeername()[0] == second.address
            for sender, receiver in ((near, far), (far, near)):
                data, sent_at = bytes(range(256)) * 20, time.monotonic()  # several packets
                sender.sendall(data)
                with receiver.makefile("rb") as stream:
                    assert stream.read(len(data)) == data
                assert time.monotonic() - sent_at >= 0.05  # a slow machine only adds to this
    assert "wire" not in psutil.net_if_addrs()


def test_hosts_vanish_after_an_error(can_make_hosts):
    with pytest.raises(ZeroDivisionError), two_hosts(0) as hosts:
        assert all(Path(host.namespace_path).exists() for host in hosts)
        raise ZeroDivisionError
    assert not any(Path(host.namespace_path).exists() for host in hosts)


def test_without_hosts_that_race_is_left_out_with_the_reason(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))  # no `ip`
    monkeypatch.setattr(Suite, "_race", lambda *_: Race({"lockstep": [1.0], "ddp": [2.0]}))
    assert main(["--only", "network", "--device", "cpu"]) == 0
    printed = capsys.readouterr().out
    assert f"The race '{BETWEEN_HOSTS}' is left out, since network namespaces" in printed
    assert "| network, small | ms | Time against Lockstep |" in printed
