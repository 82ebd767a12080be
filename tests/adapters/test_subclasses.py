"""Lightning's loops are subclassed for one call, and the user's module stays as good as it was."""

import pickle

import lightning as L
import pytest
from lightning.pytorch.utilities.model_helpers import is_overridden

from tests.moments import ALL_HOOKS
from tests.ranks import run_ranks
from tests.toys import Toy, loader, trainer

HOOKS = [name for name in dir(L.LightningModule) if name.startswith("on_") and name != "on_gpu"]


class Validating(Toy):
    def validation_step(self, ids, index):
        self.log("loss", self.loss(ids))

    def on_train_batch_start(self, ids, index):
        pass

    def on_train_epoch_end(self):
        pass


def test_is_overridden_answers_during_a_fit_as_it_does_before():
    def answers(module):
        return {name: is_overridden(name, module) for name in (*HOOKS, "log", "all_gather", "training_step")}

    class Model(Validating):
        def on_train_batch_end(self, *_):
            self.during = answers(self)

    def work():
        before = answers(model := Model())
        trainer({"on_oom": "split"}).fit(model, loader(), loader())
        return model.during == before

    assert run_ranks(work) == [True, True]


def test_rank_0_alone_may_call_the_module_s_own_hooks():
    class OwnEvaluation(L.Callback):
        def on_train_batch_start(self, run, module, ids, index):
            if run.is_global_zero:
                module.on_train_batch_start(ids, index)
                for name in ("start", "epoch_start", "epoch_end", "end"):
                    getattr(module, f"on_validation_{name}")()
                module.on_train_epoch_start()
                module.on_train_epoch_end()

    def work():
        (run := trainer(callbacks=[OwnEvaluation()], max_epochs=2)).fit(Validating(), loader(), loader())
        return run.global_step

    assert run_ranks(work) == [6, 6]


@pytest.mark.parametrize("options", [{}, {"val_check_interval": 2, "num_sanity_val_steps": 1}])
def test_hooks_come_in_one_process_s_order_and_with_its_counters(options):
    def calls(strategy, size):
        noted = []

        def note(name, run, *args, **kwargs):
            loop = run.fit_loop
            noted.append((name, loop.epoch_progress.state_dict(), loop.epoch_loop._batches_that_stepped))

        callback = L.Callback()
        for name in (*ALL_HOOKS, "on_before_zero_grad", "on_before_backward", "on_after_backward", "on_train_end"):
            setattr(callback, name, lambda *args, name=name, **kwargs: note(name, *args))
        trainer(strategy, callbacks=[callback], max_epochs=2, **options).fit(
            Validating(), loader(12, size), loader(4, size)
        )
        return noted

    assert run_ranks(lambda: calls(None, 2)) == [calls("auto", 4)] * 2


def test_the_loops_keep_their_names_pickle_as_lightning_s_and_are_lightning_s_afterwards():
    def parts(run):
        loop = run.fit_loop.epoch_loop
        return [run.fit_loop, loop, loop.val_loop, loop._results, run._logger_connector, run._checkpoint_connector]

    class Model(Validating):
        def on_validation_end(self):
            self.names = [type(part).__name__ for part in parts(self.trainer)]
            self.pickled = pickle.dumps(self.trainer.fit_loop.epoch_loop.val_loop._results)

    def work():
        run = trainer()
        before = [(type(part), set(vars(part))) for part in parts(run)]
        run.fit(model := Model(), loader(), loader())
        assert model.names == [kind.__name__ for kind, _ in before]
        assert b"lightning_lockstep" not in model.pickled and list(pickle.loads(model.pickled)) == [
            "validation_step.loss"
        ]
        return [(type(part), set(vars(part))) for part in parts(run)] == before

    assert run_ranks(work) == [True, True]
