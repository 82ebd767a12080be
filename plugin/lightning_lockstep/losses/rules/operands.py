"""Choosing the node for what a sum is added to, multiplied or divided by, since that may be a count in disguise."""

from typing import Any

from torch import Tensor

from lightning_lockstep.losses.calls import Call
from lightning_lockstep.losses.guesses import counts
from lightning_lockstep.losses.guesses.clues import Clues
from lightning_lockstep.losses.tags import Join, Node, Number, Operation, Reduction, Shared

ARITHMETIC = ("add", "sub", "__rsub__", "mul", "div")


def is_written_for_ddp(call: Call, clues: Clues) -> bool:
    """Whether the call corrects for ddp's mean over the ranks, by the world size and a count that was all-reduced."""
    if call.name not in ("mul", "div") or not (clues.has_communicated or clues.may_have_totals):
        return False
    has_sum = any(isinstance(tag, Node) and tag.holds_sum and not tag.is_divided for tag in call.tags)
    if any(tag is Shared.AVERAGED for tag in call.tags):
        return has_sum or call.name == "mul"
    if call.name != "mul" or len(call.tensors) > 1:
        return False
    number = call.argument(1, "other")
    return clues.is_world_size(number, call.site) if has_sum else clues.is_share(number, call.site)


def operand(call: Call, given: Any, recorded: Node, other: Node, clues: Clues) -> Node | None:
    """The node for one operand of an arithmetic call, or None if it cannot be told whether that is a count.

    `given` is the operand as the step passed it, `recorded` is its node so far, and `other` is the other operand's.
    """
    if isinstance(given, Tensor):
        return _for_tensor(call, given, recorded, other, clues)
    if given in call.site.literals:
        return recorded
    return _for_number(call, given, recorded, other, clues)


def _for_tensor(call: Call, given: Tensor, recorded: Node, other: Node, clues: Clues) -> Node | None:
    divides = call.name == "div"
    tag = call.tag_of(given)
    if not other.holds_sum or not (divides or call.name == "mul"):
        return recorded
    if divides and clues.was_compared(recorded):
        return _at_least(recorded, 0.0)
    if divides and tag is Shared.SENT:
        # This is an all-reduced total. Each rank contributes an equal part of it, so a stand-in's part is left out.
        return Reduction(value=given.double() / clues.ranks, join=Join.SUM, place="", holds_sum=True)
    if tag is not None or given.numel() != 1:
        return recorded
    # A count may have been made a tensor again, or summed up from a tensor that was not known to have rows.
    if given.is_cpu:
        return _for_number(call, given.item(), recorded, other, clues)
    return None if divides and not other.is_divided else recorded


def _for_number(call: Call, given: float, recorded: Node, other: Node, clues: Clues) -> Node:
    site = call.site
    divides = call.name == "div"
    if isinstance(recorded, Operation) and not (divides and other.holds_sum and recorded.holds_sum):
        return recorded  # The number has been read from this node.
    if call.name not in ("mul", "div"):
        is_next_to_sum = other.holds_sum and type(given) is int
        return counts.summand(int(given), site, clues) if is_next_to_sum else counts.constant(given, site, clues)
    if divides and clues.divides_by_world_size(given, site):
        return Number(value=given, is_world_size=True)
    if not other.holds_sum or (given == 0 and not divides):
        return counts.constant(given, site, clues, is_factor=True)
    if not divides and not other.is_divided and clues.is_world_size(given, site):
        return Number(value=1, is_world_size=True)  # In one process the world size is 1.
    if divides and (count := clues.floored(given)) is not None:
        return _at_least(count, given)
    return counts.divisor(given, site, clues, of=other, is_inverse=not divides)


def _at_least(count: Node, floor: float) -> Operation:
    """One node for `max(1, count)` on all ranks, though Python gives the count on some and the 1 on others."""
    args = count, Number(value=floor, join=Join.FLOOR)
    return Operation(value=count.value, function=("Tensor", "clamp_min"), args=args, inputs=[*args], holds_sum=True)
