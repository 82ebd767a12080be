import socket
import sys
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.accelerators import MPSAccelerator

from lightning_lockstep import devices
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.job import backends
from tests.ranks import run_ranks
from tests.toys import Toy, assert_all_equal, fitted, loader, notices, plain, trainer

CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize(("backend", "defers"), [("nccl", True), ("cpu:gloo,cuda:nccl", True), ("gloo", False)])
def test_whether_collectives_are_deferred_depends_on_the_devices_own_backend(backend, defers):
    assert devices.defers_collectives(backend, CUDA) is defers
    assert not devices.defers_collectives(backend, torch.device("cpu"))


@pytest.mark.parametrize(
    ("setting", "chosen"),
    [("ib", "ib1"), ("eth,ib", "eth10"), ("=eth1", "eth1"), ("^docker,eth", "ib1"), ("^=docker0,eth10", "eth1")],
)
def test_gloo_follows_nccls_interface(monkeypatch, setting, chosen):
    addresses = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth10": "10.0.1.1", "eth1": "10.0.0.1"}
    addresses |= {"ib0": "fe80::1%ib0", "ib1": "10.1.0.1"}
    table = {name: [SimpleNamespace(family=socket.AF_INET, address=text)] for name, text in addresses.items()}
    monkeypatch.setattr(backends.psutil, "net_if_addrs", lambda: table)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", setting)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    assert backends.interface_settings(False, None) == {"GLOO_SOCKET_IFNAME": chosen}
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth1")
    assert backends.interface_settings(False, None) == {}


@pytest.mark.parametrize("accelerator", ["mps", "auto"])
def test_mps_is_refused_with_the_way_out(monkeypatch, accelerator):
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr("lightning.fabric.accelerators.mps.MPSAccelerator.is_available", staticmethod(lambda: True))
    with pytest.raises(ConfigurationError, match=r"MPS.*accelerator='cpu'"):
        trainer("lockstep", accelerator=accelerator, devices=1)


def test_macos_gets_no_warning_about_shared_memory():
    def work():
        sys.platform = "darwin"
        with notices() as said:
            return fitted(Toy(), loader(8)), said

    by_rank = run_ranks(work)
    assert [said for _, said in by_rank] == [[], []]
    assert_all_equal([weights for weights, _ in by_rank], plain(Toy(), [range(4), range(4, 8)]))
