"""The experiments, in order. A cause is looked for only while the ranks really differ from one process.

To see past one cause to the next, the fits are repeated with that cause switched off. BatchNorm's statistics are
frozen, torch's random numbers are replaced by constants, and terms of the loss are detached. Random numbers from NumPy,
Python, `randperm` and `multinomial` cannot be replaced, and so they hide any causes in the loss.

A module that matches takes 2 short fits, or 4 if it logs a value such as a time. One that differs takes 8 to about 30.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lightning_lockstep.errors import LockstepError, NonFiniteGradientError, PartedWaysError, ReplicaMismatchError
from lightning_lockstep.verification import comparison, logged
from lightning_lockstep.verification.callbacks import TRAINING, VALIDATION, RankReport
from lightning_lockstep.verification.comparison import Difference
from lightning_lockstep.verification.conditions import Conditions, LossTerm
from lightning_lockstep.verification.logged import Moment
from lightning_lockstep.verification.one_process import Variation
from lightning_lockstep.verification.trials import Runner, Trial
from lightning_lockstep.verification.verdict import ADVICE, PADDED, Verdict, not_compared


class Diagnosis:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._causes: dict[str, list[LossTerm]] = {}
        self._remarks: list[str] = []
        self._unexplained: Difference | None = None  # the difference in training that no cause accounts for
        self._causes_of_logs: dict[str, list[str]] = {}

    def run(self) -> Verdict:
        size = self._runner.size
        try:
            trial = self._runner.trial(Conditions())
        except NonFiniteGradientError as error:
            return not_compared(f"NaN or infinity stopped the ranks. {error}")
        except (ReplicaMismatchError, PartedWaysError) as error:
            summary = f"Not ok: the {size} ranks stopped, so they cannot be compared with one process."
            return Verdict(False, float("nan"), summary, [], True, [f"unexplained: {error}"])
        if reason := _why_not_shared(trial.reports):
            return not_compared(reason)
        for observed, where in ((trial.on_ranks, "on the ranks"), (trial.reference, "in one process")):
            if found := comparison.not_finite(observed):
                return not_compared(f"{found} holds NaN or infinity {where}.")
        steps = max(trial.on_ranks.steps, default=len(trial.reports[0].steps_of(TRAINING)))
        span = f"{steps} step{'s' * (steps > 1)}"
        if trial.difference is None and not comparison.has_trained(trial.on_ranks):
            return not_compared(f"no gradient moved a weight in {span}. After a warm-up, pass more `steps`.")

        logs = trial.differing_logs(self._comparable_logs(trial))
        if trial.difference is not None:
            plain = self._runner.fit_alone(trial.conditions, trial.reports, Variation())
            gap = comparison.max_difference(trial.on_ranks, plain)
            summary = f"Not ok: {size} ranks differ from one process, after {span} by up to {gap:.2g} in a weight."
            return self._explained(trial, logs, gap, summary)
        gap = comparison.max_difference(trial.on_ranks, trial.reference)
        if logs:
            summary = f"Not ok: {size} ranks train as one process does in {span}, but log other values."
            return self._explained(trial, logs, gap, summary)
        summary = f"ok: {size} ranks match one process in {span}{_what_else(trial.reports[0])}, with dropout off."
        return Verdict(True, gap, summary, details=self._remarks)

    def _comparable_logs(self, trial: Trial) -> set[str]:
        """The logged names that differ, except those that describe the run itself and not the model or the data.

        Such a value either stays the same with other weights and samples, as the world size does, or changes between
        two identical fits, as a time does.
        """
        alone = trial.reference.logs
        differing = set(logged.differences(trial.on_ranks.logs, alone))
        names = set(differing)
        if names:
            # A module may refuse the changed inputs, and then the values cannot be excused in this way.
            with suppress(LockstepError):
                names &= logged.differences(trial.vary(Variation(changes_inputs=True)).logs, alone).keys()
        if names:
            # This fit comes last, so that it also shows whatever has grown in the meantime, such as peak memory.
            names -= logged.differences(trial.vary(Variation()).logs, alone).keys()
        if left_out := sorted(differing - names):
            listed = ", ".join(f"`{name}`" for name in left_out)
            self._remarks.append(f"Not compared, since they do not follow from the weights and samples: {listed}.")
        return names

    def _explained(self, trial: Trial, logs: dict[str, list[Moment]], gap: float, summary: str) -> Verdict:
        self._unexplained = trial.difference
        self._causes_of_logs = {name: [] for name in logs}
        try:
            self._find_causes(trial)
        except LockstepError as error:
            self._remarks.append(f"The search for causes ended early: {str(error).splitlines()[0]}")

        causes = [cause for cause in ADVICE if cause in self._causes]
        details = [f"{cause}: {ADVICE[cause]}{_places(self._causes[cause])}" for cause in causes]
        if self._unexplained is not None:
            details.append(f"unexplained: They differ first in {self._unexplained.words}.")
        for name, its_causes in self._causes_of_logs.items():
            words = logged.describe(name, logs[name][0], trial.on_ranks.logs, trial.reference.logs)
            details.append(f"{words} See {' and '.join(its_causes)}." if its_causes else f"unexplained: {words}")
        details += self._remarks
        if trial.has_padded_batch:
            details.append(PADDED)
        is_unexplained = self._unexplained is not None or not all(self._causes_of_logs.values())
        if is_unexplained:
            details += [f"The ranks warned: {warning}" for warning in trial.reports[0].warnings]
        return Verdict(False, gap, summary, causes, is_unexplained, details)

    def _find_causes(self, trial: Trial) -> None:
        """Look for random numbers and BatchNorm first. Then switch both off, and look in the loss and the logs."""
        names = set(self._causes_of_logs)
        random_logs = trial.logs_that_depend_on_seed(names)
        is_random = bool(random_logs) or (trial.difference is not None and trial.training_depends_on_seed())
        if is_random:
            self._causes["random"] = []
        inputs = [report.batch_norm_inputs for report in trial.reports]
        if any(own != inputs[0] for own in inputs):
            self._causes["batch_norm"] = []
        # A synced layer is frozen as well, since it would couple the samples of a batch that is run in parts.
        conditions = Conditions(replaces_draws=is_random, freezes_batch_norm=True)

        if self._causes:
            trial = self._runner.trial(conditions)
            names = set(trial.differing_logs(names))
            still_random = trial.logs_that_depend_on_seed(names & random_logs)
            hides_loss = is_random and trial.difference is not None and trial.training_depends_on_seed()
            if still_random or hides_loss:
                self._remarks.append("These draws cannot be held still, so they may hide other causes.")
            self._unexplained = None if hides_loss else trial.difference
            names -= still_random
            for name in self._causes_of_logs.keys() - names:
                self._causes_of_logs[name] = ["random"] if name in random_logs else list(self._causes)

        loss_causes = self._find_causes_in_loss(trial, conditions) if self._unexplained is not None else []
        # The repeated samples of a padded batch change every kind of logged value, so the kind cannot be told.
        if names and not trial.has_padded_batch:
            self._find_causes_in_logs(trial, names, loss_causes)

    def _find_causes_in_loss(self, trial: Trial, conditions: Conditions) -> list[str]:
        kinds = self._runner.classify_terms(conditions, trial.reports)
        suspects = {kind: {term for term in kinds if kinds[term] == kind} for kind in kinds.values() if kind}
        if not suspects:
            return []

        def without(terms: set[LossTerm]) -> Difference | None:
            return self._runner.trial(replace(conditions, detached_terms=frozenset(terms))).difference

        # Lockstep makes most suspect terms exact, and the module may correct others. So a kind counts as a cause only
        # if the gradients differ while all other terms are detached.
        rest = without({term for term in kinds if kinds[term]})
        if _in_gradient(rest) and _in_gradient(without(set(kinds))):
            return []  # The gradients differ even with all terms detached, so the cause is not in the loss.
        for kind, terms in suspects.items():
            if (len(suspects) == 1 and rest is None) or _in_gradient(without(set(kinds) - terms)):
                self._causes[kind] = sorted(terms)
                self._unexplained = rest
        return [cause for cause in ADVICE if cause in suspects and cause in self._causes]

    def _find_causes_in_logs(self, trial: Trial, names: set[str], loss_causes: list[str]) -> None:
        """Fit on each rank's samples alone, and see how those values make up the value for all samples."""
        parts = [trial.vary(Variation(only_rank=rank)).logs for rank in range(self._runner.size)]
        for name, moments in trial.differing_logs(names).items():
            kind = logged.kind_of(name, moments, trial.reference.logs, parts, trial.counts_at)
            # A logged loss looks coupled if it has terms of several kinds, and a wrong "weight" is applied to it too.
            may_be_the_loss = kind == "couples_samples" or (kind is None and "other_weights" in loss_causes)
            if may_be_the_loss and loss_causes and kind not in loss_causes:
                self._causes_of_logs[name] = loss_causes
            elif kind is not None:
                self._causes_of_logs[name] = [kind]
                self._causes.setdefault(kind, [])


def _what_else(report: RankReport) -> str:
    """Words for what was compared besides the training steps."""
    validation = " and a validation" if report.steps_of(VALIDATION) else ""
    ragged = sum(step.is_ragged for step in report.steps)
    return f"{validation} ({ragged} ragged batch{'es' * (ragged > 1)})" if ragged else validation


def _why_not_shared(reports: list[RankReport]) -> str | None:
    """Say why the ranks did not divide the samples, if so. Agreeing with one process would then prove nothing."""
    if not reports[0].steps_of(TRAINING):
        return "no step ran. Check that the loader has batches, and the Trainer's limits."
    steps = [
        [step.parts for step in ranks if step.count]
        for ranks in zip(*(report.steps_of(TRAINING) for report in reports), strict=True)
    ]
    shared = [ranks for ranks in steps if len(ranks) > 1]  # the steps in which several ranks had samples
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
