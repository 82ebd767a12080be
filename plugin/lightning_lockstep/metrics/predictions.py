"""Putting all ranks' predictions in the data set's order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_lockstep.data.rows import join_rows, take_rows


class Prediction(NamedTuple):
    step: int
    indices: Any
    value: Any


def in_step_order(everyone: Sequence[Sequence[Prediction]]) -> list[Prediction]:
    """Step by step, and within a step rank by rank: the order in which the batches were handed out."""
    return sorted((prediction for rank in everyone for prediction in rank), key=lambda prediction: prediction.step)


def in_index_order(predictions: Sequence[Prediction]) -> list[Any]:
    """For a DistributedSampler, which interleaves the ranks' samples and repeats some: each sample once, by index.

    Raises TypeError if the predictions do not have one entry a sample.
    """
    if not all(isinstance(prediction.indices, list) for prediction in predictions):
        raise TypeError("the loader does not batch by index")
    rows = {
        index: take_rows(prediction.value, len(prediction.indices), [row])
        for prediction in predictions
        for row, index in enumerate(prediction.indices)
    }
    order = sorted(rows)
    step = max((len(prediction.indices) for prediction in predictions), default=1)
    return [join_rows([rows[index] for index in order[start : start + step]]) for start in range(0, len(order), step)]
