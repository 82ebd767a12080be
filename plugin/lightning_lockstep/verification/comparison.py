"""What a fit is observed by, and when two fits count as equal.

Weights alone would not do. Adam hides a gradient's scale, a small learning rate hides all of it, and Adam also turns
the rounding of a gradient that should be zero into a full step. So every update's gradients are compared too.

Once they are compared, the one process updates with the ranks' gradients. So `max_difference` is often exactly 0 when
the result is ok. Otherwise it comes from a fit that uses its own.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_lockstep.verification.logged import Logs, Moment

_EPS = torch.finfo(torch.float32).eps  # it applies to float64 too, since many modules compute their loss in float32
_RELATIVE = 1e-5
# The *noise* is the gap between the reference and its jittered twin. This many times that gap is tolerated.
_NOISE_FACTOR = 8
_MOST_NOISE = 0.05  # If that tolerance were over this share of an update's whole gradient, it would hide real faults.


class Quantity(NamedTuple):
    """A gradient, a learning rate, a weight or a buffer. `update` counts from 0, and is -1 for the fit's end."""

    kind: str
    name: str
    update: int = -1


@dataclass
class Observations:
    """`steps` has the step that each update belongs to, and `moves` how far each weight has gone."""

    values: dict[Quantity, torch.Tensor] = field(default_factory=dict)
    steps: list[int] = field(default_factory=list)
    moves: dict[Quantity, float] = field(default_factory=dict)
    logs: Logs = field(default_factory=Logs)

    def describe(self, key: Quantity) -> str:
        when = f" in step {self.steps[key.update]}" if 0 <= key.update < len(self.steps) else ""
        return f"the {key.kind} {'of ' * (key.update >= 0)}`{key.name}`{when}"


class Difference(NamedTuple):
    words: str
    is_in_gradient: bool = False


class Observer:
    """Collects the gradients and learning rates of each update, the logged values, and the final state."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._observed = Observations()
        self._start: dict[Quantity, torch.Tensor] = {}
        self._latest: dict[Quantity, torch.Tensor] = {}

    def start(self) -> None:
        self._start = {key: value for key, value in self._state().items() if key.kind == "weight"}
        precisions = [torch.finfo(value.dtype).eps for value in self._start.values() if value.is_floating_point()]
        self._observed.logs.eps = max([_EPS, *precisions])

    def note_log(self, name: str, moment: Moment, value: float) -> None:
        self._observed.logs.values.setdefault(name, {})[moment] = value

    def note_update(self, optimizer: Any, step: int) -> None:
        observed = self._observed
        names = {parameter: name for name, parameter in self._module.named_parameters()}
        update = len(observed.steps)
        self._latest = {}
        observed.steps.append(step)
        for index, group in enumerate(optimizer.param_groups):
            if group.get("lr") is not None:
                rate = torch.tensor(float(group["lr"]), dtype=torch.float64)
                observed.values[Quantity("learning rate", f"param_groups[{index}]", update)] = rate
            for place, parameter in enumerate(group["params"]):
                if parameter.grad is not None:
                    key = Quantity(
                        "gradient", names.get(parameter, f"param_groups[{index}]['params'][{place}]"), update
                    )
                    observed.values[key] = _cpu_copy(parameter.grad)
                    self._latest[key] = parameter.grad

    def take_gradients(self, other: Observations) -> None:
        """Put `other`'s gradients in the place of those that were last noted."""
        for key, gradient in self._latest.items():
            if key in other.values and not gradient.is_sparse:
                gradient.detach().copy_(other.values[key])

    def save(self, file: Path) -> None:
        state = self._state()
        self._observed.values.update(state)
        self._observed.moves = {key: _gap(value, state.get(key)) for key, value in self._start.items()}
        torch.save(self._observed, file)

    def _state(self) -> dict[Quantity, torch.Tensor]:
        weights = dict(self._module.named_parameters())
        saved = self._module.state_dict().keys()
        buffers = {name: buffer for name, buffer in self._module.named_buffers() if name in saved}
        kinds: dict[str, dict[str, Any]] = {"weight": weights, "buffer": buffers}
        return {
            Quantity(kind, name): _cpu_copy(value) for kind, named in kinds.items() for name, value in named.items()
        }


def load(file: Path) -> Observations:
    with torch.serialization.safe_globals([Observations, Quantity, Logs, Moment]):
        return torch.load(file, mmap=True, weights_only=True)


def first_difference(
    found: Observations, expected: Observations, jittered: Observations | None = None
) -> Difference | None:
    """Find the first quantity that differs by more than rounding.

    `jittered` is the expected fit from weights whose last bits were changed. It shows how much rounding can do.
    """
    if found.steps != expected.steps:
        return Difference(f"the number of updates, {len(found.steps)} against {len(expected.steps)}")
    keys = sorted(expected.values | found.values, key=lambda key: (key.update < 0, key.update, key.kind != "gradient"))
    gradients = [key for key in keys if key.kind == "gradient"]
    sizes = {key: _gap(expected.values.get(key), None) for key in keys}
    noise = {key: _gap(expected.values.get(key), jittered.values.get(key)) if jittered else 0 for key in keys}
    update_norms = _by_update(gradients, sizes)
    update_noise = _by_update(gradients, noise)
    if not all(total <= _MOST_NOISE * update_norms[at] / _NOISE_FACTOR for at, total in update_noise.items()):
        noise = dict.fromkeys(keys, 0)
    for key in keys:
        value = expected.values.get(key)
        size = sizes[key]
        eps = max(_EPS, torch.finfo(value.dtype).eps) if value is not None and value.is_floating_point() else _EPS
        if key.kind == "weight":
            tolerance = _RELATIVE * expected.moves.get(key, 0) + eps * size
        else:
            tolerance = max(_RELATIVE, 2 * eps) * size + _NOISE_FACTOR * noise[key]
            tolerance += eps * update_norms[key.update] if key.kind == "gradient" else 0
        if not (gap := _gap(found.values.get(key), value)) <= tolerance:
            words = f"{expected.describe(key)}, by {gap:.2g} at a size of {size:.2g}"
            return Difference(words, key.kind == "gradient")
    return None


def max_difference(found: Observations, expected: Observations) -> float:
    """The largest gap in a weight or a buffer."""
    pairs = [(value, expected.values.get(key)) for key, value in found.values.items() if key.update < 0]
    gaps = [_difference(*pair).abs().max() for pair in pairs if pair[0].numel()]
    return float(torch.stack(gaps).max()) if gaps else math.nan


def not_finite(observed: Observations) -> str | None:
    """Words for the first gradient or weight that holds NaN or infinity."""
    for key, value in observed.values.items():
        if key.kind != "buffer" and not value.isfinite().all():
            return observed.describe(key)
    return None


def has_trained(observed: Observations) -> bool:
    """Whether a gradient moved a weight, since weight decay alone proves nothing.

    An optimizer that Lightning does not wrap shows no updates and no gradients, so there any movement counts.
    """
    gradients = (value for key, value in observed.values.items() if key.kind == "gradient")
    return any(observed.moves.values()) and (not observed.steps or any(value.any() for value in gradients))


def _by_update(keys: Iterable[Quantity], norms: dict[Quantity, float]) -> dict[int, float]:
    """For each update, the norm of all its quantities together."""
    totals: dict[int, float] = {}
    for key in keys:
        totals[key.update] = math.hypot(totals.get(key.update, 0), norms[key])
    return totals


def _cpu_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to_dense().to("cpu", copy=True).as_subclass(torch.Tensor)  # `load` takes no subclass


def _gap(one: torch.Tensor | None, other: torch.Tensor | None) -> float:
    return float(_difference(one, other).norm())


def _difference(one: torch.Tensor | None, other: torch.Tensor | None) -> torch.Tensor:
    """A missing tensor counts as zero. A buffer may hold infinity, which then equals itself and has no size."""
    wide = [each.to(torch.promote_types(each.dtype, torch.float64)) for each in (one, other) if each is not None]
    if len(wide) < 2:
        return torch.where(wide[0].isfinite(), wide[0], 0) if wide else torch.zeros(())
    if wide[0].shape != wide[1].shape:
        return torch.tensor(math.inf)
    return torch.where(torch.isclose(wide[0], wide[1], rtol=0, atol=0, equal_nan=True), 0, wide[0] - wide[1])
