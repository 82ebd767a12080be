"""Running our own code between an optimizer's closure and its update."""

from collections.abc import Callable
from typing import Any

import torch

from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.gradients.nonfinite import NonFiniteGuard, optimizers_in
from lightning_lockstep.optim.sharded_update import ShardedUpdate


def hookable(optimizer: Any) -> list[torch.optim.Optimizer]:
    """The optimizer if it runs step hooks, or else those inside it that do. Wrappers often leave out torch's setup."""
    # Torch sets the second attribute as it wraps `step` to run the hooks.
    if vars(optimizer).keys() >= {"_optimizer_step_pre_hooks", "_zero_grad_profile_name"}:
        return [optimizer]
    return [found for inner in optimizers_in(optimizer) for found in hookable(inner)]


class UpdateHooks:
    """Applies the non-finite guard and the sharded update through the optimizer's own step hooks.

    The user's `optimizer.step()` stays a real call, so schedulers, the GradScaler and other hooks see it as always.
    After a sharded update the optimizer's `param_groups` are hidden, so the rest of that call has nothing to update.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        guard: NonFiniteGuard,
        sharded: ShardedUpdate | None,
        set_phase: Callable[[Phase], None],
    ) -> None:
        """`set_phase` is told when the weights are about to change, and when they have."""
        self._set_phase = set_phase
        self.optimizer = optimizer
        self.sharded = sharded
        self._guard = guard
        self._hidden_groups: list[dict[str, Any]] | None = None
        self._handles = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
        ]
        # Ours must run first, so that the user's hooks see the parameter groups again.
        optimizer._optimizer_step_post_hooks.move_to_end(self._handles[1].id, last=False)  # type: ignore[attr-defined]

    def show_groups(self) -> None:
        """Give the optimizer back the parameter groups that were hidden after a sharded update."""
        if self._hidden_groups is not None:
            self.optimizer.param_groups = self._hidden_groups
            self._hidden_groups = None

    def close(self, to_host: bool = False) -> None:
        self.show_groups()
        for handle in self._handles:
            handle.remove()
        if self.sharded is not None:
            self.sharded.release(to_host)

    def _is_wrapper(self, stepped: Any) -> bool:
        """Whether a hook has been called for Lightning's wrapper of the optimizer, and not for the optimizer itself.

        Once such a wrapper has been copied, torch runs the optimizer's hooks around the wrapper's step too.
        """
        return stepped is not self.optimizer and getattr(stepped, "optimizer", None) is self.optimizer

    def _before_step(self, stepped: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
        """Give the step a closure that runs the user's closure, and then the guard and the sharded update."""
        if self._is_wrapper(stepped):
            return None
        positional = len(args) > 1 and callable(args[1])
        closure: Callable[[], Any] | None = args[1] if positional else kwargs.get("closure")
        if closure is None and self.sharded is None:
            self._set_phase(Phase.UPDATE)
            self._guard.before_update(self.optimizer)
            return None

        def closure_then_update() -> Any:
            self._set_phase(Phase.FORWARD)  # LBFGS evaluates its closure again in the middle of an update.
            loss = None if closure is None else closure()
            self._set_phase(Phase.UPDATE)
            self._guard.before_update(self.optimizer)
            if self.sharded is not None and self.sharded.step():
                self._hidden_groups = self.optimizer.param_groups
                self.optimizer.param_groups = []
            return loss

        if positional or (self.sharded is not None and len(args) > 1):
            return (args[0], closure_then_update, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_update}

    def _after_step(self, stepped: Any, *_: Any) -> None:
        if self._is_wrapper(stepped):
            return
        self.show_groups()
        self._guard.after_update(self.optimizer)
        self._set_phase(Phase.FORWARD)
