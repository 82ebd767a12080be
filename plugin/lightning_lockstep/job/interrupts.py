"""Raising in the main thread from outside it, and holding that back where it would do harm."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

# SIGURG is ignored by default, so one that arrives after the handler is gone does nothing.
_WAKE = signal.SIGURG


class Interrupts:
    """As a context manager, it defers Ctrl-C and `interrupt` until the outermost block ends.

    Only the main thread may enter it. `depth` counts the blocks that it is in.
    """

    def __init__(self, raise_failure: Callable[[], None], on_deferred_ctrl_c: Callable[[], None]) -> None:
        self.depth = 0
        self._ctrl_c_deferred = False
        self._interrupt_deferred = False
        self._raise_failure = raise_failure
        self._on_deferred_ctrl_c = on_deferred_ctrl_c
        self._previous: dict[int, Any] = {}

    def install(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        self._previous[_WAKE] = signal.signal(_WAKE, self._handle)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            self._previous[signal.SIGINT] = signal.signal(signal.SIGINT, self._handle)

    def uninstall(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        while self._previous:
            number, previous = self._previous.popitem()
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL if previous is None else previous)

    def interrupt(self) -> None:
        """Have the main thread call `raise_failure`. It sends a signal, since only that ends a sleep or a read."""
        if _WAKE in self._previous:
            signal.pthread_kill(threading.main_thread().ident or 0, _WAKE)

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.depth -= 1
        if (self._ctrl_c_deferred or self._interrupt_deferred) and not self.depth:
            ctrl_c = self._ctrl_c_deferred
            self._ctrl_c_deferred = False
            self._interrupt_deferred = False
            if ctrl_c and kind is not KeyboardInterrupt:
                raise KeyboardInterrupt
            if kind is None:
                self._raise_failure()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == _WAKE:
            if self.depth:
                self._interrupt_deferred = True
            else:
                self._raise_failure()
        elif self.depth:
            self._ctrl_c_deferred = True
            self._on_deferred_ctrl_c()
        else:
            raise KeyboardInterrupt


def users_ctrl_c_handler() -> Any:
    """The handler that SIGINT would have if `Interrupts` had not replaced it."""
    handler = signal.getsignal(signal.SIGINT)
    return signal.default_int_handler if isinstance(getattr(handler, "__self__", None), Interrupts) else handler
