"""The ranks' outputs of a balanced batch, put back into the data's order."""

import numpy as np
import pytest
import torch

from lightning_lockstep.data.data_order import OrderError, outputs_in_data_order
from lightning_lockstep.data.division import Division

LENGTHS = [2, 1, 5, 2, 3]
DIVISION = Division(np.array([2, 2, 0, 2, 0]), np.array(LENGTHS))  # Rank 1 has no samples.
OWN = [[2, 4], [0, 1, 3]]


def regrouped(make):
    return outputs_in_data_order(DIVISION, [make(ids) for ids in OWN], [3, 0, 2])


def test_rows_and_items_are_regrouped_as_without_balancing():
    def make(ids):
        return {"ids": torch.tensor(ids), "pair": (np.array(ids), [str(i) for i in ids]), "split": "test"}

    for found, ids in zip(regrouped(make), [[0, 1, 2], [3, 4]], strict=True):
        assert (found["ids"].tolist(), found["pair"][0].tolist()) == (ids, ids)
        assert (found["pair"][1], found["split"]) == ([str(i) for i in ids], "test")


@pytest.mark.parametrize("widths", [LENGTHS, [3] * 5])
def test_a_sample_may_have_as_many_rows_as_its_length_or_as_every_other(widths):
    def make(ids):
        return torch.tensor([i for i in ids for _ in range(widths[i])])

    assert [each.tolist() for each in regrouped(make)] == [make([0, 1, 2]).tolist(), make([3, 4]).tolist()]


def test_rows_of_different_widths_come_in_runs_and_are_never_padded():
    def make(ids):
        return torch.tensor(ids)[:, None].expand(-1, max(LENGTHS[i] for i in ids))

    assert [each.tolist() for each in regrouped(make)] == [[[0, 0], [1, 1]], [[2] * 5], [[3, 3]], [[4] * 5]]


def test_a_value_of_a_whole_batch_stays_with_as_many_samples():
    found = regrouped(lambda ids: (torch.tensor(ids), len(ids)))
    assert [(ids.tolist(), count) for ids, count in found] == [([0, 1], 2), ([2, 3, 4], 3)]
    assert regrouped(sum) == [6, 4]


def test_two_fields_are_not_taken_for_two_samples():
    division = Division(np.array([0, 1, 1, 0]), np.ones(4))
    outputs = [[torch.tensor(ids), torch.tensor(ids) * 10] for ids in ([0, 3], [1, 2])]
    found = outputs_in_data_order(division, outputs, [4])
    assert [field.tolist() for field in found[0]] == [[0, 1, 2, 3], [0, 10, 20, 30]]


def test_rows_that_go_with_nothing_are_refused():
    with pytest.raises(OrderError, match="do not go with"):
        regrouped(lambda ids: torch.zeros(ids[0] + 1))
