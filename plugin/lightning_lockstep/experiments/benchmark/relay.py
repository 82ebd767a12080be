"""The link between two hosts: a program that makes their network namespaces and passes each packet on after a delay.

`python relay.py DELAY_S` prints a line of JSON with the namespaces' paths, and relays until its input is closed. The
namespaces have no names, so the kernel removes them with the last process that uses them, however that ends. This file
imports only the standard library, so that it starts at once.
"""

import ctypes
import json
import os
import select
import struct
import subprocess
import sys
import time
from collections import deque
from typing import NamedTuple

INTERFACE = "wire"
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # reserved for documentation, so no real host has them
CLONE_NEWNET = 0x40000000

_TUNSETIFF = 0x400454CA
_IFF_TUN = 0x0001
_IFF_NO_PI = 0x1000
_LARGEST_PACKET_BYTES = 65535


class _Packet(NamedTuple):
    due_s: float
    device: int
    data: bytes


def _make_host(address: str) -> tuple[str, int]:
    """Move into a new namespace. Returns a path to it, and the descriptor of its one device besides loopback."""
    import fcntl  # not on every platform that imports this file

    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    namespace = os.open("/proc/self/ns/net", os.O_RDONLY)
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", INTERFACE.encode(), _IFF_TUN | _IFF_NO_PI))
    for command in (f"address add {address}/24 dev {INTERFACE}", f"link set {INTERFACE} up", "link set lo up"):
        subprocess.run(["ip", *command.split()], check=True)
    return f"/proc/{os.getpid()}/fd/{namespace}", device


def _relay(first: int, second: int, delay_s: float) -> None:
    opposite = {first: second, second: first}
    under_way: deque[_Packet] = deque()
    while True:
        wait_s = max(0.0, under_way[0].due_s - time.monotonic()) if under_way else None
        # Unlike poll and epoll, select does not round its timeout up to a millisecond.
        for ready in select.select([sys.stdin.fileno(), first, second], [], [], wait_s)[0]:
            if ready not in opposite:
                return
            under_way.append(
                _Packet(time.monotonic() + delay_s, opposite[ready], os.read(ready, _LARGEST_PACKET_BYTES))
            )
        while under_way and under_way[0].due_s <= time.monotonic():
            packet = under_way.popleft()
            os.write(packet.device, packet.data)


def main(delay_s: float) -> None:
    try:
        paths, (first, second) = zip(*map(_make_host, ADDRESSES), strict=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
    print(json.dumps(paths), flush=True)
    _relay(first, second, delay_s)


if __name__ == "__main__":
    main(float(sys.argv[1]))
