"""Which of this machine's network interfaces a job uses, and that interface's address."""

import ipaddress
import os
import socket

import psutil

from lightning_lockstep.errors import ConfigurationError

LOOPBACK = "127.0.0.1"


def chosen() -> str | None:
    """The interface that the user chose with GLOO_SOCKET_IFNAME, or else with NCCL_SOCKET_IFNAME."""
    return os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0] or _allowed_for_nccl()


def loopback() -> str:
    return with_address(LOOPBACK) or "lo"


def with_address(address: str) -> str | None:
    """The interface that has `address`, if this machine has it."""
    address = address.removeprefix("::ffff:")
    return next((name for name, held in _addresses().items() if address in held), None)


def towards(host: str) -> str | None:
    """The interface by which this machine reaches `host`."""
    family, *_, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # This picks a route, and sends nothing.
        return with_address(probe.getsockname()[0])


def address_of(interface: str) -> str:
    held = _addresses()
    if not held.get(interface):
        raise ConfigurationError(
            f"The network interface {interface!r} has no address on {socket.gethostname()}. Set GLOO_SOCKET_IFNAME "
            f"to one of {sorted(name for name in held if held[name])}."
        )
    return held[interface][0]


def listening_address(host: str) -> str:
    """The address for a listener whose callers are told where it is. `host` is this machine's name among them.

    It is "", for every interface, only if the user has chosen none and `host` does not tell which one is meant.
    """
    # If the chosen interface has no address, the ranks must still meet, so that all hear the backend's complaint.
    return next(iter(_chosen_addresses()), None) or public_address(host) or ""


def meeting_address(host: str) -> str:
    """The address for a listener whose callers know nothing but `host`, as the store's do.

    A name may resolve differently on other machines. So this is "", for every interface, unless `host` is itself an
    address of this machine's or resolves to the chosen interface.
    """
    address = _resolved(host)
    is_certain = address in _chosen_addresses() or public_address(host) == host
    return address if is_certain else ""


def public_address(host: str) -> str | None:
    """The address of `host`, if it is one of this machine's that other machines can call.

    A machine's own name often leads to loopback instead, as on Debian and in containers.
    """
    address = _resolved(host)
    return address if with_address(address) and not is_loopback(address) else None


def backend_settings(one_machine: bool, own_address: str | None) -> dict[str, str]:
    """The variables to set so that the backends listen where they should. The user's own are left alone.

    `own_address` is this machine's end of a heartbeat.
    """
    if one_machine:
        settings = {"GLOO_SOCKET_IFNAME": loopback(), "NCCL_SOCKET_IFNAME": loopback()}
    else:
        interface = chosen()
        # Left to itself, gloo listens wherever the host name leads.
        if interface is None and own_address and not public_address(socket.gethostname()):
            interface = with_address(own_address)
        settings = {"GLOO_SOCKET_IFNAME": interface} if interface else {}
    return {name: value for name, value in settings.items() if name not in os.environ}


def on_loopback(address: str) -> str:
    """Keep a loopback address, such as 127.0.0.2, and replace any other address or name by 127.0.0.1."""
    return address if is_loopback(address) else LOOPBACK


def is_loopback(address: str) -> bool:
    """Whether this is a loopback address in numbers. Names, even "localhost", are not resolved."""
    try:
        return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


def _resolved(host: str) -> str:
    """The host's first IPv4 address, or else its first of any kind, or "" if it cannot be resolved."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return ""
    *_, (address, *_) = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return str(address)


def _chosen_addresses() -> list[str]:
    return _addresses().get(chosen() or "", [])


def _addresses() -> dict[str, list[str]]:
    """Each interface's addresses, IPv4 first. Link-local IPv6 ones are left out, since no backend listens on them."""
    return {
        name: [entry.address for entry in entries if entry.family == socket.AF_INET]
        + [
            entry.address
            for entry in entries
            if entry.family == socket.AF_INET6 and not ipaddress.ip_address(entry.address).is_link_local
        ]
        for name, entries in psutil.net_if_addrs().items()
    }


def _allowed_for_nccl() -> str | None:
    """The first interface with an address that NCCL_SOCKET_IFNAME allows, which is often all that a cluster sets.

    The variable lists beginnings of names. After "=" they are whole names, and after "^" they are those to avoid.
    """
    setting = os.environ.get("NCCL_SOCKET_IFNAME", "")
    avoids = setting.startswith("^")
    is_exact = setting.removeprefix("^").startswith("=")
    patterns = [pattern for pattern in setting.lstrip("^=").split(",") if pattern]
    usable = [name for name, held in _addresses().items() if held and not (avoids and all(map(is_loopback, held)))]
    named = [
        name
        for pattern in patterns
        for name in usable
        if name == pattern or (not is_exact and name.startswith(pattern))
    ]
    allowed = [name for name in usable if name not in named] if avoids and patterns else named
    return allowed[0] if allowed else None
