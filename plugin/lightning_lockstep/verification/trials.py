"""Starting the fits in the pool's processes, and comparing a fit on the ranks with its twin in one process."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property, partial
from itertools import count
from pathlib import Path

from lightning_lockstep.launch.pool import Pool
from lightning_lockstep.verification import comparison, fits, logged, one_process
from lightning_lockstep.verification.callbacks import Inputs, RankReport
from lightning_lockstep.verification.comparison import Difference, Observations
from lightning_lockstep.verification.conditions import Conditions, LossTerm
from lightning_lockstep.verification.logged import Moment
from lightning_lockstep.verification.one_process import Variation


class Runner:
    """Runs one fit after another, each on new copies of the module and the data."""

    def __init__(self, pool: Pool[Inputs], folder: Path, size: int) -> None:
        self.size = size
        self._pool = pool
        self._files = (folder / f"fit_{number}.pt" for number in count())

    def trial(self, conditions: Conditions) -> "Trial":
        file = next(self._files)
        ranks = [partial(fits.fit_on_rank, conditions, rank, self.size, file) for rank in range(self.size)]
        return Trial(self, conditions, self._pool.run(ranks), file)

    def fit_alone(self, conditions: Conditions, reports: list[RankReport], variation: Variation) -> Observations:
        file = next(self._files)
        self._pool.run([partial(one_process.fit, conditions, reports, variation, file)])
        return comparison.load(file)

    def classify_terms(self, conditions: Conditions, reports: list[RankReport]) -> dict[LossTerm, str]:
        (kinds,) = self._pool.run([partial(one_process.classify_terms, conditions, reports)])
        return kinds


class Trial:
    """A fit on the ranks. The fits in one process on its samples are each run when they are first needed."""

    def __init__(self, runner: Runner, conditions: Conditions, reports: list[RankReport], file: Path) -> None:
        self.conditions = conditions
        self.reports = reports
        self.on_ranks = comparison.load(file)
        self._runner = runner
        self._file = file

    def vary(self, variation: Variation) -> Observations:
        """Fit in one process. Its own gradients are noted, and then it updates with the ranks'."""
        return self._runner.fit_alone(self.conditions, self.reports, replace(variation, gradients_from=self._file))

    @cached_property
    def reference(self) -> Observations:
        return self.vary(Variation())

    @cached_property
    def difference(self) -> Difference | None:
        """The first difference in a gradient, a learning rate, a weight or a buffer. Logged values do not count."""
        return self._difference_from_reference(self.on_ranks)

    @property
    def has_padded_batch(self) -> bool:
        return any(step.is_padded and step.is_ragged for step in self.reports[0].steps)

    def differing_logs(self, names: Collection[str]) -> dict[str, list[Moment]]:
        """Those of `names` whose values differ between the ranks and one process, with the moments at which they do."""
        return self._logs_that_differ_from_reference(self.on_ranks, names)

    def training_depends_on_seed(self) -> bool:
        return self._difference_from_reference(self._reseeded) is not None

    def logs_that_depend_on_seed(self, names: Collection[str]) -> set[str]:
        return set(self._logs_that_differ_from_reference(self._reseeded, names)) if names else set()

    def counts_at(self, moment: Moment) -> list[int]:
        """Each rank's number of samples that go into a value logged at `moment`."""
        return [sum(step.count for step in report.steps if moment.includes(step.moment)) for report in self.reports]

    @cached_property
    def _jittered(self) -> Observations:
        return self.vary(Variation(jitters=True))

    @cached_property
    def _reseeded(self) -> Observations:
        return self.vary(Variation(reseeds=True))

    def _difference_from_reference(self, found: Observations) -> Difference | None:
        # The jittered fit widens the tolerance, so it is run only if there is a difference without it.
        if comparison.first_difference(found, self.reference) is None:
            return None
        return comparison.first_difference(found, self.reference, self._jittered)

    def _logs_that_differ_from_reference(self, found: Observations, names: Collection[str]) -> dict[str, list[Moment]]:
        if logged.differences(found.logs, self.reference.logs).keys().isdisjoint(names):
            return {}
        differing = logged.differences(found.logs, self.reference.logs, self._jittered.logs)
        return {name: moments for name, moments in differing.items() if name in names}
