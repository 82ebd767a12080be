"""The ranks' outputs of a balanced batch, put back into the data's order."""

import numpy as np
import pytest
import torch

from lightning_lockstep.data.data_order import BatchOutputs, outputs_in_data_order
from lightning_lockstep.data.division import Division

LENGTHS = [2, 1, 5, 2, 3]
DIVISION = Division(np.array([2, 2, 0, 2, 0]), np.array(LENGTHS), [3, 0, 2])  # Rank 1 has no samples.
EVEN = Division(np.array([0, 1, 1, 0]), np.array([9, 6, 5, 3]), [2, 2])


def batch_of(make, division):
    own = [ids for rank in range(3) if (ids := division.places(rank).tolist())]
    return BatchOutputs(list(map(make, own)), list(map(len, own)), division)


def refuse(error):
    raise error


def regrouped(make):
    return outputs_in_data_order([batch_of(make, DIVISION)], refuse)[0]


def reason_to_leave(batch):
    told = []
    assert outputs_in_data_order([batch], told.append)[0] is batch.outputs
    (reason,) = told
    return str(reason)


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


def plain(value):
    return [plain(item) for item in value] if isinstance(value, list) else torch.as_tensor(value).tolist()


IN_DOUBT = {
    "two fields": lambda ids: [torch.tensor(ids), torch.tensor(ids) * 10],
    "a pair for each sample": lambda ids: [[i, i * 10] for i in ids],
    "two rows for each sample": lambda ids: torch.tensor(ids).repeat_interleave(2),
    "class counts": lambda ids: [torch.tensor(ids), torch.tensor(ids).remainder(4).bincount(minlength=4), 0],
}


@pytest.mark.parametrize("name", IN_DOUBT)
def test_what_equal_counts_cannot_decide_is_left_as_it_is(name):
    assert "to the samples or to the whole batch" in reason_to_leave(batch_of(IN_DOUBT[name], EVEN))


@pytest.mark.parametrize("is_balanced", [True, False])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("two fields", [[[0, 1], [0, 10]], [[2, 3], [20, 30]]]),
        ("a pair for each sample", [[[0, 0], [1, 10]], [[2, 20], [3, 30]]]),
        ("two rows for each sample", [[0, 0, 1, 1], [2, 2, 3, 3]]),
        ("class counts", [[[0, 1], [1, 0, 0, 1], 0], [[2, 3], [0, 1, 1, 0], 0]]),
    ],
)
def test_any_batch_with_other_counts_decides_for_all(name, expected, is_balanced):
    other = batch_of(IN_DOUBT[name], DIVISION)._replace(division=DIVISION if is_balanced else None)
    assert plain(outputs_in_data_order([batch_of(IN_DOUBT[name], EVEN), other], refuse)[0]) == expected


def test_a_tensor_as_long_as_the_count_has_rows_unless_another_batch_refutes_it():
    assert plain(outputs_in_data_order([batch_of(torch.tensor, EVEN)], refuse)[0]) == [[0, 1], [2, 3]]
    ranges = [batch_of(lambda ids: torch.tensor([ids[0], ids[-1]]), division) for division in (EVEN, DIVISION)]
    assert plain(outputs_in_data_order(ranges, refuse)[0]) == [[0, 3], [1, 2]]


def test_rows_that_go_with_nothing_are_left_as_they_are():
    assert "do not go with" in reason_to_leave(batch_of(lambda ids: torch.zeros(ids[0] + 1), DIVISION))


def test_dropped_samples_are_named_as_the_cause():
    batch = BatchOutputs([torch.tensor([2, 4]), torch.tensor([0, 3])], [2, 2], DIVISION)
    assert "the collate function dropped samples" in reason_to_leave(batch)
