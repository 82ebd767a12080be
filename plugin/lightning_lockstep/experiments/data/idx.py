"""Reading the IDX format: two zero bytes, a type code, the number of dimensions, their sizes, and then the values."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from lightning_lockstep.errors import ConfigurationError

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_FIX = "Download or copy it again."


def read_split(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """The images and labels of `split`, which is "train" or "t10k"."""
    images_file, labels_file = _find(folder, split, "images", 3), _find(folder, split, "labels", 1)
    images, labels = read_idx(images_file, 3), read_idx(labels_file, 1)
    if len(images) != len(labels):
        raise ConfigurationError(
            f"{images_file} has {len(images)} images and {labels_file} has {len(labels)} labels. "
            "Take both from one data set."
        )
    if labels.dtype.kind == "f" or labels.min() < 0:
        raise ConfigurationError(f"{labels_file} has labels that are not whole numbers from 0 up. Renumber them.")
    return images, labels


def read_idx(file: Path, dimensions: int) -> np.ndarray:
    """The array in `file`, which must have that many dimensions."""
    content = _read(file)
    start = 4 + 4 * dimensions
    if len(content) >= 4 and (content[:2] != b"\0\0" or content[2] not in _TYPES):
        raise ConfigurationError(f"{file} is not an IDX file: it starts with {content[:16]!r}. {_FIX}")
    if len(content) >= 4 and content[3] != dimensions:
        raise ConfigurationError(
            f"{file} holds an array of {content[3]} dimensions, not {dimensions}. Were images and labels swapped?"
        )
    if len(content) < start:
        raise ConfigurationError(f"{file} is truncated: its {len(content)} bytes are less than a header. {_FIX}")
    shape = struct.unpack_from(f">{dimensions}I", content, 4)
    dtype = np.dtype(_TYPES[content[2]])
    expected = start + math.prod(shape) * dtype.itemsize
    if len(content) != expected:
        fault = "truncated" if len(content) < expected else "too long"
        raise ConfigurationError(
            f"{file} is {fault}: shape {shape} takes {expected} bytes, and it holds {len(content)}. {_FIX}"
        )
    if not all(shape):
        raise ConfigurationError(f"{file} is empty: its array has shape {shape}. {_FIX}")
    return np.frombuffer(content, dtype, offset=start).reshape(shape)


def _read(file: Path) -> bytes:
    try:
        content = file.read_bytes()
        # Browsers unpack downloads and keep the suffix, so the name says nothing.
        return gzip.decompress(content) if content.startswith(_GZIP_MAGIC) else content
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ConfigurationError(f"{file} is truncated or damaged: {error}. {_FIX}") from None
    except OSError as error:
        raise ConfigurationError(f"{file} cannot be read: {error.strerror}.") from None


def _find(folder: Path, split: str, kind: str, dimensions: int) -> Path:
    if not folder.is_dir():
        fault = "is a file" if folder.exists() else "does not exist"
        raise ConfigurationError(f"data.path={folder} {fault}. Give the folder that holds MNIST's four files.")
    # Some mirrors put a dot before "idx", torchvision keeps the files in raw/, and Kaggle in a folder each.
    name = re.compile(rf"{split}-{kind}[-.]idx{dimensions}-ubyte(\.gz)?", re.IGNORECASE)
    for pattern in ("*", "raw/*", f"{split}-{kind}*/*"):
        for file in sorted(folder.glob(pattern)):
            if name.fullmatch(file.name) and not file.is_dir():
                return file
    raise ConfigurationError(
        f"{folder} has no {split}-{kind}-idx{dimensions}-ubyte, with or without .gz. "
        "Set data.path to the folder that holds MNIST's four files."
    )
