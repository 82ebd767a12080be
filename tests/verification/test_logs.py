"""What `verify` makes of logged values, validation and ragged batches."""

import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_lockstep import LockstepStrategy, verify
from lightning_lockstep.verification import logged
from lightning_lockstep.verification.logged import Logs, Moment
from tests.verification import modules as m
from tests.verification.modules import loader

pytestmark = [pytest.mark.interpreters, pytest.mark.timeout(120)]


class Vast:
    """A data set that nobody could read to its end."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.tensor(index)


class Counts(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(100))


def words(verdict):
    return " ".join(str(verdict).split())


def causes_by_name(verdict):
    """The logged names that the verdict lists, each with the cause that it is given."""
    lines = [detail for detail in verdict.details if "The logged `" in detail]
    return {line.split("`")[1]: line.partition(" See ")[2].rstrip(".") or line.split(":")[0] for line in lines}


def test_each_logged_value_that_differs_is_named_with_its_own_cause():
    verdict = verify(m.LogsWrongly(), loader(35), val_dataloaders=loader(35))
    assert (verdict.ok, verdict.causes, verdict.unexplained) == (False, ["couples_samples", "random"], True), verdict
    assert causes_by_name(verdict) == {"median": "couples_samples", "noisy": "random", "scaled": "unexplained"}


def test_batch_norm_does_not_hide_a_hook_that_sees_one_rank():
    module = m.KeepsOutputs(gathers=False, middle=nn.Sequential(nn.BatchNorm1d(8), nn.Tanh(), nn.BatchNorm1d(8)))
    verdict = verify(module, loader(35), val_dataloaders=loader(35))
    assert (verdict.causes, verdict.unexplained) == (["batch_norm", "couples_samples"], False), verdict
    assert causes_by_name(verdict) == {"mean": "batch_norm", "median": "couples_samples"}


def test_values_that_tell_of_the_run_are_not_compared():
    verdict = verify(m.LogsTheRun(), loader(35), val_dataloaders=[loader(39), loader(5)], check_val_every_n_epoch=9)
    assert verdict.ok, verdict
    assert "3 steps and a validation (3 ragged batches)" in words(verdict)
    assert words(verdict).endswith("weights and samples: `rank`, `ranks`, `throughput`.")


def test_hooks_get_the_outputs_of_validation():
    verdict = verify(m.KeepsOutputs(gathers=True), loader(11), val_dataloaders=loader(39))
    assert verdict.ok and "validation" in words(verdict), verdict


def test_a_mistake_that_only_the_last_batch_shows_is_found_early():
    data = DataLoader(Vast(8 * 10**9 + 7), batch_size=4)
    verdict = verify(m.AssumesEqualSizes(), data, val_dataloaders=data)
    assert (verdict.causes, verdict.unexplained) == (["other_weights"], False), verdict
    assert "in training batch 3" in words(verdict) and "in validation batch 3" in words(verdict)


def test_no_batch_is_ragged_if_none_is_in_the_real_run():
    verdict = verify(m.Logs(), loader(79, drop_last=True), val_dataloaders=loader(79), limit_val_batches=0.9)
    assert verdict.ok and "3 steps and a validation, with" in words(verdict), verdict


def test_smaller_limits_hold():
    class OneBatch(m.Logs):
        def validation_step(self, ids, index):
            assert index == 0

    verdict = verify(OneBatch(), loader(79), val_dataloaders=loader(), max_steps=2, limit_val_batches=1)
    assert verdict.ok and "2 steps and a validation, with" in words(verdict), verdict


def test_a_stream_is_taken_to_end_in_a_ragged_batch():
    def stream():
        return DataLoader(Counts(), batch_size=4)

    verdict = verify(m.Logs(), stream(), val_dataloaders=stream(), strategy=LockstepStrategy(shard_iterables=True))
    assert verdict.ok and "2 ragged batches" in words(verdict), verdict


class AveragesInNumpy(m.Logs):
    def validation_step(self, ids, index):
        self.log("error", (self.errors(ids) + ids).numpy().mean())


def test_padding_is_pointed_out():
    verdict = verify(
        AveragesInNumpy(), loader(24), val_dataloaders=loader(39), strategy=LockstepStrategy(last_batch="pad")
    )
    assert (verdict.ok, verdict.causes, verdict.unexplained) == (False, [], True)
    assert "was padded" in words(verdict)


def logs(value):
    return Logs({} if value is None else {"x": {Moment("training", 0): value}})


@pytest.mark.parametrize(
    ("found", "expected", "jittered", "differs"),
    [
        (1.000001, 1.0, 1.0, False),
        (1.0001, 1.0, 1.0, True),
        (1.0001, 1.0, 1.00005, False),
        (1e-9, -1e-9, -1e-9, False),
        (math.nan, math.nan, math.nan, False),
        (math.inf, math.inf, math.inf, False),
        (math.nan, 1.0, 1.0, True),
        (2.0, 1.0, math.inf, True),
        (None, 0.0, 0.0, True),
    ],
)
def test_logged_values_may_differ_by_rounding_alone(found, expected, jittered, differs):
    assert bool(logged.differences(logs(found), logs(expected), logs(jittered))) == differs


@pytest.mark.parametrize(("whole", "kind"), [(2.0, None), (6.0, "summed_loss"), (3.0, "couples_samples")])
def test_a_value_is_told_from_the_ranks_parts(whole, kind):
    parts = [logs(1.0), logs(5.0), logs(9.0)]
    assert logged.kind_of("x", [Moment("training", 0)], logs(whole), parts, lambda moment: [3, 1, 0]) == kind
