"""From an `init_method` to a key-value store that all ranks share.

The store is torch's, and takes any caller. So nothing that is read from it may be trusted: see `signatures`.
"""

import errno
import json
import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from urllib.parse import unquote, urlparse

import torch.distributed as dist

from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.job import interfaces, listeners
from lightning_lockstep.job.interfaces import LOOPBACK

_CONNECT_TIMEOUT_S = 8

# The ports on which this process has served a store, each with the address that it was bound to.
_hosted_ports: dict[int, str] = {}
# A rendezvous file with one of these contents is from an earlier world, and rank 0 has yet to remove it.
_used_file_contents: set[str] = set()


@dataclass(frozen=True)
class StoreLocation:
    """Either an address and a port (0 for any free one), or a file in which rank 0 writes them.

    `setting` is how the user chose the port, for error messages.
    """

    address: str
    port: int
    one_machine: bool
    path: Path | None = None
    setting: str = "MASTER_PORT"
    hosted_by_launcher: bool = False


def parse_init_method(init_method: str | None, address: str, port: int, one_machine: bool) -> StoreLocation:
    if init_method in (None, "env://"):
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            return StoreLocation(address, port, one_machine, hosted_by_launcher=True)
        return StoreLocation(interfaces.on_loopback(address) if one_machine else address, port, one_machine)
    url = urlparse(str(init_method))
    if url.scheme == "file" and url.path and url.netloc in ("", "localhost"):
        return StoreLocation(LOOPBACK if one_machine else _own_address(), 0, one_machine, Path(unquote(url.path)))
    with suppress(ValueError):
        if url.scheme == "tcp" and url.hostname and url.port:
            host = interfaces.on_loopback(url.hostname) if one_machine else url.hostname
            return StoreLocation(host, url.port, one_machine, setting=f"init_method={init_method!r}")
    raise ConfigurationError(
        f"init_method={init_method!r} is not understood. Use 'env://', 'tcp://host:port' or 'file:///absolute/path'."
    )


def host_store(
    location: StoreLocation, listener: socket.socket | None, timeout: timedelta
) -> tuple[dist.Store, tuple[str, int] | None]:
    """Rank 0's side: the store, and the address at which this process serves it, unless the launcher does.

    `listener` is a socket reserved for the store, which takes it over.
    """
    if location.hosted_by_launcher:
        return dist.TCPStore(location.address, location.port, is_master=False, timeout=timeout), None
    address = location.address if location.one_machine else interfaces.meeting_address(location.address)
    try:
        listener = listener or listeners.open_port(address, location.port)
    except OSError as error:
        if error.errno == errno.EADDRINUSE and location.port in _hosted_ports:
            # A group of an earlier world is still referenced, and keeps our own server alive.
            host = _hosted_ports[location.port]
            return _serve(host, location.port, None, timeout), (host, location.port)
        raise ConfigurationError(
            f"Rank 0 cannot listen on port {location.port}, given by {location.setting}: "
            f"{os.strerror(error.errno or 0)}. "
            "Choose another port. On one machine, leave it unset and a free one is chosen."
        ) from None
    host, port = listener.getsockname()[:2]
    _hosted_ports[port] = host
    store = _serve(host, port, listener.detach(), timeout)
    if location.path:
        _write_file(location.path, location.address, port)
    return store, (host, port)


def find_store(location: StoreLocation, timeout: timedelta) -> tuple[dist.Store, str] | None:
    """Another rank's side: the store and its address, or None if rank 0 is not there yet."""
    address = location.address
    port = location.port
    text = ""
    if location.path:
        with suppress(FileNotFoundError):
            text = location.path.read_text(errors="replace")
        if not text or text in _used_file_contents:
            return None
        try:
            address, port = json.loads(text)["lockstep"]
        except (ValueError, LookupError, TypeError):
            raise _stale(location.path) from None
    try:
        # TCPStore's own retries cannot be interrupted, and back off for many seconds.
        socket.create_connection((address, port), timeout=2).close()
    except OSError as error:
        if location.path and isinstance(error, ConnectionRefusedError) and location.path.exists():
            raise _stale(location.path) from None
        return None
    store = dist.TCPStore(address, port, is_master=False, timeout=timedelta(seconds=_CONNECT_TIMEOUT_S))
    store.set_timeout(timeout)
    _used_file_contents.add(text)
    return store, address


def _own_address() -> str:
    """This machine as the others would call it."""
    interface = interfaces.chosen()
    return interfaces.address_of(interface) if interface else socket.gethostname()


def _serve(host: str, port: int, fd: int | None, timeout: timedelta) -> dist.Store:
    """`host` is the address that the store's socket is bound to."""
    address = LOOPBACK if host in ("0.0.0.0", "::") else host
    return dist.TCPStore(
        address, port, is_master=True, timeout=timeout, wait_for_workers=False, multi_tenant=True, master_listen_fd=fd
    )


def _write_file(path: Path, address: str, port: int) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        if path.is_dir() or (path.exists() and path.stat().st_size):
            raise _stale(path)
        draft.write_text(json.dumps({"lockstep": [address, port]}))
        draft.replace(path)
    except OSError as error:
        raise ConfigurationError(
            f"Rank 0 cannot write the rendezvous file {path}: {error.strerror}. "
            "Give init_method a path in a folder that exists and that all ranks share."
        ) from None


def _stale(path: Path) -> ConfigurationError:
    return ConfigurationError(
        f"The rendezvous file {path} already exists: it is stale, or another job is using it. "
        "Delete it, or give init_method another path."
    )
