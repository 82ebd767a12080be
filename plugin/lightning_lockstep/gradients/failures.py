"""Errors in backward that the user's code catches.

A rank's samples cannot be left out by then: they are in the loss's totals, and some of its gradients may be in the
sums. So the ranks go on only if all have failed at the same point. Otherwise they part ways, and name the error.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.gradients.reducer import Reducer


class BackwardFailures:
    def __init__(self, agreement: Agreement, reducer: Reducer) -> None:
        self._agreement = agreement
        self._reducer = reducer
        self._has_failed = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Wrap the user's part of a backward.

        An error is noted and raised on at once. The ranks compare errors only in `settle`, since it is not yet known
        whether the user's code will catch this one.
        """
        try:
            yield
        except Exception as error:
            self._has_failed = True
            self._agreement.world.explain_parting_by(
                "A backward that has failed cannot be left out on some ranks only. Catch errors before backward, "
                f"where a rank may still return early.\nRank {self._agreement.rank} went on after its backward had "
                f"raised {type(error).__name__}: {error}"
            )
            raise

    def settle(self) -> None:
        """Call this before each exchange of the step. After an error it returns only if all ranks have had one."""
        if self._has_failed:
            self._has_failed = False
            self._agreement.exchange(f"giving up a backward that has sent {len(self._reducer.in_flight)} bucket(s)")
            self._reducer.abandon()
            self._agreement.world.explain_parting_by(None)
