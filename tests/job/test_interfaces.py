"""Which interface is used, on a made-up machine. Nothing is bound."""

import socket
from types import SimpleNamespace

import pytest

from lightning_lockstep.job import interfaces

ADDRESSES = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth10": "10.0.1.1", "eth1": "10.0.0.1", "ib1": "10.1.0.1"}
NAMES = {"node0": "10.0.0.1", "debian": "127.0.1.1"}


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    table = {"ib0": [SimpleNamespace(family=socket.AF_INET6, address="fe80::1%ib0")]}
    table |= {name: [SimpleNamespace(family=socket.AF_INET, address=text)] for name, text in ADDRESSES.items()}
    monkeypatch.setattr(interfaces.psutil, "net_if_addrs", lambda: table)
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: [(socket.AF_INET, (NAMES.get(host, host), 0))])
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)


@pytest.mark.parametrize(
    ("setting", "chosen"),
    [("ib", "ib1"), ("eth,ib", "eth10"), ("=eth1", "eth1"), ("^docker,eth", "ib1"), ("^=docker0,eth10", "eth1")],
)
def test_gloo_follows_nccls_interface(monkeypatch, setting, chosen):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", setting)
    assert interfaces.backend_settings(False, None) == {"GLOO_SOCKET_IFNAME": chosen}
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth1")
    assert interfaces.backend_settings(False, None) == {}


@pytest.mark.parametrize(
    ("host", "chosen", "heartbeats", "store"),
    [
        ("10.0.0.1", "", "10.0.0.1", "10.0.0.1"),
        ("10.0.0.1", "ib1", "10.1.0.1", "10.0.0.1"),
        ("node0", "eth1", "10.0.0.1", "10.0.0.1"),
        ("node0", "", "10.0.0.1", ""),
        ("debian", "ib1", "10.1.0.1", ""),
        ("debian", "", "", ""),
        ("127.0.0.1", "lo", "127.0.0.1", "127.0.0.1"),
    ],
)
def test_rank_zero_listens_everywhere_only_if_nothing_says_where(monkeypatch, host, chosen, heartbeats, store):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", chosen)
    assert (interfaces.listening_address(host), interfaces.meeting_address(host)) == (heartbeats, store)
