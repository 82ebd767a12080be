"""Putting all ranks' predictions in the data set's order."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np

from lightning_lockstep.data.data_order import BatchOutputs, outputs_in_data_order
from lightning_lockstep.data.division import Division
from lightning_lockstep.data.row_readings import OrderError
from lightning_lockstep.data.rows import regroup_rows


class Prediction(NamedTuple):
    """What one rank's `predict_step` returned in one step, with the `indices` of its samples in the data set."""

    step: int
    samples: int
    indices: Any
    value: Any


def compact(indices: Any) -> Any:
    """A batch's list of whole numbers as an array, which is quicker to send and to join. Anything else is kept."""
    try:
        return array("q", indices) if isinstance(indices, list) else indices
    except (TypeError, OverflowError):
        return indices


def in_step_order(everyone: Sequence[Sequence[Prediction]]) -> list[Prediction]:
    """Step by step, and within a step rank by rank: the order in which the batches were handed out."""
    return sorted((prediction for rank in everyone for prediction in rank), key=lambda prediction: prediction.step)


def in_data_order(
    predictions: Sequence[Prediction], divisions: Mapping[int, Division], mention: Callable[[OrderError], None]
) -> list[Any]:
    """Undo `balance_by`: from predictions `in_step_order`, make those that unbalanced batches would have given.

    `divisions` are by step. `mention` is called for a step whose predictions cannot be reordered.
    """
    batches = []
    for step, group in groupby(predictions, lambda prediction: prediction.step):
        by_rank = list(group)
        outputs = [prediction.value for prediction in by_rank]
        counts = [prediction.samples for prediction in by_rank]
        batches.append(BatchOutputs(outputs, counts, divisions.get(step)))
    return list(chain.from_iterable(outputs_in_data_order(batches, mention)))


def in_index_order(predictions: Sequence[Prediction]) -> list[Any]:
    """For a DistributedSampler, which interleaves the ranks' samples and repeats some: each sample once, by index.

    Raises TypeError if the predictions do not have one entry a sample.
    """
    if not all(isinstance(prediction.indices, list | array) for prediction in predictions):
        raise TypeError("the loader does not batch by index")
    if not predictions:
        return []
    rows = [len(prediction.indices) for prediction in predictions]
    positions = _positions_by_index(np.concatenate([prediction.indices for prediction in predictions]))
    step = max(rows)
    if set(rows) == {1}:  # Then a prediction may be of any kind.
        return [predictions[position].value for position in positions]
    groups = [positions[start : start + step] for start in range(0, len(positions), step)]
    return regroup_rows([prediction.value for prediction in predictions], rows, groups)


def _positions_by_index(indices: np.ndarray) -> np.ndarray:
    """One position for each distinct index, in the indices' order."""
    if indices.ndim > 1 or indices.dtype.kind != "i" or not 0 <= indices.min() <= indices.max() < len(indices):
        return np.unique(indices, return_index=True, axis=0 if indices.ndim > 1 else None)[1]
    # Indices this dense can be put in their places directly, which is much quicker than sorting them.
    positions = np.full(len(indices), -1)
    positions[indices] = np.arange(len(indices))
    return positions[positions >= 0]
