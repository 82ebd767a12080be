"""The engine under a plain PyTorch loop."""

import pytest
import torch
from torch import nn

from lightning_lockstep.collectives.batch import Stage
from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.data.partition import BatchPlan, split
from lightning_lockstep.engine.records import Accumulation, Votes
from lightning_lockstep.engine.settings import Settings, Training
from lightning_lockstep.engine.step import Engine
from lightning_lockstep.job.notices import Notices
from tests.gradients.test_reducer import Large
from tests.ranks import run_ranks
from tests.toys import TRANSPORTS, Toy, assert_all_equal, collectives_so_far, plain, rank, transports_in_turn, weights
from tests.worlds import open_world_from_env

BATCHES = [range(6), range(6, 12), range(12, 18), range(18, 22), range(22, 23)]


class Normalised(Large):
    def build(self):
        super().build()
        self.norm = nn.BatchNorm1d(4)

    def hidden(self, ids):
        return self.norm(super().hidden(ids))


def start(model, transport, **settings):
    agreement = Agreement.of(open_world_from_env(), transport)
    engine = Engine(agreement, Settings(transport=transport, **settings), Notices(agreement.rank))
    optimizer = model.configure_optimizers()
    engine.train(model, lambda: [optimizer], Training())
    return engine, optimizer


def closure(engine, model, ids, zero_grad=lambda: None, accumulation=Accumulation()):
    """Returns whether any rank had a loss."""

    def run_step():
        return engine.losses.read(model.loss(ids), None, engine.batch.plan)

    def backward(share, totals, engines_backward):
        engines_backward(share / accumulation.length, torch.Tensor.backward)

    return engine.closure(accumulation, run_step, zero_grad, backward).loss is not None


def train(model, transport, batches=BATCHES, length=1, after_batch=None, **settings):
    """Returns the weights, and whether each batch had a loss."""
    engine, optimizer = start(model, transport, **settings)
    outcomes = []
    for index, batch in enumerate(batches):
        runs = split(len(batch), engine.agreement.size, engine.agreement.size)
        engine.begin_batch(Stage.TRAINING, BatchPlan.of([len(run) for run in runs], rank()))
        ids = torch.tensor(batch)[runs[rank()] or runs[0]]
        is_first, is_last = index % length == 0, (index + 1) % length == 0 or index + 1 == len(batches)
        zero_grad = optimizer.zero_grad if is_first else lambda: None
        outcomes.append(closure(engine, model, ids, zero_grad, Accumulation(length, is_first, is_last)))
        if is_last:
            with engine.update():
                optimizer.step()
        engine.end_batch()
        if after_batch:
            after_batch(engine)
    engine.close()
    return weights(model), outcomes


@pytest.mark.parametrize(("length", "transport"), transports_in_turn([1, 2]))
def test_a_plain_loop_gives_one_process_s_weights(transport, length):
    results = run_ranks(lambda: train(Large(), transport, length=length), 3)
    assert_all_equal([result[0] for result in results], plain(Large(), BATCHES, length))
    assert [result[1] for result in results] == [[True] * 5] * 3


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_batch_without_any_loss_is_skipped(transport):
    class Skips(Toy):
        def loss(self, ids):
            return None if 6 <= ids[0] < 15 else super().loss(ids)

    results = run_ranks(lambda: train(Skips(), transport, BATCHES[:3]))
    assert_all_equal([result[0] for result in results], plain(Toy(), [range(6), range(15, 18)]))
    assert results[1][1] == [True, False, True]


def test_the_last_committed_step_is_known_at_every_point():
    def work():
        model, seen = Toy(), []
        engine, optimizer = start(model, "auto")

        def note(*_):
            seen.append((engine.phase, engine.committed_step))

        model.head.bias.register_hook(note)
        engine.replica.reducer.guard.before_update = note
        optimizer.register_step_post_hook(note)  # the user's code again, whose collectives belong to the batch
        for _ in range(2):
            engine.begin_batch(Stage.TRAINING, BatchPlan.of([2, 2], rank()))
            closure(engine, model, torch.arange(2))
            with engine.update():
                optimizer.step()
            engine.end_batch()
        return [*seen, (engine.phase, engine.committed_step)]

    steps = [(phase, step) for step in range(2) for phase in (Phase.BACKWARD, Phase.UPDATE, Phase.FORWARD)]
    assert run_ranks(work) == [[*steps, (Phase.LOAD, 2)]] * 2


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_votes_are_counted_in_any_stage(transport):
    def work():
        engine, _ = start(Toy(), transport)
        engine.begin_batch(Stage.TEST, BatchPlan.of([1, 1, 1], rank()))
        return engine.end_batch(Votes(stop=rank() == 2, requeue=rank() > 0))

    assert run_ranks(work, 3) == [Votes(stop=1, requeue=2)] * 3


@pytest.mark.parametrize(("caps_bytes", "buckets"), [((1 << 30,), 1), ((0,), 10)])
def test_a_step_costs_a_collective_for_each_bucket_and_two_more(caps_bytes, buckets):
    def work():
        counts = []
        batches = [range(9)] * 6
        train(
            Normalised(),
            "distributed",
            batches,
            after_batch=lambda _: counts.append(collectives_so_far()),
            caps_bytes=caps_bytes,
        )
        return torch.tensor(counts[2:]).diff().tolist()

    assert run_ranks(work, 3) == [[buckets + 2] * 3] * 3
