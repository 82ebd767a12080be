"""What backs this process's memory, and moving a buffer onto a file without changing its address.

All of it rests on Linux's /proc. Elsewhere nothing is found, and buffers are copied once for all ranks.
"""

import bisect
import contextlib
import ctypes
import mmap
import os
import platform
from dataclasses import dataclass
from functools import cached_property

_MAP_FIXED = 0x10
_IS_MMAPPED = 0x2  # glibc's mark on an allocation that has a mapping of its own
_PIECE_BYTES = 16 << 20


@dataclass(frozen=True)
class Region:
    """A line of /proc/self/maps."""

    start: int
    end: int
    writable: bool
    shared: bool
    offset: int
    inode: int
    path: str

    def has_name(self) -> bool:
        """Whether another process can open the mapped file by its path."""
        return self.inode != 0 and os.path.isfile(self.path) and os.stat(self.path).st_ino == self.inode

    def is_still_mapped(self) -> bool:
        """For the map of a file. False also where the kernel does not say."""
        with contextlib.suppress(OSError):
            return os.readlink(f"/proc/self/map_files/{self.start:x}-{self.end:x}") == self.path
        return False

    def descriptor(self) -> int | None:
        """One that this process has open on the mapped file, which may have been deleted."""
        for name in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                if os.fstat(int(name)).st_ino == self.inode and os.readlink(f"/proc/self/fd/{name}") == self.path:
                    return int(name)
        return None


class AddressSpace:
    """This process's mappings, as they were when first asked for."""

    @cached_property
    def _regions(self) -> list[Region]:
        regions = []
        for line in _lines("/proc/self/maps"):
            span, mode, offset, _, inode, *path = line.split(maxsplit=5)
            start, end = (int(bound, 16) for bound in span.split("-"))
            regions.append(Region(start, end, "w" in mode, "s" in mode, int(offset, 16), int(inode), "".join(path)))
        return regions

    @cached_property
    def _edited(self) -> dict[int, bool]:
        """For each region's start, whether it has pages of its own."""
        edited: dict[int, bool] = {}
        start = 0
        for line in _lines("/proc/self/smaps"):
            first, _, rest = line.partition(" ")
            if not first.endswith(":"):
                start = int(first.partition("-")[0], 16)
            elif first in ("Anonymous:", "Swap:"):
                edited[start] = edited.get(start, False) or int(rest.split()[0]) > 0
        return edited

    def find(self, address: int, size_bytes: int) -> Region | None:
        """The one region that holds all of the buffer."""
        index = bisect.bisect_right(self._regions, address, key=lambda region: region.start) - 1
        return self._regions[index] if index >= 0 and address + size_bytes <= self._regions[index].end else None

    def find_file(self, address: int, size_bytes: int) -> Region | None:
        """The map of a file that holds all of the buffer.

        A map may have been closed since the list was read, and its addresses given to other data.
        """
        region = self.find(address, size_bytes)
        if region is not None and region.inode and not region.is_still_mapped():
            vars(self).clear()
            region = self.find(address, size_bytes)
        return region if region is not None and region.inode else None

    def equals_file(self, region: Region) -> bool:
        """Whether a region reads as its file does. A private map stops doing so when it is written to."""
        return region.shared or not self._edited.get(region.start, True)

    def still_mirrors(self, descriptor: int, address: int, size_bytes: int) -> bool:
        """Whether a buffer is as `move_to_file` left it."""
        first, last = _whole_pages(address, size_bytes)
        region, status = self.find_file(first, last - first), os.fstat(descriptor)
        origin, end = address - address % mmap.PAGESIZE, address + size_bytes
        return (
            region is not None
            and (region.inode, status.st_size) == (status.st_ino, end - origin)
            and self.equals_file(region)
            and os.pread(descriptor, first - address, address - origin) == ctypes.string_at(address, first - address)
            and os.pread(descriptor, end - last, last - origin) == ctypes.string_at(last, end - last)
        )

    def can_remap(self, address: int, size_bytes: int, moved_to: int | None) -> bool:
        """Whether the buffer is private memory that glibc mapped for it alone, and will unmap when it is freed.

        An allocator that reuses pages would be misled by a change of their backing.
        """
        first, last = _whole_pages(address, size_bytes)
        region = self.find(first, last - first)
        inodes = (0,) if moved_to is None else (0, os.fstat(moved_to).st_ino)
        if region is None or region.shared or not region.writable or region.inode not in inodes:
            return False
        header = address - 2 * ctypes.sizeof(ctypes.c_size_t)
        if platform.libc_ver()[0] != "glibc" or not ((around := self.find(header, 1)) and around.writable):
            return False
        padding, size = (ctypes.c_size_t * 2).from_address(header)
        end = header + (size & ~0x7)
        return (
            size & 0x7 == _IS_MMAPPED
            and (header - padding) % mmap.PAGESIZE == 0
            and end % mmap.PAGESIZE == 0
            and 0 <= end - (address + size_bytes) <= 2 * mmap.PAGESIZE
        )


def move_to_file(descriptor: int, address: int, size_bytes: int) -> None:
    """Write a buffer to a file and map that copy-on-write in its place, piece by piece so that it is never held twice.

    The address and the contents stay, so every tensor and array that views the buffer is unaffected. Nothing may
    write to it meanwhile, since a write between a piece's copy and its mapping is lost.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    origin = address - address % mmap.PAGESIZE

    def write(start: int, end: int) -> None:
        while start < end:
            start += os.pwrite(descriptor, (ctypes.c_char * (end - start)).from_address(start), start - origin)

    first, last = _whole_pages(address, size_bytes)
    write(address, first)
    for start in range(first, last, _PIECE_BYTES):
        length = min(_PIECE_BYTES, last - start)
        write(start, start + length)
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
        if libc.mmap(start, length, access, flags, descriptor, start - origin) != start:
            raise OSError(ctypes.get_errno(), f"Could not share a buffer of {size_bytes} bytes with the ranks")
    write(last, address + size_bytes)


def _whole_pages(address: int, size_bytes: int) -> tuple[int, int]:
    end = address + size_bytes
    return address + -address % mmap.PAGESIZE, end - end % mmap.PAGESIZE


def _lines(path: str) -> list[str]:
    try:
        with open(path, errors="surrogateescape") as file:
            return file.read().splitlines()
    except OSError:
        return []
