"""What a failed job leaves in its folder: a short reason in the result, and the traceback in `error.log`."""

import traceback
from pathlib import Path

from lightning_lockstep.errors import LockstepError, RankFailedError
from lightning_lockstep.experiments.job import is_first_rank
from lightning_lockstep.experiments.masking import mask
from lightning_lockstep.experiments.result import Result


def reason(error: BaseException) -> str:
    """The error in a line, without the frames of a traceback from another process."""
    text = mask(str(error).strip())
    if isinstance(error, RankFailedError):  # the rest is that rank's traceback, which says the same again
        text = text.partition("\n\nOn rank ")[0]
    lines = text.splitlines()
    if any(line.startswith("Traceback ") for line in lines):
        lines = [line for line in lines if not line.startswith((" ", "Traceback "))]
    message = " ".join(" ".join(lines).split())
    return message if isinstance(error, LockstepError) else f"{type(error).__name__}: {message}"


def record_failure(result: Result, folder: Path, error: BaseException) -> None:
    if not is_first_rank():
        return
    (folder / "error.log").write_text(mask("".join(traceback.format_exception(error))), encoding="utf-8")
    result.error = reason(error)
    result.write(folder)
