"""LockstepStrategy on CUDA devices, against one process on the first of them."""

import os

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from tests.ranks import run_ranks
from tests.toys import ONE_PARAMETER_A_BUCKET, Toy, assert_all_equal, features, loader, trainer

pytestmark = pytest.mark.gpu
# The ranks are forked from a server, where an import that asked the driver about CUDA would spoil it for them.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

# Each is a backend and the card of each rank. NCCL refuses two ranks on one card.
LAYOUTS = {"nccl, one rank": ("nccl", [0]), "gloo, one card": ("gloo", [0, 0]), "nccl, two cards": ("nccl", [0, 1])}


def card(index):
    return torch.device("cuda", index)


@pytest.fixture(params=LAYOUTS)
def layout(request):
    backend, indices = LAYOUTS[request.param]
    if max(indices) >= torch.cuda.device_count():
        pytest.skip("needs two CUDA devices")
    return backend, [card(index) for index in indices]


class Logged(Toy):
    def hidden(self, ids):
        return self.body(features(ids).to(self.body.weight.dtype)).tanh()

    def training_step(self, ids, index):
        loss = self.loss(ids)
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=len(ids))
        return loss


class WithAdam(Logged):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


class Normalised(Logged):
    def build(self):
        self.norm = nn.BatchNorm1d(4)

    def hidden(self, ids):
        return self.norm(super().hidden(ids))


class ByTokens(Logged):
    def training_step(self, ids, index):
        tokens = ids % 3 + 1
        return {"loss": (self.errors(ids) * tokens).sum() / tokens.sum(), "weight": tokens.sum()}


def fit(model, data, strategy, **options):
    run = trainer(strategy, max_epochs=2, **options)
    run.fit(model, data)
    state = torch.cat([value.double().flatten().cpu() for value in model.state_dict().values()])
    return state, {name: value.item() for name, value in run.callback_metrics.items()}


def assert_equals_one_process(layout, build, count, strategy=None, tolerance=1e-9, synced=False, **options):
    backend, cards = layout
    strategy = {"process_group_backend": backend, "parallel_devices": cards, **(strategy or {})}
    options["accelerator"] = cards[0].type
    options["devices"] = 1  # Lightning checks this against the cards that exist, and then uses `parallel_devices`

    by_rank = run_ranks(lambda: fit(build(), loader(count, 2), strategy, sync_batchnorm=synced, **options), len(cards))
    state, logged = fit(build(), loader(count, 2 * len(cards)), "auto", **options)
    assert_all_equal([theirs for theirs, _ in by_rank], state, tolerance)
    assert [theirs for _, theirs in by_rank] == [pytest.approx(logged, abs=max(tolerance, 1e-6))] * len(cards)


# A single rank sends its gradients through NCCL only if it is asked to.
@pytest.mark.parametrize(
    "strategy", [{}, {**ONE_PARAMETER_A_BUCKET, "transport": "distributed"}], ids=["one bucket", "many buckets"]
)
def test_a_last_step_in_which_one_rank_has_no_samples(layout, strategy):
    assert_equals_one_process(layout, Logged, 9, strategy)


def test_mixed_precision(layout):
    # At the scaler's usual first scale, a rank's fp16 gradient could overflow in a step where one process's does not.
    device = layout[1][0].type
    precision = MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, init_scale=256))
    assert_equals_one_process(layout, lambda: Logged().float(), 11, tolerance=5e-3, plugins=[precision])


def test_a_sharded_optimizer(layout):
    assert_equals_one_process(layout, WithAdam, 11, {"shard_optimizer": True})


def test_sync_batch_norm(layout):
    assert_equals_one_process(layout, Normalised, 12 if len(layout[1]) == 1 else 11, synced=True)


def test_a_weight_that_is_a_tensor(layout):
    assert_equals_one_process(layout, ByTokens, 11)
