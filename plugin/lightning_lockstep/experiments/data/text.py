"""A text, cut into sequences whose labels are their next tokens."""

import codecs
import re
import unicodedata
from collections import Counter
from itertools import chain
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.experiments.data.lines import Lines, pad
from lightning_lockstep.experiments.data.tensors import InMemory

_UNITS = {"character": re.compile(r".", re.DOTALL), "word": re.compile(r"\w+|[^\w\s]")}
# The mark of little-endian UTF-32 begins with that of UTF-16, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_UNKNOWN = 0


class Text(InMemory):
    """The file at `path`, or else the help topics that come with Python. The last tenth is the test set.

    With `lines`, each line that is not blank is a sample of up to `context` tokens, and batches are padded. Without,
    the text is cut into sequences of exactly `context`. By default the built-in text has lines, and a file does not.

    Tokens that are too rare for `max_vocabulary` share one number.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        encoding: str = "utf-8",
        unit: str = "character",
        context: int = 64,
        max_vocabulary: int = 8192,
        batch_size: int = 64,
        seed: int = 0,
        lines: bool | None = None,
    ):
        if unit not in _UNITS:
            raise ConfigurationError(f"data.unit={unit} is unknown. Use {' or '.join(_UNITS)}.")
        if context < 1 or max_vocabulary < 2:
            raise ConfigurationError(
                f"data.context is {context} and data.max_vocabulary is {max_vocabulary}. Give at least 1 and 2."
            )
        if lines not in (None, True, False):
            raise ConfigurationError(f"data.lines={lines} cannot be used. Give true or false.")
        has_lines = path is None if lines is None else lines
        text = _python_help(has_lines) if path is None else read_text(Path(str(path)).expanduser(), encoding)
        pieces = [line for line in text.split("\n") if line.strip()] if has_lines else [text]
        parts = [_UNITS[unit].findall(piece) for piece in pieces]
        common = Counter(chain.from_iterable(parts)).most_common(max_vocabulary - 1)
        numbers = {token: number for number, (token, _) in enumerate(common, start=_UNKNOWN + 1)}
        numbered = [[numbers.get(token, _UNKNOWN) for token in part] for part in parts]
        name = str(path or "The built-in text")
        if has_lines:
            super().__init__(*_as_lines(numbered, context, name, unit), batch_size, seed, collate=pad)
        else:
            super().__init__(*_as_sequences(numbered[0], context, name, unit), batch_size, seed)
        self.vocabulary = len(numbers) + 1
        self.context = context


def _as_lines(lines: list[list[int]], context: int, name: str, unit: str) -> tuple[Lines, Lines]:
    usable = [line for line in lines if len(line) > 1]
    if len(usable) < 2:
        raise ConfigurationError(
            f"Training and testing each need a line of two or more {unit}s, and {name} has {len(usable)} in all. "
            "Give a longer text, or data.lines=false."
        )
    cut = _training_count(len(usable))
    return Lines(usable[:cut], context), Lines(usable[cut:], context)


def _as_sequences(tokens: list[int], context: int, name: str, unit: str) -> tuple[TensorDataset, TensorDataset]:
    sequences = (len(tokens) - 1) // context
    if sequences < 2:
        raise ConfigurationError(
            f"{name} has {len(tokens)} {unit}s, and a sequence each for training and "
            f"testing takes {2 * context + 1}. Give a longer text or a lower data.context."
        )
    stream = torch.tensor(tokens[: sequences * context + 1])
    inputs = stream[:-1].view(-1, context)
    labels = stream[1:].view(-1, context)
    cut = _training_count(sequences)
    return TensorDataset(inputs[:cut], labels[:cut]), TensorDataset(inputs[cut:], labels[cut:])


def _training_count(samples: int) -> int:
    return samples - max(1, samples // 10)


def read_text(file: Path, encoding: str = "utf-8") -> str:
    """The text in `file`, the same whatever its byte order mark, line ends and way of writing accents."""
    try:
        content = file.read_bytes()
    except FileNotFoundError:
        raise ConfigurationError(f"data.path={file} does not exist. Give a text file.") from None
    except OSError as error:
        raise ConfigurationError(f"data.path={file} cannot be read: {error.strerror}. Give a text file.") from None
    encoding = next((name for mark, name in _MARKS.items() if content.startswith(mark)), encoding)
    try:
        text = content.decode(encoding)
    except LookupError:
        raise ConfigurationError(f"data.encoding={encoding} is unknown. Try utf-8, cp1252 or utf-16-le.") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigurationError(
            f"{file} is not {encoding} text: {error.reason} at byte {error.start}, on line {line}. "
            "If the file is whole, name its encoding, as in data.encoding=cp1252."
        ) from None
    if "\0" in text:
        raise ConfigurationError(
            f"{file} holds zero bytes, so it is not {encoding} text. "
            "Give a plain text file, or name its encoding, as in data.encoding=utf-16-le."
        )
    # Marks also stand in the middle of files that were joined.
    return unicodedata.normalize("NFC", re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", "")))


def _python_help(as_lines: bool) -> str:
    """The topics are wrapped to one width, so with `as_lines` each paragraph becomes a line."""
    from pydoc_data.topics import topics

    text = "\n".join(topics.values())
    return "\n".join(" ".join(paragraph.split()) for paragraph in text.split("\n\n")) if as_lines else text
