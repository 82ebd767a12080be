"""Loading a checkpoint: naming a damaged file, and stopping a fit whose ranks have not all found the same one."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from lightning_lockstep.adapters.checkpoints.damage import is_damaged
from lightning_lockstep.adapters.checkpoints.writing import has_torchs_format
from lightning_lockstep.adapters.patches import Patches
from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.gradients.replication import replicated_parameters

_VALUES_COMPARED = 64


class Found(NamedTuple):
    """What one rank has to resume from. `step` is None if it has nothing. Copies of a file may have other paths."""

    path: str | None
    step: int | None = None
    content: int = 0

    def __str__(self) -> str:
        if self.step is not None:
            return f"loaded {self.path} (step {self.step})"
        return f"cannot find {self.path}" if self.path else "found no checkpoint"


class _NoneFound(NamedTuple):
    error: ValueError


@contextmanager
def hpc_error_put_off(trainer: Any) -> Iterator[None]:
    """Lightning looks for `ckpt_path="hpc"` before the ranks meet, when an error would leave the others waiting."""

    def select(original: Callable[..., Any], function: str, ckpt_path: Any, **options: Any) -> Any:
        try:
            return original(function, ckpt_path, **options)
        except ValueError as error:
            if ckpt_path != "hpc":
                raise
            return _NoneFound(error)

    patches = Patches()
    patches.wrap(trainer._checkpoint_connector, "_select_ckpt_path", select)
    try:
        yield
    finally:
        patches.undo()


def load_together(context: Context, load: Callable[..., None], checkpoint_path: Any) -> None:
    """All ranks call this, with or without a path. Evaluation takes rank 0's weights, so only a fit compares."""
    if isinstance(checkpoint_path, _NoneFound):
        _compare(context, Found(None))
        raise checkpoint_path.error
    trainer, path = context.trainer, str(checkpoint_path) if checkpoint_path else None
    try:
        load(checkpoint_path)
    except FileNotFoundError:
        _compare(context, Found(path))
        raise
    except Exception as error:
        if path and has_torchs_format(trainer.strategy.checkpoint_io) and is_damaged(path):
            raise ConfigurationError(
                f"The checkpoint {path} is truncated or corrupt, so rank {context.agreement.rank} cannot load it "
                f"({type(error).__name__}: {error}). Copy it again, or delete it and resume from an earlier one."
            ) from error
        raise
    _compare(context, _identify(context, path) if path else Found(None))


def _compare(context: Context, mine: Found) -> None:
    if context.trainer.state.fn != "fit":
        return
    everyone = context.agreement.exchange("loading the checkpoint", mine)
    if len({(found.step, found.content) for found in everyone}) == 1:
        return
    ranks_of: dict[Found, list[int]] = {}
    for rank, found in enumerate(everyone):
        ranks_of.setdefault(found, []).append(rank)
    findings = "; ".join(
        f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))} {found}" for found, ranks in ranks_of.items()
    )
    detail = ". The steps are equal, but the contents are not" if len({f.step for f in everyone}) == 1 else ""
    raise ConfigurationError(
        f"The ranks would not resume from the same checkpoint: {findings}{detail}. Rank 0 alone writes checkpoints, "
        "and each rank looks for one by itself. Pass the same `ckpt_path` on all ranks, and keep the checkpoints on a "
        "disk that all machines share, or copy rank 0's to each."
    )


def _identify(context: Context, path: str) -> Found:
    """By the fit's progress and a sample of each weight, since a mapped table may be too large to read."""
    checkpoint = context.trainer._checkpoint_connector._loaded_checkpoint
    progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress")
    content = zlib.crc32(repr((checkpoint.get("epoch"), progress)).encode())
    for name in sorted(replicated_parameters(context.module)):
        weight = checkpoint.get("state_dict", {}).get(name)
        if type(weight) is torch.Tensor and weight.layout == torch.strided:
            sample = weight.detach().flatten()[:: 1 + weight.numel() // _VALUES_COMPARED]
            content = zlib.crc32(repr(sample.tolist()).encode(), content)
    return Found(path, checkpoint.get("global_step", 0), content)
