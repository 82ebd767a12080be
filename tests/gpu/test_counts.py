"""What a step costs in steady state, as only the simulator can count it."""

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from tests.gpu import simulator
from tests.gpu.hardware import Hardware
from tests.gpu.models import ByTokens, Converted, Logged, Normalised, Unsynced, WithAdam
from tests.toys import ONE_PARAMETER_A_BUCKET, loader, reducer_of

pytestmark = pytest.mark.simulated_gpu

STEP = 4
NETWORK = {**ONE_PARAMETER_A_BUCKET, "transport": "distributed"}


def host_exchanges():
    groups = [group for group in dist.distributed_c10d._world.pg_map if dist.get_backend(group) == "gloo"]
    return sum(group._get_sequence_number_for_group() for group in groups)


class Counter(L.Callback):
    """Takes down step STEP, from its start to the start of the next."""

    def on_train_start(self, trainer, module):
        self.late_buckets = 0
        module.body.weight.register_post_accumulate_grad_hook(lambda _: self.near_end_of_backward(trainer))

    def near_end_of_backward(self, trainer):
        if trainer.global_step == STEP:  # only this weight's own bucket cannot have left by now
            self.late_buckets = sum(not bucket.launched for bucket in reducer_of(trainer).buckets)

    def on_train_batch_start(self, trainer, module, batch, index):
        now = len(torch.sim.launches), len(torch.sim.waits), host_exchanges()
        if index == STEP:
            self.before = now
        elif index == STEP + 1:
            launches, waits, exchanges = self.before
            self.launches, self.exchanges = torch.sim.launches[launches:], now[2] - exchanges
            self.waits = [wait.place for wait in torch.sim.waits[waits:] if wait.launches > launches]


def count(hardware, model, strategy=None, **options):
    trainer = hardware.trainer({**NETWORK, **(strategy or {})}, callbacks=[counter := Counter()], **options)
    trainer.fit(model, loader(2 * hardware.size * (STEP + 2)))
    return counter


class Fused(WithAdam):
    fused = True


def test_no_wait_for_the_device_three_exchanges_and_overlap():
    hardware = Hardware.simulated()

    def work():
        scaler = MixedPrecision("16-mixed", "sim", torch.amp.GradScaler("sim"))
        counters = {
            "logs": count(hardware, Logged()),
            "weights": count(hardware, ByTokens()),
            "scaler": count(hardware, Fused().float(), plugins=[scaler]),
            "sharded": count(hardware, WithAdam(), {"shard_optimizer": True}),
            "sync BatchNorm": count(hardware, Normalised(), sync_batchnorm=True),
            "running statistics": count(hardware, Unsynced()),
        }
        return {name: (c.waits, c.exchanges, c.late_buckets) for name, c in counters.items()}

    for found in hardware.run(work):
        assert found == dict.fromkeys(found, ([], 3, 1))


@pytest.mark.parametrize("spelling", ["undefined", "cpu:gloo,sim:simnccl"])
def test_the_backend_is_known_by_any_spelling(spelling):
    hardware = Hardware.simulated()

    def work():
        dist.init_process_group(None if spelling == "undefined" else spelling)
        return dist.get_backend(), count(hardware, ByTokens()).waits

    assert hardware.run(work) == [(spelling, [])] * 2


def test_there_is_one_communicator_as_under_ddp():
    hardware = Hardware.simulated()

    def work():
        count(hardware, Normalised(), {"shard_optimizer": True}, sync_batchnorm=True)
        return len(simulator.nccl.communicators)

    assert hardware.run(work) == [1, 1]


@pytest.mark.parametrize("size", [2, 4])
def test_a_logged_value_costs_two_launches_at_most_on_any_number_of_ranks(size):
    hardware, more = Hardware.simulated(size), 6

    class Logging(Logged):
        def training_step(self, ids, index):
            loss = self.loss(ids)
            self.log_dict({f"value {number}": loss for number in range(self.values)})
            return loss

    def launches(values, hardware):
        model, model.values = Logging().float(), values
        return len(count(hardware, model).launches)

    def extra(hardware):
        return hardware.run(lambda: launches(1 + more, hardware) - launches(1, hardware))[0]

    lightnings_own = extra(Hardware.simulated(1))
    assert extra(hardware) - lightnings_own <= 2 * more


def test_sync_batch_norm_is_fused_and_keeps_only_its_input():
    hardware, elements = Hardware.simulated(), 2 * 4 * 4096

    class Wide(Logged):
        def build(self):
            self.norm = nn.BatchNorm1d(4)

        def training_step(self, ids, index):
            x, saved = self.hidden(ids).unsqueeze(2).repeat(1, 1, 4096).bfloat16(), []
            with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
                y = self.norm(x)
            self.bytes_an_element = round(sum(saved) / elements)
            return self.head(y.float().square().mean(2)).mean()

    def work():
        counter = count(hardware, model := Wide().float(), sync_batchnorm=True)
        return model.bytes_an_element, sorted(name for name in counter.launches if name.startswith("batch_norm"))

    fused = ["batch_norm_backward_elemt", "batch_norm_backward_reduce", "batch_norm_elemt", "batch_norm_stats"]
    assert hardware.run(work) == [(2, fused)] * 2


def test_the_users_own_sync_batch_norm_runs_itself_and_still_overlaps():
    hardware = Hardware.simulated()

    def work():
        counter = count(hardware, Converted())
        return counter.launches.count("batch_norm_gather_stats_with_counts"), counter.late_buckets

    assert hardware.run(work) == [(2, 1)] * 2
