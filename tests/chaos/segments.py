"""Finding what a job has left in /dev/shm, while other jobs and tests use that folder too."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

FOLDER = Path("/dev/shm")
_CLONE_NEWNS = 0x20000
_MS_REC = 0x4000
_MS_PRIVATE = 0x40000


def isolate(size="50%"):
    """Give this process and its later children an empty /dev/shm of their own. Returns False without the privilege."""
    libc = ctypes.CDLL(None)
    return (
        libc.unshare(_CLONE_NEWNS) == 0
        # Without this, the next mount would also appear in the namespace that this process has left.
        and libc.mount(None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_PRIVATE), None) == 0
        and libc.mount(b"tmpfs", bytes(FOLDER), b"tmpfs", ctypes.c_ulong(0), f"size={size}".encode()) == 0
    )


def names():
    return set(os.listdir(FOLDER))


def abandoned(candidates):
    """Those that no living process maps or holds open. Once a job's processes are gone, the rest are not its own."""
    held = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            # A semaphore is mapped under a temporary name, so only its inode tells which it is.
            maps = (process / "maps").read_text(errors="replace").splitlines()
            held |= {int(line.split()[4]) for line in maps if f" {FOLDER}/" in line}
            for descriptor in (process / "fd").iterdir():
                with suppress(OSError):
                    if descriptor.readlink().is_relative_to(FOLDER):
                        held.add(descriptor.stat().st_ino)
    with os.scandir(FOLDER) as entries:
        return {entry.name for entry in entries if entry.name in candidates and entry.inode() not in held}
