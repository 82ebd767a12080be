"""Keeping Lockstep's own functions out of `torch.compile`, without a graph break."""

from collections.abc import Callable
from typing import Any

from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy


def keep_from_compiler(function: Callable[..., Any], with_callees: bool) -> None:
    """The compiler may trace through it, but does not compile it when eager code within a compiled step calls it."""
    callees = FrameAction.SKIP if with_callees else FrameAction.DEFAULT
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, callees))
