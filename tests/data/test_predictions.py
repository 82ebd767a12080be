"""Predictions from a DistributedSampler come back once each, in the data set's order."""

import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler

from lightning_lockstep.metrics.predictions import Prediction, compact, in_index_order, in_step_order


def ordered(predict, batch_size, shuffle=True, count=11, ranks=3):
    samplers = [DistributedSampler(range(count), ranks, rank, shuffle) for rank in range(ranks)]
    batches = [enumerate(BatchSampler(sampler, batch_size, False)) for sampler in samplers]
    everyone = [[Prediction(step, len(ids), compact(ids), predict(ids)) for step, ids in own] for own in batches]
    return in_index_order(in_step_order(everyone))


def test_indices_that_are_no_whole_numbers_are_ordered_too():
    predictions = [Prediction(0, len(keys), compact(keys), keys) for keys in (["a", "c"], ["b", "a"])]
    assert in_index_order(predictions) == [["a", "b"], ["c"]]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("batch_size", [1, 2, 3, 20])
def test_nested_predictions(batch_size, shuffle):
    def predict(ids):
        rows = torch.tensor(ids)
        return {"pair": (rows, rows.numpy() * 2), "names": [f"sample {i}" for i in ids], "wide": rows.repeat(2, 1).T}

    expected = [predict(ids) for ids in BatchSampler(range(11), min(batch_size, 4), False)]
    found = ordered(predict, batch_size, shuffle)
    assert [batch.pop("names") for batch in found] == [batch.pop("names") for batch in expected]
    torch.testing.assert_close(found, expected)


def test_single_samples_may_have_predictions_of_any_kind():
    assert [len(row) for row in ordered(lambda ids: torch.zeros(ids[0]), 1)] == list(range(11))


def test_batches_of_different_widths_are_joined_where_they_fit():
    found = ordered(lambda ids: torch.tensor(ids).repeat(1 + ids[0] // 6, 1).T, 2, shuffle=False, count=12)
    assert [batch[:, -1].tolist() for batch in found] == list(BatchSampler(range(12), 2, False))


def test_a_prediction_without_an_entry_for_each_sample_is_refused():
    with pytest.raises(TypeError, match="one entry a sample"):
        ordered(lambda ids: torch.zeros(7), 2)
