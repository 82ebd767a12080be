"""DataParallel on simulated devices, where a tensor on the wrong device fails. Each test has its own process."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn

from lightning_lockstep import DataParallelStrategy, LockstepError
from lightning_lockstep.experiments import simulated
from lightning_lockstep.experiments.simulated import SimulatedAccelerator
from tests.data_parallel.helpers import Contrastive, fitted, loader, splitting, trainer
from tests.ranks import run_ranks


def in_a_process(test):
    @functools.wraps(test)
    def forked():
        run_ranks(test, 1)

    return forked


def sim(count):
    simulated.enable(count)
    return [torch.device("sim", index) for index in range(count)]


@in_a_process
def test_devices_compute_count_bytes_and_refuse_to_mix():
    first, second = sim(2)
    ones = torch.ones(250, device=second)
    view = ones[:10]
    assert simulated.live_bytes() == [0, 1000]
    assert (ones + ones).sum().item() == 500
    with pytest.raises(RuntimeError, match="sim:0 and sim:1"):
        ones + torch.ones(250, device=first)
    with pytest.raises(RuntimeError, match="cpu and sim:1"):
        ones + torch.ones(250)
    with pytest.raises(RuntimeError, match="no device sim:2"):
        ones.to("sim:2")
    del ones, view
    assert simulated.peak_bytes()[1] == 2004
    simulated.reset_peaks()
    assert simulated.peak_bytes() == [0, 0]

    grid = torch.tensor([[1.0, 2.0, 3.0]], device=second)
    assert grid.t_().shape == (3, 1)
    assert torch.add(grid, 1, out=torch.empty(0, device=second)).tolist() == [[2], [3], [4]]
    grid.data = torch.zeros(2, device=second)
    assert copy.deepcopy(grid).tolist() == [0, 0]
    for bad in (0, -1, 1.5, 500):
        with pytest.raises(LockstepError, match="Cannot simulate"):
            simulated.enable(bad)


def test_ranks_reduce_buckets_on_their_own_device():
    def rank():
        dist.init_process_group("gloo")
        device = sim(2)[dist.get_rank()]
        layer = nn.Linear(2, 1, bias=False).to(device)
        bucket = torch.zeros(4, device=device)
        view = bucket.as_strided((1, 2), (2, 1), 2)
        layer.weight.register_post_accumulate_grad_hook(lambda p: torch._foreach_copy_([view], [p.grad]) and None)
        layer(torch.full((1, 2), dist.get_rank() + 1.0, device=device)).sum().backward()
        dist.all_reduce(bucket, async_op=True).wait()
        torch._foreach_mul_([bucket], 2)
        dist.broadcast(bucket, 0)
        gathered = torch.empty(8, device=device)
        dist.all_gather_into_tensor(gathered, bucket)
        names = [None, None]
        dist.all_gather_object(names, str(device))
        dist.barrier()
        dist.destroy_process_group()
        return gathered.tolist(), names

    assert run_ranks(rank) == [([0, 0, 6, 6] * 2, ["sim:0", "sim:1"])] * 2


@in_a_process
def test_weights_and_results_equal_one_device():
    model = Contrastive()
    expected = fitted(model)
    predictions = trainer().predict(model, loader())
    for strategy in ("lockstep_dp", "lockstep_dp_output"):
        for devices in (2, 3, 4, 5):
            model = Contrastive()
            torch.testing.assert_close(fitted(model, strategy, devices, accelerator=SimulatedAccelerator()), expected)
        found = trainer(strategy, 3, accelerator=SimulatedAccelerator()).predict(model, loader())
        torch.testing.assert_close(found, predictions)
    single = fitted(Contrastive(), SingleDeviceStrategy("sim:0"), accelerator=SimulatedAccelerator())
    torch.testing.assert_close(single, expected)


@in_a_process
def test_adam_resumes_from_a_checkpoint_of_plain_tensors():
    class Adam(Contrastive):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    whole, resumed = Adam(), Adam()
    trainer(gradient_clip_val=0.5).fit(whole, loader())
    options = {"accelerator": SimulatedAccelerator(), "gradient_clip_val": 0.5}
    first = trainer("lockstep_dp_output", 3, max_epochs=1, **options)
    first.fit(Adam(), loader())
    first.save_checkpoint("half.ckpt")
    trainer("lockstep_dp", 2, **options).fit(resumed, loader(), ckpt_path="half.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=1e-4, rtol=0)


@in_a_process
def test_the_output_device_runs_no_forward_and_evens_out_the_others():
    calls = []

    class Wide(Contrastive):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Linear(4, 2000)
            self.largest = torchmetrics.MaxMetric()

        def forward(self, x):
            assert self.device == x.device == next(self.parameters()).device
            calls.append((x.device.index, len(x)))
            self.largest.update(x)
            return self.encoder(x)

        def loss(self, batch):
            return self(batch[0]).log_softmax(1)[:, 0].mean()

    def peaks(strategy, devices):
        calls.clear()
        run = trainer(strategy, devices, accelerator=SimulatedAccelerator())
        simulated.reset_peaks()
        run.fit(Wide(), loader(256, 256))
        return simulated.peak_bytes()

    first, *others = peaks("lockstep_dp", 4)
    assert first >= 2 * max(others)
    computing = peaks("lockstep_dp_output", 5)[:4]
    assert max(computing) <= 1.05 * min(computing)
    trials = {(0, 5), (0, 3), (0, 2)}
    assert set(calls) - trials == {(0, 64), (1, 64), (2, 64), (3, 64)}
    peaks(DataParallelStrategy(output_device=1), 3)
    assert set(calls) - trials == {(0, 128), (2, 128)}


@in_a_process
def test_layers_with_derived_weights_and_state_follow_their_replica():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.gru = nn.LSTM(4, 4), nn.GRU(4, 4, batch_first=True)
            self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
            self.tied = nn.Linear(4, 4)
            self.again = nn.Linear(4, 4)
            self.again.weight = self.tied.weight
            self.register_buffer("offset", torch.randn(4))

        def forward(self, x, lengths):
            assert lengths.device.type == "cpu"
            states = self.gru(self.lstm(x.transpose(0, 1))[0].transpose(0, 1))[0]
            return self.again(self.tied(self.normed(states))) + self.offset

    devices = sim(4)
    plain, x, lengths = Mixed(), torch.randn(7, 5, 4), torch.arange(7)
    model = copy.deepcopy(plain).to(devices[3])
    with splitting(model, devices, output=3):
        found = model(x.to(devices[3]), lengths)
    assert found.device == devices[3]
    found.sum().backward()
    plain(x, lengths).sum().backward()
    torch.testing.assert_close([p.grad.cpu() for p in model.parameters()], [p.grad for p in plain.parameters()])

    clipping, rows = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 1)).to(devices[3]), x.to(devices[3])
    with splitting(clipping, devices, output=3):
        clipping(rows)
    torch.testing.assert_close(rows.cpu(), x.relu())

    norm = nn.Sequential(nn.BatchNorm1d(4, momentum=1.0), nn.Dropout()).to(devices[3])
    with splitting(norm, devices, output=3):
        norm(x[:6, 0].to(devices[3]))
    torch.testing.assert_close(norm[0].running_mean.cpu(), x[:6, 0].mean(0))
    torch.testing.assert_close(norm[0].running_var.cpu(), x[:6, 0].var(0))
    assert norm[0].num_batches_tracked.item() == 1
