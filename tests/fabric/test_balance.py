"""`balance_by` and `step_times` in a loop of the user's."""

import pytest
import torch

from lightning_lockstep import gather
from tests.fabric.loops import alone, launched
from tests.ranks import run_ranks
from tests.sequences import BALANCED, Tagger, sequences
from tests.toys import assert_all_equal, notices, weights


class Net(Tagger):
    def forward(self, batch):
        return self.loss(batch)


def train(fabric, batch_size, after_step=lambda fabric, batch: None, **options):
    net = Net()
    model, optimizer = fabric.setup(net, net.configure_optimizers())
    batches, sizes = fabric.setup_dataloaders(sequences(batch_size, count=24, **options)), []
    for _ in range(2):
        for batch in batches:
            sizes.append(len(batch[0]))
            optimizer.zero_grad()
            fabric.backward(model(batch))
            optimizer.step()
            after_step(fabric, batch)
    with torch.no_grad():
        order = gather(torch.cat([batch[0] for batch in batches])).tolist()
    return weights(model), sizes, order


def test_all_batches_after_the_first_are_balanced_and_the_result_is_one_processs():
    found, sizes, orders = zip(*run_ranks(lambda: train(launched(**BALANCED), 4)), strict=True)
    assert_all_equal(found, alone(train, 8)[0])
    assert sizes == ([4, 1, 1, 1, 1, 1], [4, 7, 7, 7, 7, 7])
    assert orders == (list(range(24)),) * 2


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loop_that_gathers_equal_batches_is_left_unbalanced(workers):
    def work():
        with notices() as told:
            found = train(
                launched(**BALANCED), 4, lambda fabric, batch: fabric.all_gather(batch[0]), num_workers=workers
            )
        return found, told

    (found, sizes, _), told = run_ranks(work)[0]
    assert_all_equal([found], alone(train, 8)[0])
    assert (sizes, ["left unbalanced" in text for text in told]) == ([4] * 6, [True])
