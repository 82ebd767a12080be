"""Weights that change outside the optimizer: random ones from a hook, and all others by `on_drift`."""

import random

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_lockstep import LockstepStrategy, ParameterServerStrategy
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.gradients import drift
from tests.adapters.test_budget import costs, samples
from tests.ranks import run_ranks, try_ranks
from tests.toys import Toy, assert_all_equal, features, fitted, loader, notices, rank, trainer, weights, world_size

SHARDED = {"shard_optimizer": True, "transport": "distributed"}


class Adam(Toy):
    def validation_step(self, ids, index):
        self.log("loss", self.loss(ids))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


def reset(model):
    model.head.reset_parameters()


def through_data(model):
    model.head.weight.data.normal_()


def by_numpy(model):
    model.body.bias.data.copy_(torch.from_numpy(np.random.rand(4)))


def one_unit_and_its_state(model):
    unit = random.randrange(4)
    nn.init.normal_(model.body.weight[unit])
    model.trainer.optimizers[0].state[model.body.weight]["exp_avg"][unit] = 0


def by_chance(model):
    if torch.rand(()) < 0.4:
        reset(model)


def new_frozen_layer(model):
    model.extra = nn.Linear(2, 2).double().requires_grad_(False)


def saving(model):
    reset(model)
    model.trainer.save_checkpoint("redrawn.ckpt")


# A hook, its edit, and the global steps at which it makes it. An epoch has four.
REDRAWS = [
    ("on_fit_start", reset, [0]),
    ("on_train_start", through_data, [0]),
    ("on_train_epoch_start", by_numpy, [0, 4]),
    ("on_train_epoch_end", one_unit_and_its_state, [4]),
    ("on_train_epoch_end", new_frozen_layer, [4]),
    ("on_train_epoch_end", saving, [4, 8]),
    ("on_validation_epoch_start", reset, [4]),
    ("on_validation_end", through_data, [4]),
    ("on_train_end", reset, [8]),
    ("on_train_batch_end", reset, [6]),
    ("on_train_batch_end", by_chance, range(9)),
    ("on_train_batch_end", through_data, range(9)),
    ("on_train_batch_start", reset, [4]),
    ("on_train_batch_start", through_data, [1, 6]),
    ("on_before_optimizer_step", reset, [5]),
]


def redrawn(hook, edit, steps, strategy, ranks, in_callback=False, kind=Adam):
    def act(model):
        if model.global_step in steps:
            edit(model)

    L.seed_everything(1, verbose=False)
    model = kind() if in_callback else type("Redrawing", (kind,), {hook: lambda self, *_: act(self)})()
    callbacks = [LambdaCallback(**{hook: lambda _, model, *rest: act(model)})] if in_callback else []
    run, size = trainer(strategy, max_epochs=2, callbacks=callbacks), 6 // ranks
    with notices() as told:
        run.fit(model, loader(19, size, shuffle=True), loader(5, size))
    return torch.cat([weights(model), run.callback_metrics["loss"].reshape(1)]), told


@pytest.mark.parametrize(("size", "strategy", "cases"), [(3, {}, REDRAWS), (2, SHARDED, REDRAWS[3::2])])
def test_weights_that_a_hook_draws_are_one_process_s(size, strategy, cases, tmp_path, monkeypatch):
    def fit_all(strategy, ranks):
        return [redrawn(*each, strategy, ranks, (number + size) % 2) for number, each in enumerate(cases)]

    monkeypatch.chdir(tmp_path)
    found = run_ranks(lambda: fit_all(strategy, size), size)
    for case, (expected, _), *by_rank in zip(cases, fit_all("auto", 1), *found, strict=True):
        assert by_rank[0][1] == [], case
        assert by_rank[0][0].tolist() == pytest.approx(expected.tolist(), rel=1e-5), case
        assert_all_equal([values[:-1] for values, _ in by_rank], expected[:-1])


def test_a_hook_that_draws_in_every_batch_costs_no_collective():
    class Noisy(Toy):
        def on_train_batch_end(self, *_):
            torch.rand(700), random.random(), np.random.rand()

    assert run_ranks(lambda: costs(Noisy, loader(samples()))) == [{3}] * 2


def test_a_callback_s_attributes_are_left_alone():
    class Plain(L.Callback):
        def on_train_epoch_end(self, trainer, model):
            model.seen = list(vars(self))

    def work():
        fitted(model := Toy(), loader(), callbacks=[Plain()])
        return set(model.seen) - {"log", "log_dict"}  # which Lightning adds

    assert run_ranks(work) == [set()] * 2


@pytest.mark.parametrize("count", [2, 7, 1024, 5000])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_a_checksum_notices_a_permutation(count, dtype):
    rows = torch.randn(count, 4, generator=torch.Generator().manual_seed(0)).to(dtype)
    orders = [torch.arange(count).roll(1), torch.arange(count).flip(0), [1, 0, *range(2, count)]]
    others = [rows[order] for order in orders] + [rows.flip(1)]
    own, *permuted = drift.checksums([rows, *others])
    assert own not in permuted
    assert drift.checksums([rows.clone()]) == [own]


@pytest.mark.parametrize("strategy", [{"shard_optimizer": False}, {}])
def test_rows_that_one_rank_has_permuted_are_drift(strategy):
    class Permutes(Adam):
        def on_train_batch_end(self, outputs, ids, index):
            if (self.global_rank, index) == (1, 4):
                self.body.weight.data.copy_(self.body.weight.data.flip(0))

    for outcome in try_ranks(lambda: fitted(Permutes(), loader(28), strategy)):
        assert "parameter 'body.weight'" in outcome.error


class FromFirstBatch(Adam):
    """As ActNorm does. Its hook draws random numbers, which must not excuse that."""

    def on_train_batch_start(self, ids, index):
        torch.rand(())

    def training_step(self, ids, index):
        if self.global_step == 0:
            self.body.bias.data[:3] = -features(ids).mean(0)
        return self.loss(ids)


def test_drift_in_the_first_step_is_raised_at_once_and_names_the_option():
    for outcome in try_ranks(lambda: fitted(FromFirstBatch(), loader(400))):
        assert "as found at update 1 of this fit: parameter 'body.bias' differs" in outcome.error
        assert "on_drift='resync'" in outcome.error


class FromFirstBatchInHook(Adam):
    def on_train_batch_start(self, ids, index):
        if self.global_step == 0:
            self.body.bias.data[:3] = -features(ids[:2]).mean(0)


class EditsLate(Adam):
    def on_train_batch_end(self, outputs, ids, index):
        if self.global_rank == 1 and index == 4:
            self.head.weight.data += 1


class EditsGradients(Adam):
    def on_before_optimizer_step(self, optimizer):
        self.head.weight.grad += rank()


def test_resync_gives_all_ranks_the_weights_and_optimizer_state_of_rank_0():
    def fit(kind, strategy, ranks):
        model, run = kind(), trainer(strategy, max_epochs=2)
        with notices() as told:
            run.fit(model, loader(37, 6 // ranks))
        state = [value.flatten().double() for each in run.optimizers[0].state.values() for value in each.values()]
        return torch.cat([weights(model), *state]), told

    exact = [(FromFirstBatchInHook, {}), (EditsGradients, {}), (EditsGradients, {"shard_optimizer": False})]
    cases = [*exact, (FromFirstBatch, SHARDED), (EditsLate, SHARDED), (EditsLate, {"shard_optimizer": False})]
    found = run_ranks(lambda: [fit(kind, {"on_drift": "resync", **own}, world_size()) for kind, own in cases], 3)
    for case, *by_rank in zip(cases, *found, strict=True):
        expected = fit(case[0], "auto", 1)[0] if case in exact else by_rank[0][0]
        assert_all_equal([values for values, _ in by_rank], expected)
        assert [["on_drift='resync'" in text for text in told] for _, told in by_rank] == [[True], [], []], case


def test_warn_says_so_once_and_goes_on():
    def work():
        with notices() as told:
            return fitted(FromFirstBatch(), loader(), {"on_drift": "warn"}, max_epochs=2), told

    (first, told), (second, _) = run_ranks(work)
    assert not torch.equal(first, second)
    assert ["'body.bias'" in text and "on_drift='warn'" in text for text in told] == [True]


def test_the_option_is_checked():
    assert ParameterServerStrategy(["head"], on_drift="resync").options.on_drift == "resync"
    with pytest.raises(ConfigurationError, match="on_drift='ignore' is not valid: use one of 'raise', 'warn'"):
        LockstepStrategy(on_drift="ignore")
