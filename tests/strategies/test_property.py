"""For drawn habits, sizes, rank counts and moments of a stop: weights, metrics and predictions are one process's.

`SEEDS=0:150 pytest tests/strategies/test_property.py` tries each of those seeds on 2 and 3 ranks, and `SEEDS=7:8` one.
"""

import os

import pytest
import torch

from tests.moments import ALL_HOOKS, BETWEEN_STEPS, Moments, saving, terminate
from tests.ranks import run_ranks
from tests.strategies.habits import Draw, Model, evaluation_data, training_data
from tests.toys import assert_all_equal, trainer

SEEDS_A_TEST = 10


def seeds_by_size():
    if "SEEDS" not in os.environ:
        return [(1, range(2)), (2, range(8)), (3, range(6)), (4, range(1))]
    seeds = range(*map(int, os.environ["SEEDS"].split(":")))
    return [(size, seeds[start:][:SEEDS_A_TEST]) for start in range(0, len(seeds), SEEDS_A_TEST) for size in (2, 3)]


def lengths(data):
    return [1 + 7 * index**2 % 11 for index in range(len(data))]


class Program:
    def __init__(self, draw, alone):
        self.draw, self.alone = draw, alone
        self.data = evaluation_data(draw, alone)

    def fit(self, path, callbacks):
        draw, habits = self.draw, self.draw.habits
        torch.manual_seed(draw.seed + (path is not None))
        strategy = {"split_batches": draw.split_batches, "transport": draw.transport}
        if draw.balance_by:
            strategy.update(balance_by=lengths, batch_cost=draw.balance_by)
        self.model = Model(habits)
        self.trainer = trainer(
            "auto" if self.alone else {**strategy, "shard_iterables": draw.source == "dealt stream"},
            devices=1 if self.alone else draw.size,
            max_epochs=3,
            accumulate_grad_batches=draw.accumulate,
            gradient_clip_val=0.5 if "clipping" in habits and "manual optimization" not in habits else None,
            num_sanity_val_steps=2,
            limit_val_batches=None if "validation" in habits else 0,
            callbacks=callbacks,
            enable_checkpointing=len(callbacks) > 1,
            **draw.limits,
        )
        self.trainer.fit(self.model, training_data(draw, self.alone, self.model), self.data, ckpt_path=path)
        return torch.cat([self.model.ending(), torch.tensor([self.trainer.global_step])])

    def evaluate(self):
        data = evaluation_data(self.draw, self.alone, self.draw.test_data)
        metrics = self.trainer.test(self.model, data, verbose=False)[0]
        return metrics, torch.cat(self.trainer.predict(self.model, self.data))


def in_one_process(draw):
    """The moment at which the ranks are to stop, and what they must end with."""
    program, moments = Program(draw, alone=True), Moments(ALL_HOOKS if draw.stop_by == "signal" else BETWEEN_STEPS)
    ending = program.fit(None, [moments])
    return int(draw.moment * len(moments.names)), (ending, *program.evaluate())


def stopped_and_resumed(draw, moment, folder):
    print(f"{draw}, stopping at moment {moment}")
    program = Program(draw, alone=False)
    if draw.stop_by == "signal":
        unbroken, path = None, terminate(program.fit, folder, moment, draw.seed % draw.size)
    else:
        unbroken, path = program.fit(None, [saving(folder, moment)]), folder / f"{moment}.ckpt"
    return unbroken, program.fit(path, []), *program.evaluate()


@pytest.mark.parametrize(("size", "seeds"), seeds_by_size(), ids=str)
def test_n_ranks_give_one_process_s_answer(size, seeds, tmp_path):
    draws = [Draw.from_seed(seed, size) for seed in seeds]
    moments, oracles = zip(*map(in_one_process, draws), strict=True)

    def work():
        return [stopped_and_resumed(d, m, tmp_path / str(d.seed)) for d, m in zip(draws, moments, strict=True)]

    failures = []
    for draw, moment, oracle, *by_rank in zip(draws, moments, oracles, *run_ranks(work, size), strict=True):
        unbroken, resumed, metrics, predictions = zip(*by_rank, strict=True)
        try:
            if draw.stop_by == "checkpoint":
                assert_all_equal(unbroken, oracle[0], 1e-9)
            assert_all_equal(resumed, oracle[0], 1e-9)
            assert list(metrics) == [pytest.approx(oracle[1])] * size
            assert_all_equal(predictions, oracle[2], 1e-9)
        except AssertionError as error:
            failures.append(f"{draw}, stopping at moment {moment}\n{error}")
    assert not failures, "\n".join(failures)
