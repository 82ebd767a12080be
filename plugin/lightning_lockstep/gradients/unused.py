"""Naming the parameters that got no gradient."""

from collections.abc import Sequence

from lightning_lockstep.errors import LockstepError
from lightning_lockstep.job.notices import warn

_NAMES_SHOWN = 20


class UnusedParameters:
    """Trainable parameters that no rank had a gradient for in some step.

    Under manual optimization a step has several backwards, each for part of the model, so the verdict waits for
    `end_step`. Every rank sees the same flags, so all raise together.
    """

    def __init__(self, mode: str, rank: int) -> None:
        self.names: list[str] = []
        self._mode = mode
        self._rank = rank
        self._notes: list[tuple[bytes, bytes]] = []  # for each round of this step, what was trainable and what was used
        self._all_names: Sequence[str] = ()
        self._step = 0
        self._settled: list[tuple[bytes, bytes]] = []  # A step with the same notes can show nothing new.

    def note(self, names: Sequence[str], trainable: bytes, used: bytes | bytearray, step: int) -> None:
        if any(used):
            self._notes.append((trainable, bytes(used)))
            self._all_names = names
            self._step = step

    def end_step(self) -> None:
        notes = self._notes
        self._notes = []
        if not notes or notes == self._settled:
            return
        self._settled = notes
        unused = {index for trainable, _ in notes for index, flag in enumerate(trainable) if flag}
        unused -= {index for _, used in notes for index, flag in enumerate(used) if flag}
        known = set(self.names)
        new = [name for index in sorted(unused) if (name := self._all_names[index]) not in known]
        if not new:
            return
        self.names.extend(new)
        shown = ", ".join(new[:_NAMES_SHOWN]) + (", ..." if len(new) > _NAMES_SHOWN else "")
        finding = f"No rank had a gradient for {len(new)} trainable parameter(s) in step {self._step}: {shown}."
        if self._mode == "raise":
            raise LockstepError(f"{finding} Use or freeze them, or pass unused_parameters='report'.")
        if self._mode == "report":
            warn(
                self._rank,
                f"{finding} They are left as one process would leave them. `strategy.unused_parameter_names` lists "
                "all such parameters, and unused_parameters='ignore' silences this.",
            )
