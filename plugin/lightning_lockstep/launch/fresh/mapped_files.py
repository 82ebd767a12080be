"""Finding the file that a buffer is a map of, so that ranks can map it too and nothing is copied.

It reads Linux's /proc. Elsewhere nothing is found, and buffers are copied once for all ranks.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import psutil


@dataclass(frozen=True)
class Region:
    """One line of /proc/self/maps."""

    start: int
    end: int
    writable: bool
    shared: bool
    offset: int
    inode: int
    path: str

    def has_name(self) -> bool:
        """Whether another process can open the mapped file by its path."""
        return os.path.isfile(self.path) and os.stat(self.path).st_ino == self.inode

    def is_still_mapped(self) -> bool:
        """Whether these addresses still map this file. It is also false where the kernel does not say."""
        with suppress(OSError):
            return os.readlink(f"/proc/self/map_files/{self.start:x}-{self.end:x}") == self.path
        return False


class MappedFiles:
    """This process's maps of files, as they were when first asked for."""

    def find(self, address: int, size_bytes: int) -> Region | None:
        """The map that holds all of the buffer, if another process that opens its path would read the same values."""
        region = self._around(address, size_bytes)
        if region and not region.is_still_mapped():  # its addresses may now hold other data
            vars(self).clear()  # This empties the cached properties.
            region = self._around(address, size_bytes)
        return region if region and region.has_name() and (region.shared or region.start in self._unedited) else None

    def _around(self, address: int, size_bytes: int) -> Region | None:
        return next((r for r in self._regions if r.start <= address and address + size_bytes <= r.end), None)

    @cached_property
    def _regions(self) -> list[Region]:
        regions = []
        with suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as maps:
            for line in maps.read().splitlines():
                span, mode, offset, _, inode, *path = line.split(maxsplit=5)
                start, end = (int(bound, 16) for bound in span.split("-"))
                if int(inode) and path:
                    regions.append(Region(start, end, "w" in mode, "s" in mode, int(offset, 16), int(inode), path[0]))
        return regions

    @cached_property
    def _unedited(self) -> set[int]:
        """The starts of the maps that were never written to. A write to a private map makes an anonymous page."""
        maps = psutil.Process().memory_maps(grouped=False)
        return {int(entry.addr.partition("-")[0], 16) for entry in maps if not entry.anonymous and not entry.swap}
