"""Stopping and validating happen on all ranks at the same step."""

import time
from datetime import timedelta

import pytest

from lightning_lockstep.health.stragglers import Lateness, describe_straggler
from tests.ranks import run_ranks
from tests.toys import TRANSPORTS, Toy, loader, notices, trainer

HOOKS = [
    *("setup", "on_fit_start", "on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_after_backward"),
    *(
        "on_train_batch_end",
        "on_validation_start",
        "on_validation_batch_end",
        "on_validation_end",
        "on_train_epoch_end",
    ),
]


class Validates(Toy):
    def validation_step(self, ids, index):
        pass


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_should_stop_on_one_rank_in_any_hook(transport):
    def steps(strategy, size, hook):
        def stop(self, *args, **kwargs):
            if self.global_rank == self.trainer.world_size - 1:
                self.trainer.should_stop = True

        run = trainer(strategy, max_epochs=3, val_check_interval=2)
        run.fit(type("Stops", (Validates,), {hook: stop})(), loader(16, size), loader(4, size))
        return run.global_step, run.current_epoch

    results = run_ranks(lambda: [steps({"transport": transport}, 2, hook) for hook in HOOKS])
    assert results == [[steps("auto", 4, hook) for hook in HOOKS]] * 2


def test_minus_one_on_one_rank_ends_the_epoch_on_all():
    class Model(Toy):
        def on_train_batch_start(self, batch, index):
            return -1 if (self.global_rank, index) == (1, 2) else None

    def steps():
        run = trainer(max_epochs=2)
        run.fit(Model(), loader(16))
        return run.global_step

    assert run_ranks(steps) == [4, 4]


def test_validation_by_the_clock_follows_the_first_rank_whose_time_has_come():
    class Model(Validates):
        def on_train_batch_end(self, outputs, batch, index):
            if (self.global_rank, index) == (1, 1):
                self.trainer._last_val_time -= 7200

        def on_validation_start(self):
            self.validated_at = [*getattr(self, "validated_at", []), self.global_step]

    def fit():
        model = Model()
        trainer(val_check_interval=timedelta(hours=1)).fit(model, loader(16), loader(4))
        return model.validated_at

    assert run_ranks(fit) == [[2], [2]]


def test_a_steadily_slower_rank_is_named():
    class Model(Toy):
        def on_train_batch_start(self, batch, index):
            time.sleep(0.15 * (self.global_rank == 1))

    def fit():
        with notices() as texts:
            trainer().fit(Model(), loader(40))
        return texts

    assert ["Rank 1 was the slowest" in text for text in run_ranks(fit)[0]] == [True]


def test_ranks_that_take_turns_being_slow_or_cost_little_are_not_named():
    alternating, slight = [Lateness(), Lateness()], [Lateness(), Lateness()]
    for step in range(100):
        for rank in range(2):
            alternating[rank].note((step + rank) % 2, 1, 2)
            slight[rank].note([0.01, 0][rank], 0.01, 2)
    assert describe_straggler(alternating, 100) is None
    assert describe_straggler(slight, 100) is None
    assert "cost 1.0 s of 2.0 s" in describe_straggler(slight, 2)
