"""torchmetrics' wrappers, compositions and collections give one process's values under the Trainer."""

from functools import partial

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.adapters.test_results import Recorder
from tests.metric_zoo import Zoo, assert_all_close
from tests.ranks import run_ranks
from tests.toys import Toy, loader, trainer

LOGGED = ("running mean", "running sum", "running accuracy", "running loss", "twice", "some batches", "composition")


class Fed(Toy):
    def __init__(self, method="update"):
        super().__init__()
        self.zoo, self.method = Zoo(), method

    def training_step(self, ids, index):
        self.zoo.feed(ids, errors := self.errors(ids), self.method)
        return errors.mean()


class Computing(Fed):
    def training_step(self, ids, index):
        loss = super().training_step(ids, index)
        self.seen.append({name: metric.compute() for name, metric in self.zoo.of_loss.items()})
        return loss

    def on_train_batch_end(self, outputs, ids, index):
        if index != 1:
            self.seen.append(self.zoo.values())

    def validation_step(self, ids, index):
        self.zoo.feed(ids, self.errors(ids), self.method)


class Logging(Fed):
    def training_step(self, ids, index):
        loss = super().training_step(ids, index)
        self.log_dict({name: self.zoo.named()[name] for name in LOGGED}, on_step=False, on_epoch=True)
        if self.method == "forward":
            self.log("step", self.zoo.of_labels["composition"], on_step=True, on_epoch=False)
        return loss

    validation_step = training_step


@pytest.mark.parametrize(
    ("method", "strategy", "count"),
    [("update", None, 13), ("forward", None, 16), ("forward", {"last_batch": "pad"}, 17)],
)
def test_computed_after_each_batch_and_after_the_call(method, strategy, count):
    def values(strategy, size):
        model, run = Computing(method), trainer(strategy, max_epochs=2)
        run.fit(model, loader(count, size), loader(13, size))
        return [*model.seen, model.zoo.values()]

    assert_all_close(run_ranks(partial(values, strategy, 2), 3), values("auto", 6))


@pytest.mark.parametrize("method", ["update", "forward"])
def test_logged(method):
    def values(strategy, size):
        run = trainer(strategy, max_epochs=2, logger=(recorder := Recorder()), log_every_n_steps=1)
        run.fit(Logging(method), loader(19, size))
        run.validate(Logging(method), loader(19, size), verbose=False)
        return recorder.rows

    assert_all_close(run_ranks(partial(values, None, 2), 3)[:1], values("auto", 6))


def test_a_logged_window_goes_through_a_checkpoint_to_fewer_ranks(tmp_path):
    def fit(strategy, size, path=None, **options):
        (run := trainer(strategy, **options)).fit(Logging(), loader(24, size), ckpt_path=path)
        return {name: run.callback_metrics[name] for name in LOGGED}

    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3)
    run_ranks(partial(fit, None, 2, callbacks=saving, enable_checkpointing=True), 3)
    assert_all_close(run_ranks(partial(fit, None, 3, tmp_path / "step=3.ckpt"), 2), fit("auto", 6))


@pytest.mark.interpreters
def test_the_caller_of_short_lived_ranks_gets_the_wrapped_states_once():
    def values(strategy, size, **options):
        model = Fed()
        for _ in range(2):
            trainer(strategy, **options).fit(model, loader(9, size))
        return model.zoo.values()

    assert_all_close([values("lockstep", 2, devices=2)], values("auto", 4))
