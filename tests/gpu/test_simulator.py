"""The simulator is as awkward as a GPU, or the other tests would prove nothing."""

import threading

import pytest
import torch
import torch.distributed as dist

from lightning_lockstep import devices
from tests.gpu.hardware import Hardware
from tests.toys import rank

pytestmark = pytest.mark.simulated_gpu


def test_kernels_run_after_the_call_and_a_read_waits_for_them():
    hardware = Hardware.simulated(1)

    def work():
        torch.sim.queue.put((gate := threading.Event()).wait)
        early = (doubled := torch.ones(2, device=hardware.device) * 2).to("cpu", non_blocking=True)
        before = early.isnan().tolist(), devices.Marker(hardware.device).is_reached(), len(torch.sim.waits)
        gate.set()
        return before, doubled.sum().item(), early.tolist(), len(torch.sim.waits)

    assert hardware.run(work) == [(([True, True], False, 0), 4, [2, 2], 1)]


def test_a_collective_outlives_its_peer_and_only_a_joint_abort_ends_it():
    hardware = Hardware.simulated()

    def work():
        dist.init_process_group()
        second, terms = dist.new_group(), torch.ones(2, device=hardware.device)
        dist.barrier()
        if rank():
            return None
        dist.all_reduce(terms, group=second)
        (alone := threading.Thread(target=dist.group.WORLD.abort, daemon=True)).start()
        spins = not devices.Marker(hardware.device).is_reached(0.5), alone.is_alive()
        devices.abort_communicators(hardware.device)
        return spins, terms.tolist()

    assert hardware.run(work)[0] == ((True, True), [1, 1])


def test_backward_runs_on_a_thread_of_the_device_under_the_callers_settings():
    hardware = Hardware.simulated()

    def work():
        found, leaf = [], torch.ones(2, device=hardware.device, requires_grad=True)
        leaf.register_hook(lambda _: found.extend([threading.get_ident(), torch.is_autocast_enabled("cpu")]))
        with torch.autocast("cpu"):
            leaf.square().sum().backward()
        return found[0] != threading.get_ident(), found[1], leaf.grad.tolist()

    assert hardware.run(work) == [(True, True, [2, 2])] * 2


def test_the_peak_cannot_be_reset_before_the_device_has_started():
    hardware = Hardware.simulated(1)
    (outcome,) = hardware.attempt(lambda: hardware.module.reset_peak_memory_stats(hardware.device))
    assert "Invalid device argument" in outcome.error
