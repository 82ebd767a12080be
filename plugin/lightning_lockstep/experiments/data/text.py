"""A text, cut into sequences whose labels are their next tokens."""

import codecs
import re
import unicodedata
from collections import Counter
from pathlib import Path

import torch

from lightning_lockstep.errors import ConfigurationError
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
    ):
        if unit not in _UNITS:
            raise ConfigurationError(f"data.unit={unit} is unknown. Use {' or '.join(_UNITS)}.")
        if context < 1 or max_vocabulary < 2:
            raise ConfigurationError(
                f"data.context is {context} and data.max_vocabulary is {max_vocabulary}. Give at least 1 and 2."
            )
        text = _python_help() if path is None else read_text(Path(str(path)).expanduser(), encoding)
        tokens = _UNITS[unit].findall(text)
        sequences = (len(tokens) - 1) // context
        if sequences < 2:
            raise ConfigurationError(
                f"{path or 'The built-in text'} has {len(tokens)} {unit}s, and a sequence each for training and "
                f"testing takes {2 * context + 1}. Give a longer text or a lower data.context."
            )
        common = Counter(tokens).most_common(max_vocabulary - 1)
        numbers = {token: number for number, (token, _) in enumerate(common, start=_UNKNOWN + 1)}
        stream = torch.tensor([numbers.get(token, _UNKNOWN) for token in tokens[: sequences * context + 1]])
        inputs, labels = stream[:-1].view(-1, context), stream[1:].view(-1, context)
        cut = sequences - max(1, sequences // 10)
        super().__init__((inputs[:cut], labels[:cut]), (inputs[cut:], labels[cut:]), batch_size, seed)
        self.vocabulary = len(numbers) + 1
        self.context = context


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


def _python_help() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics.values())
