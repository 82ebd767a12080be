"""`torch.save` for checkpoints that hold mapped tables.

Torch reads each tensor whole for its checksum and again to write it, which makes all of a map resident. Here it
writes in pieces and without checksums, and those are filled in afterwards.
"""

import struct
import zipfile
import zlib
from typing import IO, Any

import torch

from lightning_lockstep.parameter_server import mapped

# A zip file's headers, as far as they are needed: the lengths of what follows each.
_LOCAL_HEADER = struct.Struct("<26xHH")
_CENTRAL_HEADER = struct.Struct("<28xHHH12x")
_HAS_DESCRIPTOR = 1 << 3
_CRC_IN_DESCRIPTOR = 4
_CRC_IN_CENTRAL_HEADER = 16


def save(value: Any, file: IO[bytes]) -> None:
    """`file` is empty, and open for reading too."""
    with_checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(value, _InPieces(file))  # type: ignore[arg-type]
    finally:
        torch.serialization.set_crc32_options(with_checksums)
    if with_checksums:
        _fill_in_checksums(file)


class _InPieces:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.flush, self.seek = file.flush, file.seek

    def write(self, data: memoryview) -> int:
        return sum(map(self._file.write, mapped.pieces(memoryview(data))))


def _fill_in_checksums(file: IO[bytes]) -> None:
    with zipfile.ZipFile(file) as archive:
        records, central_header = archive.infolist(), archive.start_dir
    for record in records:
        file.seek(_end_of_header(file, record.header_offset, _LOCAL_HEADER))
        checksum = 0
        for start in range(0, record.file_size, mapped.PIECE_BYTES):
            checksum = zlib.crc32(file.read(min(mapped.PIECE_BYTES, record.file_size - start)), checksum)
        places = [file.tell() + _CRC_IN_DESCRIPTOR] if record.flag_bits & _HAS_DESCRIPTOR else []
        for place in [*places, central_header + _CRC_IN_CENTRAL_HEADER]:
            file.seek(place)
            file.write(checksum.to_bytes(4, "little"))
        central_header = _end_of_header(file, central_header, _CENTRAL_HEADER)


def _end_of_header(file: IO[bytes], start: int, header: struct.Struct) -> int:
    file.seek(start)
    return start + header.size + sum(header.unpack(file.read(header.size)))
