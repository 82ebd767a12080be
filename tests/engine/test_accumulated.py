"""The accumulated gradients that a checkpoint holds."""

import pytest
import torch
import torch.distributed as dist

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.errors import RankFailedError
from lightning_lockstep.gradients.accumulated import mean_gradients
from lightning_lockstep.gradients.arrivals import Arrivals
from lightning_lockstep.job.causes import Cause
from tests.ranks import run_ranks
from tests.worlds import open_world_from_env

DTYPES = {"half": torch.float16, "bfloat": torch.bfloat16, "complex": torch.complex64}


def arrivals_with(gradients):
    arrivals = Arrivals(lambda index: None)
    arrivals.track({name: torch.zeros(3, dtype=DTYPES.get(name), requires_grad=True) for name in gradients})
    for index, gradient in enumerate(gradients.values()):
        if gradient is not None:
            arrivals.parameters[index].grad = gradient
            arrivals.arrived(index)
    return arrivals


@pytest.mark.parametrize("size", [1, 3])
def test_gradients_of_every_kind_are_averaged(size):
    def work():
        agreement = Agreement.of(open_world_from_env())
        own, is_first = torch.full((3,), 3.0 * (agreement.rank + 1)), agreement.rank == 0
        gradients = {name: own.to(dtype) for name, dtype in DTYPES.items()}
        gradients |= {"sparse": own.to_sparse(), "mixed": own.to_sparse() if is_first else own}
        gradients |= {"on one rank": own if is_first else None, "unused": None}
        means = mean_gradients(
            agreement, arrivals := arrivals_with(gradients), list(range(len(arrivals.names))), "test"
        )
        assert means["sparse"].is_sparse
        assert all(means[name].dtype is dtype for name, dtype in DTYPES.items())
        return {name: mean.to_dense().tolist() for name, mean in means.items()}

    expected = {name: [1.5 * (size + 1)] * 3 for name in (*DTYPES, "sparse", "mixed")}
    assert run_ranks(work, size) == [{**expected, "on one rank": [3 / size] * 3}] * size


def test_a_sum_that_was_aborted_is_not_returned():
    def work():
        agreement = Agreement.of(open_world_from_env())
        # This is how a sum ends on NCCL when a rank is lost: without an error, and without the other ranks' terms.
        dist.all_reduce = lambda *_, **__: agreement.world.report(Cause("died", 1, "Rank 1 died."))
        with pytest.raises(RankFailedError, match="Rank 1 died"):
            mean_gradients(agreement, arrivals_with({"weight": torch.ones(3)}), [0], "test")

    run_ranks(work, 1)
