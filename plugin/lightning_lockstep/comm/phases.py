"""The points of a batch at which ranks can meet."""

from enum import StrEnum


class Phase(StrEnum):
    """Each value completes "waiting in ...", which is how messages show it."""

    LOAD = "fetching a batch"
    WAKE = "deciding whether to sit a batch out"
    FORWARD = "the step"
    TOTALS = "the end of training_step"
    MANUAL = "manual optimization"
    BACKWARD = "backward"
    UPDATE = "the optimizer step"
    BUFFERS = "syncing buffers"
    LOGS = "merging logged values"
    TRAINING_END = "the end of a training batch"
    EVALUATION_END = "the end of an evaluation batch"
    VOTE = "deciding whether to stop"
