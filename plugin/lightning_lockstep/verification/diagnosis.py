"""The experiments, in order. A cause is looked for only while the ranks really differ from one process.

To see past one cause to the next, the fits are repeated with batch statistics frozen, torch's draws held constant, and
the other terms' gradients set to zero. That makes 2 short fits for a sound module, and 8 to about 30 for another. Draws
from NumPy or Python, `randperm` and `multinomial` cannot be held, and then hide causes in the loss.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path

from lightning_lockstep.errors import LockstepError, NonFiniteGradientError, PartedWaysError, ReplicaMismatchError
from lightning_lockstep.launch.pool import Pool
from lightning_lockstep.verification import comparison, fits, one_process
from lightning_lockstep.verification.callbacks import Inputs, RankReport
from lightning_lockstep.verification.comparison import Difference, Observations
from lightning_lockstep.verification.conditions import Conditions, LossTerm
from lightning_lockstep.verification.one_process import Variation
from lightning_lockstep.verification.verdict import ADVICE, Verdict, not_compared


@dataclass
class Trial:
    """A fit on the ranks, and the same in one process. `difference` is None if they agree."""

    conditions: Conditions
    reports: list[RankReport]
    file: Path
    on_ranks: Observations
    alone: Observations
    jittered: Observations | None = None
    difference: Difference | None = None


class Diagnosis:
    def __init__(self, pool: Pool[Inputs], folder: Path, size: int) -> None:
        self._pool, self._size = pool, size
        self._files = (folder / f"fit_{number}.pt" for number in count())
        self._causes: dict[str, list[LossTerm]] = {}
        self._remarks: list[str] = []

    def run(self) -> Verdict:
        try:
            reports, file = self._on_ranks(Conditions())
        except NonFiniteGradientError as error:
            return not_compared(f"NaN or infinity stopped the ranks. {error}")
        except (ReplicaMismatchError, PartedWaysError) as error:
            summary = f"Not ok: the {self._size} ranks stopped, so they cannot be compared with one process."
            return Verdict(False, float("nan"), summary, [], True, [f"unexplained: {error}"])
        if reason := _why_not_shared(reports):
            return not_compared(reason)
        trial = self._compare(Conditions(), reports, file)
        for observed, where in ((trial.on_ranks, "on the ranks"), (trial.alone, "in one process")):
            if found := comparison.not_finite(observed):
                return not_compared(f"{found} holds NaN or infinity {where}.")
        steps = max(trial.on_ranks.steps, default=len(reports[0].steps))
        span = f"{steps} step{'s' * (steps > 1)}"
        if trial.difference is None:
            if not comparison.has_trained(trial.on_ranks):
                return not_compared(f"no gradient moved a weight in {span}. After a warm-up, pass more `steps`.")
            gap = comparison.max_difference(trial.on_ranks, trial.alone)
            return Verdict(True, gap, f"ok: {self._size} ranks match one process in {span}, with dropout off.")

        gap = comparison.max_difference(trial.on_ranks, self._alone(trial.conditions, reports, Variation()))
        try:
            rest = self._explain(trial)
        except LockstepError as error:
            rest = trial.difference
            self._remarks.append(f"The search for causes ended early: {str(error).splitlines()[0]}")
        causes = [cause for cause in ADVICE if cause in self._causes]
        details = [f"{cause}: {ADVICE[cause]}{_places(self._causes[cause])}" for cause in causes] + self._remarks
        if rest is not None:
            details.append(f"unexplained: They differ first in {rest.words}.")
            details += [f"The ranks warned: {warning}" for warning in reports[0].warnings]
        summary = f"Not ok: {self._size} ranks differ from one process, after {span} by up to {gap:.2g} in a weight."
        return Verdict(False, gap, summary, causes, rest is not None, details)

    def _explain(self, trial: Trial) -> Difference | None:
        """Take one cause away after another. Returns what then still differs."""
        conditions, inputs = trial.conditions, [report.batch_norm_inputs for report in trial.reports]
        if self._depends_on_seed(trial):
            self._causes["random"], conditions = [], replace(conditions, replaces_draws=True)
        if any(own != inputs[0] for own in inputs):
            self._causes["batch_norm"] = []
        # A synced layer is frozen as well, since it would couple the samples of a batch that is run in parts.
        conditions = replace(conditions, freezes_batch_norm=True)
        if self._causes:
            trial = self._trial(conditions)
            if trial.difference is None:
                return None
            if conditions.replaces_draws and self._depends_on_seed(trial):
                self._remarks.append("These draws cannot be held still, so they may hide other causes.")
                return None

        (kinds,) = self._pool.run([partial(one_process.classify_terms, conditions, trial.reports)])
        suspects = {kind: {term for term in kinds if kinds[term] == kind} for kind in kinds.values() if kind}
        if not suspects:
            return trial.difference
        # Lockstep or the module may already correct a suspect term. So a kind counts as a cause only if the gradients
        # differ while all other terms are detached.
        detach = partial(self._with_detached, conditions)
        rest = detach({term for term in kinds if kinds[term]})
        if _in_gradient(rest) and _in_gradient(detach(set(kinds))):
            return trial.difference  # it is not in the loss, so every term would seem to cause it
        for kind, terms in suspects.items():
            if (len(suspects) == 1 and rest is None) or _in_gradient(detach(set(kinds) - terms)):
                self._causes[kind] = sorted(terms)
        return rest if suspects.keys() & self._causes else trial.difference

    def _with_detached(self, conditions: Conditions, terms: set[LossTerm]) -> Difference | None:
        return self._trial(replace(conditions, detached_terms=frozenset(terms))).difference

    def _depends_on_seed(self, trial: Trial) -> bool:
        reseeded = self._alone(trial.conditions, trial.reports, Variation(trial.file, reseeds=True))
        return comparison.first_difference(reseeded, trial.alone, trial.jittered) is not None

    def _trial(self, conditions: Conditions) -> Trial:
        return self._compare(conditions, *self._on_ranks(conditions))

    def _compare(self, conditions: Conditions, reports: list[RankReport], file: Path) -> Trial:
        alone = self._alone(conditions, reports, Variation(file))
        trial = Trial(conditions, reports, file, comparison.load(file), alone)
        if comparison.first_difference(trial.on_ranks, alone) is not None:
            trial.jittered = self._alone(conditions, reports, Variation(file, jitters=True))
            trial.difference = comparison.first_difference(trial.on_ranks, alone, trial.jittered)
        return trial

    def _on_ranks(self, conditions: Conditions) -> tuple[list[RankReport], Path]:
        file, size = next(self._files), self._size
        return self._pool.run([partial(fits.fit_on_rank, conditions, rank, size, file) for rank in range(size)]), file

    def _alone(self, conditions: Conditions, reports: list[RankReport], variation: Variation) -> Observations:
        file = next(self._files)
        self._pool.run([partial(one_process.fit, conditions, reports, variation, file)])
        return comparison.load(file)


def _why_not_shared(reports: list[RankReport]) -> str | None:
    """Say why the ranks did not divide the samples, if so. Agreeing with one process would then prove nothing."""
    if not reports[0].steps:
        return "no step ran. Check that the loader has batches, and the Trainer's limits."
    steps = [
        [step.parts for step in ranks if any(step.parts)]
        for ranks in zip(*(report.steps for report in reports), strict=True)
    ]
    shared = [ranks for ranks in steps if len(ranks) > 1]
    if not shared:
        return "no step had samples on more than one rank. Give it more data."
    for loader in range(len(shared[0][0])):
        contents = [
            [part and (part.batch, repr(part.indices)) for part in (own[loader] for own in ranks)] for ranks in shared
        ]
        if all(len(set(step)) == 1 and step[0] for step in contents):
            return (
                "all ranks got the same batches, so each sample would count once for each rank. Shard the data by "
                "rank, or for a stream pass strategy=LockstepStrategy(shard_iterables=True)."
            )
    return None


def _in_gradient(difference: Difference | None) -> bool:
    return difference is not None and difference.is_in_gradient


def _places(terms: list[LossTerm]) -> str:
    places = dict.fromkeys(f"line {site[0][1]}{_of_file(site[0][0])}" for site, _ in terms if site)
    return f" See {', '.join(places)}." if places else ""


def _of_file(name: str) -> str:
    return f" of {Path(name).name}" if Path(name).is_file() else " of its cell"
