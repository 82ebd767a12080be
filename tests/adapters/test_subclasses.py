"""Lightning's loops are subclassed for one call, and the user's module stays as good as it was."""

import pickle

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loops import _AutomaticOptimization, _FitLoop
from lightning.pytorch.utilities.model_helpers import is_overridden

from tests.moments import ALL_HOOKS
from tests.ranks import run_ranks
from tests.toys import Toy, fitted, loader, trainer, weights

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


def test_the_user_s_own_subclasses_of_loops_still_run():
    def work():
        calls = []

        class Fit(_FitLoop):
            def on_advance_end(self):
                calls.append("epoch")
                super().on_advance_end()

        class Automatic(_AutomaticOptimization):
            def _training_step(self, kwargs):
                calls.append("step")
                return super()._training_step(kwargs)

        run = trainer()
        run.fit_loop = Fit(run, max_epochs=1)
        run.fit_loop.epoch_loop.automatic_optimization = Automatic(run)
        run.fit(model := Toy(), loader(7))
        return calls, weights(model)

    for calls, found in run_ranks(work):
        assert calls == ["step", "step", "epoch"]
        torch.testing.assert_close(found, fitted(Toy(), loader(7, 4), "auto"))


def test_a_module_s_own_log_may_have_other_names_for_its_arguments():
    class Model(Toy):
        def log(self, key, number):
            super().log(f"train/{key}", number)

        def training_step(self, ids, index):
            self.log(key="mean", number=ids.double().mean())
            return self.loss(ids)

    def work():
        (run := trainer()).fit(Model(), loader(3))
        return float(run.callback_metrics["train/mean"])

    assert run_ranks(work) == [1.0, 1.0]


def test_rank_0_alone_may_ask_a_model_checkpoint_what_it_monitors(tmp_path):
    class Asking(ModelCheckpoint):
        def on_train_epoch_end(self, run, module):
            super().on_train_epoch_end(run, module)
            if run.is_global_zero:
                self.name = self.format_checkpoint_name(self._monitor_candidates(run))

    def work():
        trainer(callbacks=[callback := Asking(tmp_path)], enable_checkpointing=True).fit(Toy(), loader(8))
        return getattr(callback, "name", None)

    assert run_ranks(work) == [str(tmp_path / "epoch=0-step=2.ckpt"), None]
