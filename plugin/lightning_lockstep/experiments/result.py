"""What one job found, and its file `result.json`."""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from types import UnionType
from typing import Any, Self, get_args, get_origin, get_type_hints

from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.experiments import masking

FILE = "result.json"
FORMAT = 3


@dataclass(kw_only=True)
class Result:
    """A figure that was not measured is None. Lists by device are in the Trainer's order. See docs/formats.md."""

    format: int = FORMAT
    strategy: str
    replicas: int | None = None
    error: str | None = None
    model: str | None = None
    data: str | None = None
    hardware: str | None = None
    overrides: dict[str, str] = field(default_factory=dict)
    seed: int | None = None
    batch_size: int | None = None
    initial_weights: str | None = None
    training_hash: str | None = None
    split_dependent_layers: list[str] = field(default_factory=list)
    balance_by: str | None = None
    output_device: int | None = None
    samples_per_second: float | None = None
    samples_per_second_quartiles: list[float] | None = None
    busy_share: list[float] | None = None
    step_times: list[dict[str, float]] | None = None
    peak_bytes: list[int] | None = None
    memory_source: str | None = None
    memory_budget_bytes: int | None = None
    largest_batch: int | None = None
    largest_batch_samples_per_second: float | None = None
    train_loss: float | None = None
    test_accuracy: float | None = None
    test_metrics: dict[str, float | None] = field(default_factory=dict)
    metrics: dict[str, float | None] = field(default_factory=dict)
    monitor: str | None = None
    monitor_mode: str | None = None
    ignored_keys: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    loss_curve: list[float | None] = field(default_factory=list)
    metric_curves: dict[str, list[list[float | None]]] = field(default_factory=dict)

    def masked(self) -> Self:
        """A copy without secrets, in the overrides or in the text that repeats them."""
        masking.remember(self.overrides)
        return replace(
            self,
            overrides=masking.mask_settings(self.overrides),
            error=self.error and masking.mask(self.error),
            notes=[masking.mask(note) for note in self.notes],
        )

    def write(self, folder: Path) -> None:
        """Replace the folder's result in one step, so that a killed job leaves a whole file."""
        content = asdict(self.masked())
        lines = (f"  {json.dumps(key)}: {json.dumps(_finite(value))}" for key, value in content.items())
        draft = folder / f"{FILE}.part"
        draft.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
        draft.replace(folder / FILE)

    @classmethod
    def read(cls, folder: Path) -> Self:
        file = folder / FILE
        try:
            content = _finite(json.loads(file.read_bytes()))
        except (OSError, ValueError) as error:
            raise ConfigurationError(f"{file} cannot be read: {error}. Run the job again.") from None
        found = content.get("format") if isinstance(content, dict) else None
        if found not in (1, 2, FORMAT):
            raise ConfigurationError(f"{file} has format {found!r}, not 1 to {FORMAT}. Run the job again.")
        if found == 1:  # format 1 kept only the values that the test logged
            content["metrics"] = content.get("test_metrics", {})
        content["format"] = FORMAT  # the fields that later formats added keep their defaults
        types = get_type_hints(cls)
        known: dict[str, Any] = {"strategy": None} | {key: value for key, value in content.items() if key in types}
        for key, value in known.items():
            if not _is_a(value, types[key]):
                raise ConfigurationError(f"In {file}, {key} cannot be {value!r:.60}. Run the job again.")
        return cls(**known).masked()  # A stored result may hold secrets.


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _is_a(value: Any, kind: Any) -> bool:
    origin = get_origin(kind)
    arguments = get_args(kind)
    if origin is UnionType:
        return any(_is_a(value, argument) for argument in arguments)
    if origin in (list, dict):
        items = value.values() if isinstance(value, dict) else value
        return isinstance(value, origin) and all(_is_a(item, arguments[-1]) for item in items)
    return isinstance(value, int | float if kind is float else kind)
