"""Every collective that the installed torch has is seen, and has its shapes checked."""

import pytest
import torch
import torch.distributed as dist

from tests.ranks import try_ranks
from tests.toys import Toy, loader, rank, trainer

NEW_OPERATOR = (
    "pool_(Tensor output_tensor, Tensor input_tensor, __torch__.torch.classes.c10d.ProcessGroup process_group)"
    " -> __torch__.torch.classes.c10d.Work"
)


def pool(rows):
    torch.ops.c10d.pool_(torch.empty(4), rows, dist.group.WORLD.boxed())


def refusals(call, before=lambda: None):
    """The ranks' errors, when a step gives `call` its rows in a batch of two samples and one."""

    class Model(Toy):
        def training_step(self, ids, index):
            call(ids.double())
            return self.loss(ids)

    def train():
        _kept = before()
        trainer().fit(Model(), loader(3))

    return [outcome.error for outcome in try_ranks(train, timeout_s=60)]


def test_an_operator_that_a_later_torch_adds():
    def define():
        (library := torch.library.Library("c10d", "FRAGMENT")).define(NEW_OPERATOR)
        return library

    errors = refusals(pool, define)
    assert all("pool with shapes that differ ((2,) on rank 0, (1,) on rank 1)" in error for error in errors), errors


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="torch has it from 2.14")
def test_a_gather_into_one_tensor():
    errors = refusals(lambda rows: dist.gather_single(rows, None if rank() else rows.new_empty(4)))
    assert all("gather_into_tensor with shapes that differ" in error for error in errors), errors
