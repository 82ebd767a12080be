"""Catching NaN and infinity in gradients before they reach the weights."""

import inspect
import operator
from collections import deque
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from lightning_lockstep import devices
from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.all_reduce import AllReduce
from lightning_lockstep.comm.flat import all_finite
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.errors import ConfigurationError, NonFiniteGradientError
from lightning_lockstep.gradients import sparse
from lightning_lockstep.gradients.arrivals import Arrivals
from lightning_lockstep.job.notices import Notices

_MOST_BATCHES = 64
_MOST_INDICES = 256


class _PendingVerdict(NamedTuple):
    """Numbers on their way from the device: for each rank, the largest magnitude in its own gradient and in the sum."""

    step: int
    largest: torch.Tensor
    arrived: devices.Marker
    samples: list[list[Any]]


class NonFiniteGuard:
    """Applies `on_nonfinite`. All ranks reach the same verdict, so they raise or skip together.

    A round calls `begin`, then `inspect` for each bucket, `reject` if the host has found a bad sum, and at last
    `after_delivery`. The optimizer's hooks call `before_update` and `after_update`.

    Where scalars stay on the device, the verdict does too. A fused optimizer reads it there and leaves the step out.
    The host learns it one step later, except that "skip" with any other optimizer has to wait for it.

    `lossy` says that a sum can overflow although its terms are finite. With `raises_late`, a check on the host leaves
    the update out, and keeps its error for `settle` to raise.
    """

    def __init__(self, mode: str, agreement: Agreement, notices: Notices, *, lossy: bool, raises_late: bool) -> None:
        self.skipped_steps = 0
        self._error: NonFiniteGradientError | None = None
        self._mode = mode
        self._agreement = agreement
        self._notices = notices
        self._lossy = lossy
        self._on_device = mode != "ignore" and agreement.world.defers_collectives
        self.checks_on_host = mode != "ignore" and not self._on_device
        self.raises_late = raises_late and self.checks_on_host
        # The first of this rank's own gradients that is not finite, found before the sum overwrites it.
        self.own_finding: str | None = None
        self._own_largest: list[torch.Tensor] = []
        self._sum_is_bad = False
        # By the id of a parameter: one backward can serve several optimizers, and each must leave its step out.
        # True means that its gradient is bad. A tensor holds magnitudes that are still on the device.
        self._verdicts: dict[int, bool | torch.Tensor] = {}
        self._has_updated_unchecked = False  # An optimizer may have stepped without regard to a verdict.
        self._has_read_bad_verdict = False
        self._has_set_found_inf = False
        self._pending: list[_PendingVerdict] = []
        self._samples = deque[list[Any]](maxlen=_MOST_BATCHES)

    def note_samples(self, indices: list[Any]) -> None:
        """For messages: the indices of this rank's samples in a batch, for each loader. A stream has None."""
        if not (self._samples and all(map(operator.is_, indices, self._samples[-1]))):
            self._samples.append(indices)

    def begin(self) -> None:
        self.own_finding = None
        self._own_largest = []
        self._sum_is_bad = False

    def inspect(self, terms: Sequence[torch.Tensor], arrivals: Arrivals) -> None:
        """Check this rank's terms of a sum. An average of finite numbers is finite, so the sum needs no check."""
        if self._on_device:
            self._own_largest += _largest(terms)
        elif self.checks_on_host and self.own_finding is None and not all(map(all_finite, terms)):
            self.own_finding = _first_bad(arrivals) or "a bucket"

    def finding(self, arrivals: Arrivals) -> str | None:
        """The name of the first parameter whose gradient is not finite on this rank."""
        return self.own_finding or _first_bad(arrivals)

    def reject(self, step: int, findings: Sequence[str | None]) -> None:
        """All ranks call this, with every rank's `finding`, once they know that a sum is not finite."""
        self._sum_is_bad = True
        sources = {rank: f"rank {rank} (first in '{name}')" for rank, name in enumerate(findings) if name}
        self._react(step, sources, list(self._samples))

    def after_delivery(self, arrivals: Arrivals, used: bytes, step: int) -> None:
        """All ranks call this once the sums are in `.grad`. It notes for `before_update` which ones are bad."""
        bad = self._device_verdict(arrivals, step) if self._on_device else self._sum_is_bad
        if self._verdicts or bad is not False:
            self._verdicts.update((id(p), bad) for p, flag in zip(arrivals.parameters, used, strict=True) if flag)

    def _device_verdict(self, arrivals: Arrivals, step: int) -> torch.Tensor:
        """Start to all-reduce each rank's largest magnitudes, and queue their copy to the host for `settle`."""
        self.settle()
        agreement = self._agreement
        gradients = (p.grad for p in arrivals.parameters if p.grad is not None)
        unchecked_sums = [sparse.values_of(each) for each in gradients if self._lossy or each.is_sparse]
        largest = torch.zeros(agreement.size, 2, dtype=torch.float64, device=agreement.world.device)
        for column, found in enumerate((self._own_largest, _largest(unchecked_sums))):
            if found:
                largest[agreement.rank, column] = found[0] if len(found) == 1 else torch.stack(found).max()
        all_reduce = AllReduce(agreement, agreement.group("scalars"), "scalars")
        all_reduce.start(largest.view(-1))
        all_reduce.wait(Phase.BACKWARD)
        on_host = largest.to("cpu", non_blocking=True)
        self._pending.append(_PendingVerdict(step, on_host, devices.Marker(largest.device), list(self._samples)))
        return largest

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        """Make the optimizer leave out this step, if a gradient since its last one was bad."""
        if not self._verdicts:
            return
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        verdicts = {id(verdict): verdict for verdict in (self._verdicts.pop(id(p), False) for p in parameters)}
        on_device = [verdict for verdict in verdicts.values() if isinstance(verdict, torch.Tensor)]
        bad: bool | torch.Tensor = any(verdict is True for verdict in verdicts.values())
        if on_device:
            skips_by_itself = _reads_found_inf(optimizer)
            if self._mode == "raise" and not skips_by_itself:
                self._has_updated_unchecked = True
                return
            bad = ~torch.cat(on_device).isfinite().all() | bad
            if skips_by_itself:
                is_scalers_step = "found_inf" in vars(optimizer) and not self._has_set_found_inf
                if not is_scalers_step:  # A GradScaler of the user's own has made the same check.
                    vars(optimizer).update(found_inf=bad.float(), grad_scale=None)
                    self._has_set_found_inf = True
                return
        if bad:
            for parameter in parameters:
                parameter.grad = None

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._samples.clear()
        if self._has_set_found_inf:
            self._has_set_found_inf = False
            vars(optimizer).pop("found_inf", None)
            vars(optimizer).pop("grad_scale", None)

    def note_unguarded(self, optimizer: object) -> None:
        """Say that `before_update` will not be called for this optimizer."""
        if self._mode == "skip":
            raise ConfigurationError(
                f"on_nonfinite='skip' cannot leave out a step of {type(optimizer).__name__}, which runs no step hooks "
                "and holds no optimizer that does. Derive it from torch.optim.Optimizer, and call that `__init__`."
            )
        self._has_updated_unchecked = True

    def settle(self) -> None:
        """Read the verdicts that are still on their way. Nothing may be saved before this."""
        if self._error is not None:
            raise self._error
        while self._pending:
            step, largest, arrived, samples = self._pending.pop(0)
            arrived.wait()
            is_finite = largest.isfinite()
            if not is_finite.all():
                self._has_read_bad_verdict = True
                sources = {rank: f"rank {rank}" for rank, (own, _) in enumerate(is_finite.tolist()) if not own}
                self._react(step, sources, samples)

    def has_spoiled_weights(self) -> bool:
        """After a failure, once the device is at rest: whether an update has run on a gradient that was not finite."""
        is_pending_bad = not all(verdict.largest.isfinite().all() for verdict in self._pending)
        is_bad = self._has_read_bad_verdict or is_pending_bad or self._error is not None
        return self._has_updated_unchecked and is_bad

    def _react(self, step: int, sources: dict[int, str], samples: list[list[Any]]) -> None:
        """All ranks call this. `sources` describe the ranks whose own gradient was not finite."""
        where = (
            f"on {', '.join(sources.values())}" if sources else "after averaging, though every rank's own was finite"
        )
        finding = f"A gradient is not finite (NaN or infinity) in step {step}, {where}."
        if not self._agreement.world.failed:
            everyone = self._agreement.exchange("naming samples", _describe(samples))
            finding += "".join(f" Rank {rank} had {everyone[rank]}." for rank in sources if everyone[rank])
        if self._mode == "raise":
            advice = "Check that batch and the learning rate, or pass on_nonfinite='skip' to skip such steps."
            error = NonFiniteGradientError(f"{finding} {advice}")
            if not self.raises_late:
                raise error
            self._error = self._error or error
            return
        self.skipped_steps += 1
        self._notices.once("non-finite", f"{finding} This update and any more like it are skipped.")


def optimizers_in(wrapper: object) -> list[torch.optim.Optimizer]:
    """Those that an optimizer such as Lookahead holds in its attributes, alone or in a list."""
    values = vars(wrapper).values()
    held = (each for value in values for each in (value if isinstance(value, list | tuple) else [value]))
    return list(dict.fromkeys(each for each in held if isinstance(each, torch.optim.Optimizer) and each is not wrapper))


def _reads_found_inf(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimizer leaves out its step when `found_inf` is set on it, as it would for a GradScaler.

    A wrapper may show the inner optimizer's flag, and still not pass the attribute on. Under an older form of the
    protocol, `step` asks the scaler instead.
    """
    return (
        getattr(optimizer, "_step_supports_amp_scaling", False)
        and all(group.get("fused", True) for group in optimizer.param_groups)
        and not optimizers_in(optimizer)
        and "grad_scaler" not in inspect.signature(optimizer.step).parameters
    )


def _describe(batches: list[list[Any]]) -> str:
    """The samples of an update's batches, for each loader whose indices are known."""
    described = []
    for loader, column in enumerate(zip_longest(*batches)):
        indices = [index for batch in column if batch is not None for index in _as_list(batch)]
        if indices:
            shown = ", ".join(str(_as_plain(index)) for index in indices[:_MOST_INDICES])
            shown += ", ..." if len(indices) > _MOST_INDICES else ""
            of_loader = f" of loader {loader}" if max(map(len, batches)) > 1 else ""
            described.append(f"the samples with the indices [{shown}]{of_loader}")
    return " and ".join(described)


def _as_list(indices: Any) -> list[Any]:
    """A loader that does not batch has one index for a whole batch."""
    plain = _as_plain(indices)
    return list(plain) if isinstance(plain, list | tuple) else [plain]


def _as_plain(index: Any) -> Any:
    return index.tolist() if hasattr(index, "tolist") else index


def _first_bad(arrivals: Arrivals) -> str | None:
    pairs = zip(arrivals.names, arrivals.parameters, strict=True)
    return next((name for name, p in pairs if p.grad is not None and not sparse.is_finite(p.grad)), None)


def _largest(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The largest magnitude in each tensor, which is not finite if any element is not. The host does not wait."""
    filled = [tensor for tensor in tensors if tensor.numel()]
    return list(torch._foreach_norm(filled, float("inf"))) if filled else []
