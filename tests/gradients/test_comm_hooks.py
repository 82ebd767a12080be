import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from tests.gradients.test_reducer import Reentrant, Routed
from tests.ranks import run_ranks
from tests.toys import ONE_PARAMETER_A_BUCKET, Toy, assert_all_equal, fitted, loader, plain, rank, weights
from tests.worlds import open_world_from_env


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"ddp_comm_hook": default_hooks.allreduce_hook}, 1e-10),
        ({"ddp_comm_hook": default_hooks.fp16_compress_hook}, 1e-3),
        ({"ddp_comm_hook": default_hooks.bf16_compress_hook}, 1e-2),
        (
            {"ddp_comm_hook": default_hooks.allreduce_hook, "ddp_comm_wrapper": default_hooks.fp16_compress_wrapper},
            1e-3,
        ),
    ],
)
def test_torch_s_hooks_average(options, tolerance):
    models = (Routed, Reentrant)
    results = run_ranks(lambda: [fitted(model(), loader(), {**options, **ONE_PARAMETER_A_BUCKET}) for model in models])
    for index, model in enumerate(models):
        expected = plain(model(), loader(11, 4))
        assert_all_equal([result[index] for result in results], expected, tolerance)
        assert tolerance < 1e-9 or (results[0][index] - expected).abs().max() > 1e-9, "nothing was compressed"


class Wide(Toy):
    def build(self):
        self.middle = nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 32), nn.Linear(32, 4))

    def hidden(self, ids):
        return self.middle(super().hidden(ids))


def power_state():
    return powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)


def test_power_sgd_is_ddp_s():
    def train():
        options = {"ddp_comm_hook": powerSGD_hook.powerSGD_hook}
        ours = fitted(Wide(), loader(24), {**options, "ddp_comm_state": power_state()})
        many = fitted(Wide(), loader(24), {**options, "ddp_comm_state": power_state(), **ONE_PARAMETER_A_BUCKET})

        # DDP's last callback holds the group, and lets go of it on gloo's own thread. If that is the last reference,
        # the thread joins itself and the process aborts. So one stays for the rest of this process.
        sys.modules[__name__].kept_group = torch.distributed.group.WORLD
        theirs = Wide()
        theirs.forward = theirs.loss
        wrapped, optimizer = DistributedDataParallel(theirs), theirs.configure_optimizers()
        wrapped.register_comm_hook(power_state(), powerSGD_hook.powerSGD_hook)
        for batch in loader(24, 4):
            optimizer.zero_grad()
            wrapped(batch.chunk(2)[rank()]).backward()
            optimizer.step()
        return ours, many, weights(theirs)

    results, exact = run_ranks(train), plain(Wide(), loader(24, 4))
    ddp_s_error = (results[0][2] - exact).abs().max()
    for column in (0, 1):  # the random projections depend on the order of tensors in a bucket
        assert_all_equal([result[column] for result in results], exact, 3 * ddp_s_error)
        assert (results[0][column] - exact).abs().max() > ddp_s_error / 10


def test_a_user_s_hook_gets_its_state_and_whole_buckets_and_may_block():
    def hook(calls, bucket):
        assert [g.shape for g in bucket.gradients()] == [p.shape for p in bucket.parameters()]
        calls.append((bucket.index(), bucket.is_last()))
        dist.all_reduce(bucket.buffer().div_(2))
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    def train():
        calls = []
        fitted(Toy(), loader(8), {"ddp_comm_hook": hook, "ddp_comm_state": calls, **ONE_PARAMETER_A_BUCKET})
        return calls, fitted(
            Routed(), loader(), {"ddp_comm_hook": hook, "ddp_comm_state": [], **ONE_PARAMETER_A_BUCKET}
        )

    results = run_ranks(train)
    assert results[0][0] == [(0, False), (1, False), (2, False), (3, True)] * 2
    assert_all_equal([result[1] for result in results], plain(Routed(), loader(11, 4)))


def test_post_local_sgd_may_let_replicas_differ():
    def train():
        open_world_from_env()
        alone, _ = dist.new_subgroups(1)
        state = post_localSGD_hook.PostLocalSGDState(None, alone, start_localSGD_iter=1)
        options = {"ddp_comm_hook": post_localSGD_hook.post_localSGD_hook, "ddp_comm_state": state}
        return [fitted(Toy(), loader(count), {**options, "model_averaging_period": 3}) for count in (12, 20)]

    first, second = run_ranks(train)
    assert not torch.equal(first[0], second[0])
    assert torch.equal(first[1], second[1])
