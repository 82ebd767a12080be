"""`balance_by`, `step_times` and the samples of a bad gradient, where the host does not wait for the device."""

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_lockstep import gather
from lightning_lockstep.errors import NonFiniteGradientError
from tests.gpu.models import Logged
from tests.sequences import BALANCED, Sequences
from tests.toys import assert_all_equal, plain, weights


class Ordered(Logged):
    def loss(self, ids):
        return gather(self.errors(ids)).diff().square().mean()


def test_balanced_batches_give_one_processs_weights_and_are_timed(hardware):
    def fit():
        trainer = hardware.trainer(BALANCED)
        trainer.fit(model := Ordered(), DataLoader(Sequences(24), 4))
        return weights(model), trainer.strategy.step_times

    found, times = zip(*hardware.run(fit), strict=True)
    assert_all_equal(found, plain(Ordered(), torch.arange(24).split(4 * hardware.size)))
    assert len(times[0]) == hardware.size
    assert all(own["forward"] > 0 and own["backward"] > 0 and min(own.values()) >= 0 for own in times[0])


def test_a_gradient_that_is_not_finite_names_its_samples(hardware):
    class Model(Logged):
        def loss(self, ids):
            return (self.errors(ids) / (ids != 3)).mean()

    def fit():
        with pytest.raises(NonFiniteGradientError, match=r"Rank 1 had the samples with the indices \[2, 3\]\."):
            hardware.trainer().fit(Model(), DataLoader(Sequences(24), 2))

    hardware.run(fit)
