"""Step times under Fabric. The ranks post them, since a loop that may be left anywhere has no place to exchange."""

from lightning_lockstep.comm.board import Board
from lightning_lockstep.engine.step import Engine
from lightning_lockstep.timing.step_times import StepTimes, pool


class PostedTimes:
    """All ranks make one together, and `post` at the same points. Any rank may `read`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._agreement = engine.agreement
        self._board = Board(engine.agreement)
        self._posts = 0
        self._posts_read = 0
        self._times = StepTimes()

    def post(self) -> None:
        self._posts += 1
        self._board.post(f"{self._posts}/{self._agreement.rank}", self._engine.clock.tally())
        self._board.remove(f"{self._posts - 2}/{self._agreement.rank}")  # A slower rank may still read the last one.

    def read(self) -> StepTimes:
        """The times as of this rank's latest post. It waits for the other ranks' as long as those may still come."""
        world = self._agreement.world
        keys = [f"{self._posts}/{rank}" for rank in range(self._agreement.size)]
        if self._posts_read < self._posts and not world.failed and (not world.closed or self._board.has(keys)):
            self._times = pool([self._board.take(key, "step_times") for key in keys])
            self._posts_read = self._posts
        return self._times
