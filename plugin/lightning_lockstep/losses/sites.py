"""Where in the user's code a call of torch was made."""

import dis
import os
import sys
from collections.abc import Iterable
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

_NOT_THE_USERS = ("torch.", "torchmetrics.metric", "lightning.", "pytorch_lightning.", "lightning_fabric.")
_OURS = tuple(f"lightning_lockstep.{name}." for name in ("losses", "adapters", "engine", "metrics", "strategies"))
_AROUND_THE_STEP = {"lightning.pytorch.trainer.call", "pytorch_lightning.trainer.call"}


class Site(NamedTuple):
    """One call in the user's code, and what its bytecode shows.

    Attributes:
        place: The file's name and the line.
        literals: The operands that are written as constants, as the 2 is in `2 * loss` and in `loss / 2`.
        column: Where in the line the expression starts and ends, which tells two calls on one line apart.
        names: The names and operators in the expression, separated by spaces.
        names_around: The names in the whole function.
        numbers: The literal numbers anywhere in the expression.
        numbers_around: The literal numbers in the whole function.
        is_stored: The divisor or a factor is an attribute or a global, and was not computed on the spot.
    """

    place: str
    literals: tuple[object, ...] = ()
    column: tuple[int | None, ...] = ()
    names: str = ""
    names_around: str = ""
    numbers: tuple[float, ...] = ()
    numbers_around: tuple[float, ...] = ()
    is_stored: bool = False


NOWHERE = Site("")

_LOADS_OF_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_MOST_SITES = 4096
_sites: dict[tuple[int, int], tuple[CodeType, Site]] = {}  # Holding the code keeps Python from using its id again.


def calling_site() -> Site:
    """The site of the user's nearest frame on the stack. It is `NOWHERE` once the step has returned."""
    frame = sys._getframe(1)
    while _is_not_the_users(name := frame.f_globals.get("__name__", "")):
        if frame.f_back is None or name in _AROUND_THE_STEP:
            return NOWHERE
        frame = frame.f_back
    key = id(frame.f_code), frame.f_lasti
    if key not in _sites:
        if len(_sites) >= _MOST_SITES:
            _sites.clear()
        _sites[key] = frame.f_code, _site(frame.f_code, frame.f_lineno, frame.f_lasti)
    return _sites[key][1]


@cache
def _is_not_the_users(module: str) -> bool:
    return module.startswith((*_OURS, *_NOT_THE_USERS))


def _site(code: CodeType, line: int, offset: int) -> Site:
    *earlier, call = (each for each in dis.get_instructions(code) if each.offset <= offset)
    has_keywords = call.opname == "CALL_KW" or any(each.opname == "KW_NAMES" for each in earlier[-2:])
    earlier = [each for each in earlier if each.opname not in ("PRECALL", "KW_NAMES")]
    # The left operand starts where the whole expression does, and the right one is loaded just before the call.
    left = [each for each in earlier if _start(each) == _start(call)]
    operands = [each.argval for each in (*left[-1:], *earlier[-1:]) if each.opname in _LOADS_OF_CONSTANTS]
    within = [each for each in earlier if None not in _start(each) + _start(call) and _start(each) >= _start(call)]
    names = " ".join(each.argrepr for each in within if each.opname not in _LOADS_OF_CONSTANTS)
    names_around = " ".join((*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars))
    is_product = call.argrepr in ("*", "*=")
    factors = [*left[-1:], *earlier[-1:]] if is_product else earlier[-1:]
    is_stored = any(each.opname in ("LOAD_ATTR", "LOAD_GLOBAL") for each in factors)
    is_stored &= not has_keywords
    return Site(
        place=f"{os.path.basename(code.co_filename)}:{line}",
        literals=_numbers_among(operands),
        column=(call.positions.col_offset, call.positions.end_col_offset) if call.positions else (),
        names=names,
        names_around=names_around,
        numbers=_numbers_among(each.argval for each in within if each.opname in _LOADS_OF_CONSTANTS),
        numbers_around=_numbers_among(code.co_consts),
        is_stored=is_stored,
    )


def _numbers_among(constants: Iterable[Any]) -> tuple[float, ...]:
    return tuple(each for each in constants if type(each) in (int, float))


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    where = instruction.positions or dis.Positions()
    return where.lineno, where.col_offset
