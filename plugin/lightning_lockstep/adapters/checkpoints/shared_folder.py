"""A folder on a disk, a mounted object store or an fsspec URL, in which processes take turns.

Object stores have no locks, so a process that wants its turn puts an empty file there, its ticket. The turn is its own
once it sees no other ticket. It replaces the ticket every second, so one that stays is a dead process's. That needs no
rename, no overwriting and no common clock.
"""

import itertools
import posixpath
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import fsspec

from lightning_lockstep.errors import ConfigurationError

_TICKET = ".turn-"
_POLL_S = 0.05
_RENEW_S = 1.0
_DEAD_AFTER_S = 5.0
_LONGEST_WAIT_S = 600


class SharedFolder:
    def __init__(self, url: str) -> None:
        self._url = url
        try:
            # A transaction on the cached instance, in which a checkpoint is written, would hold back the tickets too.
            self._filesystem, self._root = fsspec.core.url_to_fs(url, skip_instance_cache=True)
        except (ImportError, ValueError) as error:
            raise ConfigurationError(f"{url} cannot be used: {error}") from error
        self._seen_since: dict[str, float] = {}

    def path_of(self, name: str) -> str:
        return posixpath.join(self._url, name)

    def names(self) -> list[str]:
        self._filesystem.invalidate_cache()
        try:
            paths = self._filesystem.ls(self._root, detail=False)
        except FileNotFoundError:  # an object store has no empty folders
            return []
        return sorted(posixpath.basename(path.rstrip("/")) for path in paths)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._filesystem.rm_file(posixpath.join(self._root, name))

    @contextmanager
    def turn(self, unless: Callable[[], bool] = lambda: False) -> Iterator[bool]:
        """Wait until no other process has its turn. Yields False if by then `unless` holds, and else True in turn."""
        self._filesystem.makedirs(self._root, exist_ok=True)
        mine = f"{_TICKET}{secrets.token_hex(8)}"
        deadline = time.monotonic() + _LONGEST_WAIT_S
        while True:
            while self._rivals(mine):
                self._pause(deadline)
            if unless():
                yield False
                return
            with self._ticket(mine):
                # Of those that came at the same time, the first by name stays and the others withdraw.
                while (rivals := self._rivals(mine)) and mine < min(rivals):
                    self._pause(deadline)
                if not rivals:
                    yield not unless()
                    return

    def _rivals(self, mine: str) -> list[str]:
        """The other tickets. Those of the dead are removed."""
        tickets = [name for name in self.names() if name.startswith(_TICKET) and not name.startswith(mine)]
        now = time.monotonic()
        self._seen_since = {name: self._seen_since.get(name, now) for name in tickets}
        alive = [name for name in tickets if now - self._seen_since[name] < _DEAD_AFTER_S]
        for name in set(tickets).difference(alive):
            self.remove(name)
        return alive

    def _pause(self, deadline: float) -> None:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Another process has been writing in {self._url} for {_LONGEST_WAIT_S} s.")
        time.sleep(_POLL_S)

    @contextmanager
    def _ticket(self, mine: str) -> Iterator[None]:
        numbers = itertools.count()
        held: list[str] = []
        is_over = threading.Event()

        def renew() -> None:
            name = f"{mine}-{next(numbers)}"
            self._filesystem.pipe_file(posixpath.join(self._root, name), b"")
            held.append(name)
            while len(held) > 1:
                self.remove(held[0])
                del held[0]

        def keep_renewing() -> None:
            while not is_over.wait(_RENEW_S):
                with suppress(OSError):  # At worst another process takes us for dead, and writes its file too.
                    renew()

        renew()
        renewer = threading.Thread(target=keep_renewing, name="lockstep-ticket", daemon=True)
        renewer.start()
        try:
            yield
        finally:
            is_over.set()
            renewer.join()
            for name in held:
                self.remove(name)
