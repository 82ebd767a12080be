"""Stopping and validating happen on all ranks at the same step."""

from datetime import timedelta

import pytest
import torch

from tests.ranks import run_ranks
from tests.toys import (
    LIGHTNING,
    Toy,
    assert_all_equal,
    loader,
    trainer,
    transports_in_turn,
    weights,
)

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


def test_should_stop_on_one_rank_in_any_hook():
    def steps(strategy, size, hook):
        def stop(self, *args, **kwargs):
            if self.global_rank == self.trainer.world_size - 1:
                self.trainer.should_stop = True

        run = trainer(strategy, max_epochs=3, val_check_interval=2)
        run.fit(type("Stops", (Validates,), {hook: stop})(), loader(16, size), loader(4, size))
        return run.global_step, run.current_epoch

    results = run_ranks(lambda: [steps({"transport": "distributed"}, 2, hook) for hook in HOOKS])
    assert results == [[steps("auto", 4, hook) for hook in HOOKS]] * 2


@pytest.mark.parametrize(("accumulate", "transport"), transports_in_turn([1, 2]))
@pytest.mark.parametrize("ranks", [{1}, {0, 1}])
def test_minus_one_on_any_rank_ends_the_epoch_on_all(ranks, accumulate, transport):
    class Model(Toy):
        def on_train_batch_start(self, batch, index):
            return -1 if index == 2 and (self.global_rank in ranks or self.trainer.world_size == 1) else None

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def train(strategy, size):
        run, model = trainer(strategy, max_epochs=3, accumulate_grad_batches=accumulate), Model()
        run.fit(model, loader(16, size))
        return weights(model), (run.global_step, run.fit_loop.epoch_loop.batch_progress.state_dict())

    results, (expected, progress) = run_ranks(lambda: train({"transport": transport}, 2)), train("auto", 4)
    assert_all_equal([result[0] for result in results], expected)
    assert [result[1] for result in results] == [progress] * 2
    assert progress[0] == 6 // accumulate


@pytest.mark.skipif(LIGHTNING < (2, 6), reason="validation by the clock came with Lightning 2.6")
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
