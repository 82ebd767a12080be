"""Weights and gradients cross between devices a bucket at a time."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn

from lightning_lockstep.data_parallel import copies
from lightning_lockstep.experiments import simulated
from lightning_lockstep.experiments.simulated import tensor as simulated_tensor
from tests.data_parallel.helpers import splitting, unproven
from tests.data_parallel.test_simulated import in_a_process, sim
from tests.toys import notices


@contextmanager
def crossings():
    """Collects the operators, on any thread, whose tensors are on more than one simulated device."""
    found, result_device = [], simulated_tensor._result_device

    def counting(op, tensors, asked):
        device = result_device(op, tensors, asked)
        if len({device, *(tensor.device for tensor in tensors)} - {torch.device("cpu")}) > 1:
            found.append(op)
        return device

    with mock.patch.object(simulated_tensor, "_result_device", counting):
        yield found


def gradients(model):
    return [None if p.grad is None else p.grad.cpu() for p in model.parameters()]


@in_a_process
def test_the_number_of_copies_does_not_grow_with_the_number_of_layers():
    def count(layers, output):
        blocks = (layer for _ in range(layers) for layer in (nn.Linear(4, 4), nn.BatchNorm1d(4)))
        model = nn.Sequential(*blocks).to(devices[output or 0])
        x = torch.randn(9, 4, device=devices[output or 0])
        with crossings() as forward, unproven(), splitting(model, devices, output=output):
            loss = model(x).sum()
        with crossings() as backward:
            loss.backward()
        return len(forward), len(backward)

    devices = sim(3)
    # To each other device go the chunk, the parameters, and the buffers of two dtypes. Its output comes back,
    # and BatchNorm's moments.
    assert count(2, None) == count(20, None) == (2 * 6, 2 * 2)
    assert count(2, 2) == count(20, 2) == (2 * 6 + 2, 2 * 2)


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.frozen, self.double_layer = nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 2).double()
        self.unused, self.unused_with_hook = nn.Linear(2, 2), nn.Linear(2, 2)
        self.scale, self.empty = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.zeros(0))
        self.register_buffer("calls", torch.zeros(1))
        self.register_buffer("factor", torch.full((3,), 1.5))

    def forward(self, x):
        assert self.conv.weight.is_contiguous(memory_format=torch.channels_last)
        assert not self.frozen.weight.requires_grad
        hidden = self.frozen(self.conv(x).flatten(1).tanh() * self.scale) * self.factor + self.empty.sum()
        self.calls += 1  # which must not count as a write to `factor`, saved for backward
        return self.double_layer(hidden.double())


@in_a_process
def test_gradients_and_their_gradients_are_one_device_s():
    def differentiate(model, output):
        (first,) = torch.autograd.grad(output.sin().sum(), model.conv.weight, create_graph=True)
        (first.square().sum() + output.sum()).backward()

    devices = sim(3)
    torch.manual_seed(0)
    plain, x = Assorted(), torch.randn(7, 2, 2, 2)
    model = copy.deepcopy(plain).to(devices[2])
    model.unused_with_hook.weight.register_hook(lambda gradient: gradient * 2)
    with notices() as told, splitting(model, devices, output=2):
        output = model(x.to(devices[2]))
    differentiate(model, output)
    differentiate(plain, plain(x))
    torch.testing.assert_close(gradients(model), gradients(plain), rtol=1e-4, atol=1e-4)
    assert model.unused.weight.grad is None
    assert (model.calls.item(), told) == (1, [])
    with torch.inference_mode(), splitting(model, devices, output=2):
        torch.testing.assert_close(model(x.to(devices[2])).cpu(), plain(x), rtol=1e-4, atol=1e-4)
    assert model.calls.item() == 2


def test_a_sparse_gradient_stays_sparse():
    table, other = nn.Parameter(torch.randn(5, 2)), nn.Parameter(torch.randn(2))
    copied = dict(copies.copies_on(torch.device("cpu"), [table, other]))
    (nn.functional.embedding(torch.tensor([1, 3]), copied[id(table)], sparse=True) + copied[id(other)]).sum().backward()
    assert table.grad.is_sparse
    assert (table.grad.to_dense().sum(1).tolist(), other.grad.tolist()) == ([0, 2, 0, 2, 0], [2, 2])


@in_a_process
def test_buckets_add_a_bounded_amount_to_the_peak():
    def peaks(bucket_bytes, output):
        model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(60))).to(devices[output or 0])
        x = torch.randn(6, 32, device=devices[output or 0])
        simulated.reset_peaks()
        with mock.patch.object(copies, "BUCKET_BYTES", bucket_bytes), splitting(model, devices, output=output):
            model(x).sum().backward()
        return simulated.peak_bytes()

    devices, bucket_bytes = sim(3), 1 << 14
    for output in (None, 2):
        for coalesced, one_by_one in zip(peaks(bucket_bytes, output), peaks(0, output), strict=True):
            assert coalesced <= one_by_one + 2 * bucket_bytes
