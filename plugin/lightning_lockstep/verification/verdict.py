"""The result of `verify`, and its wording."""

import textwrap
from dataclasses import dataclass, field

# In the order in which they are reported.
ADVICE = {
    "summed_loss": "A sum over samples is taken where Lockstep cannot follow it, as in TorchScript or a fused kernel, "
    "so the ranks' sums are averaged. Have that code return a value for each sample, and add them up outside it.",
    "batch_norm": "Batch normalisation takes its statistics from each rank's own samples. Pass sync_batchnorm=True, "
    "which covers torch's own layers, or use GroupNorm or LayerNorm.",
    "other_weights": "The loss is a mean over something other than samples, such as tokens, and Lockstep cannot see "
    'its divisor or was given a wrong "weight". Take the mean with torch\'s own functions, or return {"loss": loss, '
    '"weight": its divisor}.',
    "couples_samples": "The loss or a logged value relates samples to each other, and a rank sees only its own. "
    "Compute it from lightning_lockstep.gather(...). For a value of the whole epoch, you can also log a Metric.",
    "random": "The step or the collate function draws random numbers, and the ranks' are not one process's. As with "
    "dropout, that is no fault. For equal results, draw them in the data set.",
}
PADDED = (
    "A ragged batch was padded with repeated samples, for last_batch='pad' or for the module's own collectives, so it "
    "is not one process's batch. Use lightning_lockstep.gather(...), or pass drop_last=True to the loader."
)


@dataclass(frozen=True, repr=False)
class Verdict:
    """The result of `verify`. It is true if `ok` is, and printing it shows each cause with its fix.

    Attributes:
        ok: Whether the ranks and one process were compared and agree to rounding, also in what they logged.
        max_difference: The largest gap in a weight or buffer after the steps, or NaN if there was none to measure.
        causes: Why they differ: `summed_loss`, `batch_norm`, `other_weights`, `couples_samples` or `random`.
        unexplained: Whether they also differ in a way that `causes` does not account for.
    """

    ok: bool
    max_difference: float
    summary: str
    causes: list[str] = field(default_factory=list)
    unexplained: bool = False
    details: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = [textwrap.fill(f"- {detail}", 110, subsequent_indent="  ") for detail in self.details]
        return "\n".join([textwrap.fill(self.summary, 110), *lines])


def not_compared(reason: str) -> Verdict:
    return Verdict(False, float("nan"), f"Not verified: {reason}")
