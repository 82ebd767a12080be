"""BatchNorm's running statistics are one device's, and with `sync_batchnorm` so is everything else."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_lockstep import LockstepWarning
from tests.data_parallel.helpers import Calls, Contrastive, fitted, splitting

pytestmark = pytest.mark.filterwarnings("error::lightning_lockstep.LockstepWarning")


def assert_statistics_as_one_device(model, batches, devices=3):
    plain = copy.deepcopy(model)
    for batch in batches:
        plain(batch)
    with splitting(model, devices):
        for batch in batches:
            model(batch)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def sorted_batches(*shape):
    """The chunks have different means, so the variance is more than the mean of theirs."""
    return [torch.randn(samples, *shape).sort(0).values * 3 + 5 for samples in (11, 6, 3)]


@pytest.mark.parametrize("devices", [2, 3, 4])
@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.BatchNorm1d, [3]), (nn.BatchNorm2d, [3, 2, 4]), (nn.SyncBatchNorm, [3])]
)
def test_running_statistics_cover_all_chunks(layer, shape, momentum, devices):
    assert_statistics_as_one_device(layer(3, momentum=momentum), sorted_batches(*shape), devices)


class ChannelsLast(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.flatten(0, 1)).view_as(x)


def test_layers_that_are_called_twice_subclassed_frozen_or_functional():
    def forward(self, x):
        functional = nn.functional.batch_norm(x, self.mean, self.variance, training=True, momentum=0.3)
        return self.twice(x) + self.twice(x.square()) + self.subclass(x) + self.frozen(x) + functional

    model = Calls(forward)
    model.twice, model.subclass = nn.BatchNorm1d(2, momentum=None), ChannelsLast(3)
    model.frozen = nn.BatchNorm1d(2).eval()
    model.register_buffer("mean", torch.zeros(2))
    model.register_buffer("variance", torch.ones(2))
    assert_statistics_as_one_device(model, sorted_batches(2, 3))


def test_instance_norm_with_running_statistics_runs_on_the_root():
    with pytest.warns(LockstepWarning, match=r"updates the buffer 'self\.running_mean'"):
        assert_statistics_as_one_device(nn.InstanceNorm1d(3, track_running_stats=True), sorted_batches(3, 4))


def test_each_chunk_is_normalised_by_itself():
    model, x = nn.BatchNorm1d(3), torch.randn(7, 3)
    expected = torch.cat([model(x[:4]), model(x[4:])])
    with splitting(model):
        found = model(x)
        model(x)  # Its update must not spoil the first call's graph.
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), model.weight) for y in (found, expected)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_inside_a_replica_does_not_count_the_first_chunk_again(reentrant):
    model = Calls(lambda self, x: checkpoint(self.norm, x, use_reentrant=reentrant))
    model.norm, x = nn.BatchNorm1d(3, momentum=1.0), torch.randn(7, 3, requires_grad=True)
    with splitting(model):
        model(x).sin().sum().backward()
    torch.testing.assert_close([model.norm.running_mean, model.norm.running_var], [x.mean(0), x.var(0)])


class Normalised(Contrastive):
    def __init__(self):
        super().__init__()
        self.encoder.insert(1, nn.BatchNorm1d(8))

    def training_step(self, batch, batch_idx):
        x = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(self(x).square().sum(), x, create_graph=True)
        return self.loss(batch) + 0.01 * slope.square().mean()


@pytest.mark.parametrize("strategy", ["lockstep_dp", "lockstep_dp_output"])
def test_sync_batchnorm_gives_one_devices_weights_and_second_derivatives(strategy):
    found = fitted(Normalised(), strategy, 3, sync_batchnorm=True, precision="64-true")
    torch.testing.assert_close(found, fitted(Normalised(), precision="64-true"))


def test_sync_batchnorm_still_splits_the_other_layers():
    rows = []
    model = nn.Sequential(nn.Sequential(nn.Linear(3, 3)), nn.BatchNorm1d(3))
    model[0][0].register_forward_hook(lambda _, args, output: rows.append(len(output)))
    with splitting(model, syncs=True):
        model(torch.randn(8, 3))
    assert rows == [4, 4]
