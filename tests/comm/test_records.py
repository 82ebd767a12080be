"""Records that the ranks add up."""

from typing import NamedTuple

import numpy as np
import pytest

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.comm.records import MOST_NUMBERS, Field, RecordChannel, from_float32, to_float32
from tests.ranks import run_ranks, try_ranks
from tests.toys import TRANSPORTS, collectives_so_far, rank
from tests.worlds import open_world_from_env


class Header(NamedTuple):
    ranks: float = 1
    numbers: float = 0


def channel(transport):
    return RecordChannel(Agreement.of(open_world_from_env(), transport), "test")


def totals(parts):
    return {name: sum(np.asarray(part.value) for part in found).tolist() for name, found in parts.items()}


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("size", [2, 3])
def test_fields_are_matched_by_name_whichever_ranks_give_them(transport, size):
    def work():
        records, results = channel(transport), []
        fields = {
            Field(f"only {rank()}", 1): [7],
            Field("all", 2): [1, rank()],
            Field("each", 1, per_rank=True): [rank()],
        }
        for given in (fields, fields, {} if rank() else fields):
            header, parts = records.exchange(Phase.VOTE, Header(numbers=rank()), given)
            results.append((header, totals(parts), [(part.rank, part.value[0]) for part in parts["each"]]))
        return results

    total = sum(range(size))
    everyone = {"all": [size, total], "each": [total]} | {f"only {r}": [7] for r in range(size)}
    first_alone = (Header(size, total), {"all": [1, 0], "each": [0], "only 0": [7]}, [(0, 0)])
    expected = [(Header(size, total), everyone, [(r, r) for r in range(size)])] * 2 + [first_alone]
    assert run_ranks(work, size) == [expected] * size


def test_only_a_new_field_or_an_object_costs_a_second_round_and_the_size_is_the_same_for_any_ranks():
    def work():
        records, costs = channel("distributed"), []
        long, vast = {Field("long", 1000): np.ones(1000)}, {Field("vast", MOST_NUMBERS): np.ones(MOST_NUMBERS)}
        for fields in ({}, long, long, {Field("text", None): "a"} if rank() else {}, long, vast, vast):
            before = collectives_so_far()
            records.exchange(Phase.VOTE, Header(), fields)
            costs.append(collectives_so_far() - before)
        return costs[1:], records.size

    assert run_ranks(work, 2)[0] == run_ranks(work, 4)[3] == ([2, 1, 2, 1, 3, 3], 1012)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_ranks_in_different_phases_are_told_so(transport):
    for outcome in try_ranks(lambda: channel(transport).exchange((Phase.VOTE, Phase.LOGS)[rank()], Header(), {})):
        assert all(word in outcome.error for word in ("PartedWaysError", Phase.VOTE, Phase.LOGS))


@pytest.mark.parametrize("size", [3, 7, 512])
def test_a_value_that_all_ranks_give_comes_back_from_float32_as_it_was(size):
    values = np.float32([599_999, 1e-3, -0.1, 0, np.inf, -np.inf, np.nan, 3e-30])
    total = np.zeros(2 * len(values), np.float32)
    for _ in range(size):
        total += to_float32(np.float64(values) * 23)
    np.testing.assert_array_equal(np.float32(from_float32(total) / (23 * size)), values)
