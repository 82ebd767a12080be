"""Ranks made by forking the caller, for `start_method="fork"`: nothing has to be picklable."""

import multiprocessing
import os
from collections.abc import Callable

import torch

from lightning_lockstep.errors import ConfigurationError


class ForkedRank:
    def __init__(self, work: Callable[[], object], environment: dict[str, str]) -> None:
        if torch.cuda.is_initialized():
            raise ConfigurationError(
                "start_method='fork' cannot work once this process has used CUDA. Use start_method='auto'."
            )
        self._process = multiprocessing.get_context("fork").Process(target=_run, args=(work, environment))
        self._process.start()
        self.pid = self._process.pid or 0

    def poll(self) -> int | None:
        return self._process.exitcode


def _run(work: Callable[[], object], environment: dict[str, str]) -> None:
    os.environ.update(environment)
    torch.set_num_threads(1)  # OpenMP's pool does not survive a fork, and a second thread would wait for it for ever
    work()
