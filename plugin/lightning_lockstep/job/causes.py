"""Why a job stopped, in a form that travels between ranks."""

import signal
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from lightning_lockstep import errors

TERMINATED_EXIT_CODE = 128 + signal.SIGTERM

_MOST_CHARS = 200_000  # An error's text can hold a whole data set, and a heartbeat's messages have a limit.

Kind = Literal["raised", "died", "interrupted", "terminated", "parted", "timeout"]

_mask_secrets: Callable[[str], str] = str


def mask_secrets_with(mask: Callable[[str], str]) -> None:
    """Pass the text of this process's exceptions through `mask` before it is sent to other ranks or printed."""
    global _mask_secrets
    _mask_secrets = mask


@dataclass(frozen=True)
class Cause:
    """The first thing that went wrong. `rank` is the rank at fault, if there is just one."""

    kind: Kind
    rank: int | None
    summary: str
    traceback: str = ""
    error_name: str = "RankFailedError"

    def __str__(self) -> str:
        if not self.traceback:
            return self.summary
        return f"{self.summary.splitlines()[0]}\n\nOn rank {self.rank}:\n{self.traceback}\n{self.summary}"

    @property
    def exit_code(self) -> int:
        return TERMINATED_EXIT_CODE if self.kind == "terminated" else 1

    def error(self) -> errors.LockstepError:
        """The error that a rank raises when it learns of this cause."""
        return getattr(errors, self.error_name, errors.RankFailedError)(str(self))


def from_exception(rank: int, error: BaseException) -> Cause:
    if isinstance(error, KeyboardInterrupt):
        return Cause("interrupted", rank, f"Rank {rank} was interrupted (Ctrl-C).")
    trace = _mask_secrets("".join(traceback.format_exception(error))[:_MOST_CHARS])
    name = type(error).__name__
    if isinstance(error, SystemExit):
        return Cause("raised", rank, _mask_secrets(f"Rank {rank} called sys.exit({error.code!r})."), trace)
    if isinstance(error, ConnectionError | EOFError | FileNotFoundError) and "in rebuild_storage_fd" in trace:
        return Cause(
            "raised", rank, f"Rank {rank} raised {name}: a DataLoader worker died while sending a batch.", trace
        )
    # Our own errors keep their class, so that one `except` clause works on every rank.
    ours = getattr(errors, name, None) is type(error)
    summary = _mask_secrets(f"Rank {rank} raised {name}: {error}"[:_MOST_CHARS])
    return Cause("raised", rank, summary, trace, name if ours else "RankFailedError")


def from_exit(rank: int, code: int, *, joined: bool = True) -> Cause:
    """The cause when a rank that we started has ended. `code` is negative for a signal, as in `subprocess`."""
    when = "" if joined else " before it joined the other ranks"
    hint = "" if code else " Every rank must reach the same Trainer calls."
    kind: Kind = "terminated" if -code == signal.SIGTERM else "died"
    return Cause(kind, rank, describe_exit(f"Rank {rank}", code, when) + hint)


def from_disconnect(rank: int, process: str, error: OSError | None) -> Cause:
    """The cause when a rank's heartbeat has ended without the message that it is leaving."""
    return Cause("died", rank, describe_disconnect(f"Rank {rank} ({process})", error))


def describe_exit(who: str, code: int, when: str = "") -> str:
    if code >= 0:
        hint = " Its own output says why." if code else ""
        return f"{who} exited with code {code}{when}.{hint}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = " If nobody sent it, the machine ran out of memory." if -code == signal.SIGKILL else ""
    return f"{who} was killed by {name}{when}.{hint}"


def describe_disconnect(who: str, error: OSError | None) -> str:
    if error is None or isinstance(error, ConnectionError):
        return f"{who} died without raising: it was killed (SIGKILL, out of memory) or crashed in native code."
    return f"{who} is unreachable ({error.strerror}): its machine or the network link to it is down."


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in sorted(ranks)]
    return f"rank {numbers[0]}" if len(numbers) == 1 else f"ranks {', '.join(numbers)}"
