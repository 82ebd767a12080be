"""A job trains at the global batch that was asked for, or is refused."""

import pytest
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.experiments.global_batch import batch_size_for_data
from lightning_lockstep.experiments.job import Job
from tests.experiments.jobs import OWN_MODEL, configure, run
from tests.experiments.own import Points
from tests.ranks import run_ranks


class Divides(Points):
    def train_dataloader(self):
        return DataLoader(self.points, self.batch_size // self.trainer.world_size)


class DividesByDevices(Points):
    def train_dataloader(self):
        size = self.batch_size // self.trainer.num_devices
        return DataLoader(self.points, batch_sampler=BatchSampler(SequentialSampler(self.points), size, False))


class ListsItsBatches(Points):
    def train_dataloader(self):
        size = self.batch_size // self.trainer.num_devices
        return DataLoader(self.points, batch_sampler=[list(range(start, start + size)) for start in (0, 1, 2)])


class ShardsItself(Points):
    def train_dataloader(self):
        return DataLoader(self.points, self.batch_size, sampler=DistributedSampler(self.points))


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class Streams(Points):
    def train_dataloader(self):
        return DataLoader(Stream(list(self.points)[self.trainer.global_rank :: 2]), self.batch_size)


class Caps(Points):
    def train_dataloader(self):
        return DataLoader(self.points, min(self.batch_size, len(self.points)))


class Fixed(Points):
    def __init__(self):
        super().__init__(batch_size=3)


def outcome(folder, data, overrides):
    """The job's global batch, or why it was refused."""
    try:
        return run(folder, OWN_MODEL, f"data._target_={__name__}.{data.__name__}", *overrides.split()).batch_size
    except ConfigurationError as error:
        return str(error)


@pytest.mark.parametrize(
    ("data", "found", "fix"),
    [
        (Divides, 2, "data_divides_batch=true"),
        (ShardsItself, 8, "strategy.split_batches=false"),
        (Streams, 8, "strategy.split_batches=false"),
    ],
)
def test_two_ranks_refuse_another_batch_and_name_a_fix_that_works(tmp_path, data, found, fix):
    refusals = run_ranks(lambda: outcome(tmp_path, data, "strategy=ddp batch_size=4"))
    assert f"makes a global batch of {found} under strategy=ddp, and batch_size=4 was asked for" in refusals[0]
    assert refusals[0].endswith(f"add {fix}.")
    assert run_ranks(lambda: outcome(tmp_path, data, f"strategy=ddp batch_size=4 {fix}"))[0] == 4


@pytest.mark.parametrize(
    ("data", "overrides", "message"),
    [
        (DividesByDevices, "strategy=dp batch_size=4", "a global batch of 2 "),
        (ListsItsBatches, "strategy=dp batch_size=4", "a global batch of 2 "),
        (Fixed, "batch_size=4", "Give it a batch_size argument"),
    ],
)
def test_one_process_refuses_another_batch(tmp_path, data, overrides, message):
    assert message in outcome(tmp_path, data, overrides)


@pytest.mark.parametrize(
    ("data", "overrides", "size"),
    [(Fixed, "", 3), (Fixed, "batch_size=3", 3), (Caps, "batch_size=50", 11), (ListsItsBatches, "batch_size=4", 4)],
)
def test_a_batch_that_is_as_asked_or_was_not_asked_for_is_accepted(tmp_path, data, overrides, size):
    assert outcome(tmp_path, data, overrides) == size


def test_a_built_in_model_is_sized_for_data_that_asks_for_the_world_size(tmp_path):
    assert run(tmp_path, f"data._target_={__name__}.Divides", "batch_size=4").batch_size == 4


def test_data_that_divides_its_batch_is_given_one_that_makes_up_for_it(tmp_path):
    strategies = ["ddp", "lightning_ddp", "dp", "single"]
    settings = "replicas=3", "batch_size=12", "data_divides_batch=true", "hardware=cpu"
    jobs = [Job.from_hydra(*configure(f"strategy={strategy}", *settings), tmp_path) for strategy in strategies]
    assert list(map(batch_size_for_data, jobs)) == [36, 12, 12, 12]
