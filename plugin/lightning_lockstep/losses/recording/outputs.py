"""The tags for the outputs of a module whose call was not recorded."""

from enum import Enum
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_lockstep.losses.guesses.batch_axis import BatchSizes
from lightning_lockstep.losses.remarks import Reason, Remark
from lightning_lockstep.losses.rules.axes import axis_by_size
from lightning_lockstep.losses.sites import calling_site
from lightning_lockstep.losses.tags import Opaque, Order, Piece, Rows, Shared, Tag

_FUSED = (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)
_PRECEDENCE: dict[type, int] = {Shared: 1, Rows: 2, Piece: 3, Opaque: 4}


class MainInput(NamedTuple):
    """The input whose tag a skipped module's outputs inherit. If it has rows, `length` is their number."""

    tag: Tag = None
    length: int = 0

    def considering(self, tensor: Tensor, tag: Tag) -> "MainInput":
        """The main input, once this further one has been looked at."""
        if _PRECEDENCE.get(type(tag), 0) <= _PRECEDENCE.get(type(self.tag), 0):
            return self
        return MainInput(tag, tensor.shape[tag.axes[0]] if isinstance(tag, Rows) and tag.axes else 0)


class Kind(Enum):
    INHERITED = "It has the main input's tag."
    UNUSED = "It has no rows, but the step has had no use for it, as for the value that a Metric returns."


class KnownOutput(NamedTuple):
    """What an output was when the call was recorded."""

    dims: int
    tag: Tag | Kind


def is_always_skipped(module: nn.Module) -> bool:
    """Recording would turn attention's fused path off. BatchNorm relates samples, but has a warning of its own."""
    if isinstance(module, _FUSED):
        return all(type(each).__module__.startswith("torch.nn.") for each in module.modules())
    return isinstance(module, _BatchNorm)


def are_plain(rows: Rows) -> bool:
    """Whether rows can go through a skipped module without losing anything but a Python number that scales them."""
    has_statistic = rows.scale is not None and not getattr(rows.scale.node, "place", "")
    return len(rows.axes) == 1 and isinstance(rows.order, Order) and not has_statistic and rows.compared is None


def as_learnt(known: Tag | Kind, output: Tensor, main_input: MainInput, sizes: BatchSizes) -> Tag:
    """The tag for an output of a skipped call, which was `known` when the module's call was recorded."""
    given = main_input.tag
    if isinstance(known, Kind) or (isinstance(known, Shared) and isinstance(given, Shared)):
        return given
    if not isinstance(known, Rows):
        return known
    length = output.shape[known.axes[0]]
    if isinstance(given, Rows) and length == main_input.length and (known.per_sample > 0) == (given.per_sample > 0):
        return Rows(
            known.axes, given.per_sample, given.order if known.order is Order.OWN else known.order, given.real_fraction
        )
    if known.per_sample and length in sizes.real_fractions:
        return Rows(known.axes, 1, Order.ANY, sizes.real_fractions[length])
    return Rows(known.axes, 0, Order.ANY, sizes.unknown_fraction)


def by_size(output: Tensor, main_input: MainInput, sizes: BatchSizes) -> Tag:
    """Guess the tag for an output that nothing has been learnt about."""
    given = main_input.tag
    if not isinstance(given, Rows) or output.is_nested:
        return given or (Shared.CONSTANT if output.requires_grad else None)
    if len(given.axes) > 1:
        return Opaque(Remark(Reason.RELATES, given.place))
    if given.axes and main_input.length in output.shape:
        axis = axis_by_size(output.shape, main_input.length, given.axes[0])
        return Rows((axis,), given.per_sample, given.order, given.real_fraction)
    return sizes.rows_by_size(output, comes_from_model=True) or Opaque(Remark(Reason.HIDDEN, calling_site().place))


def of_attention(module: nn.Module, outputs: list[Tensor], tags: list[Tag]) -> list[Tag]:
    """Correct the tags that `by_size` has given to an attention module's outputs. Others stay as they are."""
    rows = tags[0] if tags else None
    states = outputs[0] if outputs else None
    if not isinstance(module, _FUSED) or not isinstance(rows, Rows) or states is None or states.dim() != 3:
        return tags
    attention = next(each for each in module.modules() if isinstance(each, nn.MultiheadAttention))
    axis = 0 if attention.batch_first else 1
    if rows.axes != (axis,) and rows.per_sample == 1 and states.shape[0] != states.shape[1]:
        # The module has taken the batch's axis for its sequence, so samples attend to each other.
        return [Opaque(Remark(Reason.RELATES, calling_site().place))] * len(tags)
    return [rows, *[rows._replace(axes=(0,))] * (len(tags) - 1)]  # The weights always have the batch first.
