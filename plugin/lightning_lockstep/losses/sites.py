"""Where in the user's code a call of torch was made."""

import dis
import os
import sys
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_NOT_THE_USERS = ("torch.", "torchmetrics.metric", "lightning.", "pytorch_lightning.", "lightning_fabric.")
_OURS = ("lightning_lockstep.losses.", "lightning_lockstep.adapters.", "lightning_lockstep.engine.", "lightning_lockstep.strategies.")
_AROUND_THE_STEP = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")


class Site(NamedTuple):
    """`literals` are the constants at either end of the expression, as the 2 is in `2 * loss` and in `loss / 2`."""

    place: str
    literals: tuple[object, ...] = ()
    offset: int = 0  # It tells the calls on one line apart.


NOWHERE = Site("")


def calling_site() -> Site:
    """It is `NOWHERE` once the step has returned."""
    frame = sys._getframe(1)
    while (name := frame.f_globals.get("__name__", "")).startswith((*_OURS, *_NOT_THE_USERS)):
        if frame.f_back is None or name.startswith(_AROUND_THE_STEP):
            return NOWHERE
        frame = frame.f_back
    code = frame.f_code
    return _site(code, code.co_filename, frame.f_lineno, frame.f_lasti)


@lru_cache(maxsize=4096)
def _site(code: CodeType, file: str, line: int, offset: int) -> Site:
    instructions = [each for each in dis.get_instructions(code) if each.offset <= offset]
    start, end = _span(instructions[-1])
    literals = [
        each.argval
        for each in instructions
        if each.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and (_span(each)[0] == start or _span(each)[1] == end)
    ]
    return Site(f"{os.path.basename(file)}:{line}", tuple(literals), offset)


def _span(instruction: dis.Instruction) -> tuple[object, object]:
    where = instruction.positions or dis.Positions()
    return (where.lineno, where.col_offset), (where.end_lineno, where.end_col_offset)
