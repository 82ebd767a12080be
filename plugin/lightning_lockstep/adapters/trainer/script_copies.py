"""Noticing that the copies of a script have chosen different settings, as they do in a search."""

from numbers import Real
from typing import Any

from lightning_lockstep.adapters.trainer.context import Context
from lightning_lockstep.data.batching import difference
from lightning_lockstep.launch import script

_OWN = ("local_rank", "global_rank", "node_rank")


def compare_settings(context: Context) -> None:
    """All ranks call this, once the optimizers exist."""
    own = _numbers("hparams.", context.module.hparams)
    for number, optimizer in enumerate(context.trainer.optimizers):
        for index, group in enumerate(optimizer.param_groups):
            own |= _numbers(f"optimizers[{number}].param_groups[{index}].", group)
    is_copy, settings = zip(
        *context.agreement.exchange("comparing settings", (bool(script.leader_pid), own)), strict=True
    )
    for name in own if any(is_copy) else ():
        if found := difference([theirs.get(name) for theirs in settings]):
            context.notices.once(
                "settings",
                f"`{name}` is {found}. Each rank runs the script and draws its own settings, so they do not train one "
                "model. In a search, pass LockstepStrategy(start_method='spawn'): only rank 0 then runs the script.",
            )


def _numbers(prefix: str, settings: Any) -> dict[str, str]:
    """The numeric settings, since names and paths often differ by rank. They become text, so a NaN equals itself."""
    items = settings.items() if isinstance(settings, dict) else ()
    return {f"{prefix}{name}": str(value) for name, value in items if isinstance(value, Real) and name not in _OWN}
