"""What is switched for the time in which an optimizer changes the weights."""

from lightning_lockstep.data.random_streams import RandomStreams
from lightning_lockstep.losses.step_loss import StepLosses
from lightning_lockstep.timing.clock import Activity, Part, StepClock


class UpdateScope:
    """Within it the time counts as the update's, the common random stream is in use and the recorder is paused.

    It is not a context manager, because the optimizers' hooks enter and leave it. An optimizer that wraps another
    enters it twice, and the first `leave` ends it.

    Attributes:
        count: How many times it has ended, which includes the steps of an optimizer that Lightning does not know.
    """

    def __init__(self, clock: StepClock, random: RandomStreams, losses: StepLosses) -> None:
        self.count = 0
        self._clock = clock
        self._random = random
        self._losses = losses
        self._activity_before: Activity | None = None
        self._was_on_own_stream = False
        self._was_recording = False

    def enter(self) -> None:
        before = self._clock.switch(Part.UPDATE)
        self._activity_before = self._activity_before or before
        self._was_on_own_stream |= self._random.is_own
        self._was_recording |= self._losses.recorder.pause()
        self._random.use(own=False)

    def leave(self) -> None:
        if self._activity_before is not None:
            self._clock.switch(self._activity_before)
            self._activity_before = None
            self.count += 1
        if self._was_on_own_stream:
            self._was_on_own_stream = False
            self._random.use(own=True)
        if self._was_recording:
            self._was_recording = False
            self._losses.recorder.listen()
