"""Catching NaN and infinity in gradients before they reach the weights."""

import operator
from functools import reduce
from typing import NamedTuple

import torch

from lightning_lockstep.comm.agreement import Agreement, Scalar
from lightning_lockstep.errors import NonFiniteGradientError
from lightning_lockstep.gradients import sparse
from lightning_lockstep.gradients.arrivals import Arrivals
from lightning_lockstep.health.notices import Notices


class _Verdict(NamedTuple):
    """Flags on their way from the device: for each rank, whether its own gradient and whether the sum is bad."""

    step: int
    flags: torch.Tensor
    arrived: torch.cuda.Event | None


class NonFiniteGuard:
    """Applies `on_nonfinite`. All ranks reach the same verdict, so they raise or skip together.

    Where scalars stay on the device, the verdict does too. A fused optimizer reads it there and leaves the step out.
    The host learns it one step later, except that "skip" with any other optimizer has to wait for it.
    """

    def __init__(self, mode: str, agreement: Agreement, notices: Notices, lossy: bool = False) -> None:
        self.skipped_steps = 0
        self.weights_may_be_spoiled = False
        self._mode, self._agreement, self._notices, self._lossy = mode, agreement, notices, lossy
        self._on_device = mode != "ignore" and agreement.scalars_stay_on_device
        self.checks_sums = mode != "ignore" and not self._on_device
        self._step = 0
        self._own: Scalar = 0.0
        self._sum_is_bad = False
        # By the id of a parameter: one backward can serve several optimizers, and each must leave its step out.
        self._bad: dict[int, bool | torch.Tensor] = {}
        self._unguarded = False
        self._pending: list[_Verdict] = []

    def judge(self, arrivals: Arrivals, step: int, finite: bool) -> None:
        """All ranks call this while `.grad` is still their own. It is also the barrier before sums are read."""
        self._step, self._sum_is_bad = step, False
        if self._on_device:
            self.settle()
            self._own = _flag(arrivals)
        if all(self._agreement.exchange("backward", finite)) or not self.checks_sums:
            return
        pairs = zip(arrivals.names, arrivals.parameters, strict=True)
        mine = next((name for name, p in pairs if p.grad is not None and not sparse.is_finite(p.grad)), None)
        names = self._agreement.exchange("backward", mine)
        self._sum_is_bad = True
        self._react(step, [f"rank {rank} (first in '{name}')" for rank, name in enumerate(names) if name])

    def after_delivery(self, arrivals: Arrivals, used: bytearray) -> None:
        bad = self._device_verdict(arrivals) if self._on_device else self._sum_is_bad
        if self._bad or bad is not False:
            self._bad.update((id(p), bad) for p, flag in zip(arrivals.parameters, used, strict=True) if flag)

    def _device_verdict(self, arrivals: Arrivals) -> torch.Tensor:
        # An average of finite numbers is finite, unless a communication hook narrowed them.
        scalars = {"own": self._own, "sum": _flag(arrivals) if self._lossy else self._own}
        _, everyone = self._agreement.exchange_with_scalars("backward", None, scalars)
        device = self._agreement.world.device
        flags = torch.stack([torch.as_tensor(rank[key], device=device) for rank in everyone for key in ("own", "sum")])
        arrived = torch.cuda.Event() if flags.is_cuda else None
        self._pending.append(_Verdict(self._step, flags.to("cpu", non_blocking=True).view(-1, 2), arrived))
        if arrived is not None:
            arrived.record()
        return flags.any()

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        """Make the optimizer leave out this step, if a gradient since its last one was bad."""
        if not self._bad:
            return
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        verdicts = {id(verdict): verdict for verdict in (self._bad.pop(id(p), False) for p in parameters)}
        bad = reduce(operator.or_, verdicts.values(), False)
        if isinstance(bad, torch.Tensor):
            if all(group.get("fused") for group in optimizer.param_groups):
                optimizer.found_inf = bad.float()  # type: ignore[attr-defined]
                return
            if self._mode == "raise":
                self._unguarded = True
                return
        for parameter in parameters if bad else ():
            parameter.grad = None

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        if self._on_device:
            vars(optimizer).pop("found_inf", None)

    def settle(self) -> None:
        """Read the verdicts that are still on their way. Nothing may be saved before this."""
        while self._pending:
            step, flags, arrived = self._pending.pop(0)
            if arrived is not None:
                arrived.synchronize()
            if flags.any():
                self.weights_may_be_spoiled = self._unguarded
                self._react(step, [f"rank {rank}" for rank, (own, _) in enumerate(flags.tolist()) if own])

    def _react(self, step: int, culprits: list[str]) -> None:
        where = f"on {', '.join(culprits)}" if culprits else "after averaging, though every rank's own was finite"
        finding = f"A gradient is not finite (NaN or infinity) in step {step}, {where}."
        if self._mode == "raise":
            raise NonFiniteGradientError(
                f"{finding} Check that batch and the learning rate, or pass on_nonfinite='skip' to skip such steps."
            )
        self.skipped_steps += 1
        self._notices.once("non-finite", f"{finding} This update and any more like it are skipped.")


def _flag(arrivals: Arrivals) -> Scalar:
    gradients = [sparse.values_of(p.grad) for p in arrivals.parameters if p.grad is not None]
    gradients = [gradient for gradient in gradients if gradient.numel()]
    if not gradients:
        return 0.0
    largest = torch.stack([norm.float() for norm in torch._foreach_norm(gradients, float("inf"))])
    return largest.isfinite().all().logical_not().double()
