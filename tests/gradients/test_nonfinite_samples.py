"""The error for a gradient that is not finite says which samples to look at."""

import pytest
import torch

from lightning_lockstep.errors import NonFiniteGradientError
from tests.ranks import run_ranks
from tests.toys import TRANSPORTS, Toy, loader, trainer


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_it_lists_the_ranks_samples_since_the_last_update(transport):
    class Model(Toy):
        def loss(self, ids):
            return (self.errors(ids) / (ids != 5)).mean()

    def fit():
        with pytest.raises(NonFiniteGradientError) as raised:
            data = loader(16, sampler=torch.arange(15, -1, -1))
            trainer({"transport": transport}, accumulate_grad_batches=2).fit(Model(), data)
        return str(raised.value)

    for message in run_ranks(fit):
        assert "Rank 1 had the samples with the indices [5, 4, 1, 0]. Check" in message
        assert "Rank 0" not in message
