"""Seeing a wait for an asynchronous call, in code that has no source file."""

import sys

import pytest
import torch.distributed as dist

from lightning_lockstep.job import stacks


class Handle(dist.Work):
    """Looks at its caller, as the watchdog would while the caller is blocked here."""

    def wait(self, *_):
        self.seen = stacks.sample_collective(stacks.stack_of(sys._getframe(1)))

    other = wait


@pytest.mark.parametrize(
    ("code", "is_seen"),
    [
        ("handle.wait()", True),
        ("for each in [handle]: done = each.wait()", True),
        ("[each.wait() for each in [handle]]", True),
        ("(lambda: handle.wait())()", True),
        ("handle.other(handle.wait and 1)", False),
        ("handle.other(); handle.wait", False),
    ],
)
def test_only_the_wait_itself_counts(code, is_seen):
    handle = Handle()
    exec(code, {"handle": handle})
    assert (handle.seen is not None and handle.seen.handle == id(handle)) == is_seen
