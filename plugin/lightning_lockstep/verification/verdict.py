"""The result of `verify`, and its wording."""

import textwrap
from dataclasses import dataclass, field

# In the order in which they are reported.
ADVICE = {
    "summed_loss": "The loss is a sum over samples, and the ranks' gradients are averaged. Return the mean.",
    "batch_norm": "Batch normalisation takes its statistics from each rank's own samples. Pass sync_batchnorm=True, "
    "which covers torch's own layers, or use GroupNorm or LayerNorm.",
    "other_weights": "The loss is a mean over something other than samples, such as tokens or a mask. Return "
    '{"loss": loss, "weight": its divisor}, or pass LockstepStrategy(loss_weight=...). For terms with different '
    "divisors, or under manual optimization, compute it from lightning_lockstep.gather(...).",
    "couples_samples": "A sample's loss depends on the others in its batch, and a rank sees only its own. Compute it "
    "from lightning_lockstep.gather(...).",
    "random": "The step or the collate function draws random numbers, and the ranks' are not one process's. As with "
    "dropout, that is no fault. For equal results, draw them in the data set.",
}


@dataclass(frozen=True, repr=False)
class Verdict:
    """Whether N ranks computed what one process did. It is true if `ok`.

    Attributes:
        ok: They were compared, and agree to rounding.
        max_difference: The largest gap in a weight or buffer after the steps, or NaN if there was none to measure.
        causes: Why they differ, by the names in the printed result.
        unexplained: They differ in a way that `causes` does not account for.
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
