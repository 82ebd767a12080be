"""A gradient that is not finite, where the host learns of it a step late."""

import pytest
import torch
from torch.distributed.optim import ZeroRedundancyOptimizer

from lightning_lockstep.errors import NonFiniteGradientError
from tests.gpu.models import Logged, WithAdam, state_of
from tests.gradients.wrappers import Bare, Delegating, Forwarding
from tests.toys import assert_all_equal, loader, notices, plain


def adam(parameters, fused=True):
    return torch.optim.AdamW(parameters, lr=0.01, fused=fused)


OPTIMIZERS = {
    "fused": adam,
    "not fused": lambda parameters: adam(parameters, None),
    "fused by its group alone": lambda parameters: adam([{"params": parameters, "fused": True}], None),
    "not fused by its group": lambda parameters: adam([{"params": parameters, "fused": False}]),
    "ZeRO": lambda parameters: ZeroRedundancyOptimizer(parameters, torch.optim.AdamW, lr=0.01, fused=True),
    "delegating": lambda parameters: Delegating(adam(parameters)),
    "forwarding": lambda parameters: Forwarding(adam(parameters)),
    "bare": lambda parameters: Bare(adam(parameters)),
}


class Poisoned(Logged):
    def __init__(self, optimizer):
        super().__init__()
        self.optimizer_name = optimizer

    def training_step(self, ids, index):
        return self.loss(ids) * (torch.nan if (index, self.global_rank) == (1, 1) else 1)

    def configure_optimizers(self):
        return OPTIMIZERS[self.optimizer_name](list(self.parameters()))


@pytest.mark.parametrize("optimizer", ["fused", "not fused"])
def test_the_step_is_named_a_step_later(hardware, optimizer):
    def work():
        with pytest.raises(NonFiniteGradientError, match="in step 1, on rank 1"):
            hardware.trainer().fit(model := Poisoned(optimizer), loader(8 * hardware.size))
        return bool(state_of(model).isfinite().all())

    assert hardware.run(work) == [optimizer == "fused"] * hardware.size


def test_the_step_is_skipped_by_every_kind_of_optimizer(hardware):
    step = 2 * hardware.size

    def work():
        found = {}
        for name in OPTIMIZERS:
            with notices() as said:
                hardware.trainer({"on_nonfinite": "skip"}).fit(model := Poisoned(name), loader(3 * step))
            found[name] = state_of(model)
        return found, said

    by_rank, said = zip(*hardware.run(work), strict=True)
    assert "in step 1, on rank 1" in said[0][0]
    assert [name for name, state in by_rank[0].items() if not state.isfinite().all()] == []
    for name in OPTIMIZERS:
        assert_all_equal(
            [found[name] for found in by_rank], plain(WithAdam(), [range(step), range(2 * step, 3 * step)]), 1e-7
        )


def test_a_scaler_of_the_users_keeps_its_say_over_a_fused_optimizer(hardware):
    class Scaled(Logged):
        def build(self):
            self.automatic_optimization = False

        def on_train_start(self):
            self.scaler = torch.amp.GradScaler(hardware.device_type, init_scale=256)

        def training_step(self, ids, index):
            (optimizer,) = self.trainer.optimizers
            optimizer.zero_grad()
            self.manual_backward(self.scaler.scale(self.loss(ids)))
            self.scaler.step(optimizer)
            self.scaler.update()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, fused=True)

    def work():
        hardware.trainer().fit(model := Scaled().float(), loader(4 * hardware.size))
        return state_of(model)

    expected = plain(Scaled().float(), torch.arange(4 * hardware.size).split(2 * hardware.size))
    assert_all_equal(hardware.run(work), expected, 1e-5)
