"""Non-finite gradients, and replicas that drift."""

from types import SimpleNamespace

import pytest
import torch

from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.gradients.nonfinite import NonFiniteGuard
from lightning_lockstep.job.notices import Notices
from tests.gradients.wrappers import Bare, Handmade
from tests.ranks import run_ranks, try_ranks
from tests.toys import TRANSPORTS, Toy, assert_all_equal, fitted, loader, notices, plain, rank, trainer, weights


class Poisoned(Toy):
    fused = None

    def loss(self, ids):
        return super().loss(ids) * (float("nan") if 6 in ids else 1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1, fused=self.fused)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_raise_names_rank_and_step_before_any_weight_is_spoiled(transport):
    def train():
        model = Poisoned()
        with pytest.raises(RuntimeError, match=r"not finite .* in step 1, on rank 1 \(first in 'body.weight'\)"):
            fitted(model, loader(), {"transport": transport})
        return weights(model)

    assert_all_equal(run_ranks(train), plain(Poisoned(), [range(4)]))


def test_a_single_rank_is_guarded_too():
    (outcome,) = try_ranks(lambda: fitted(Poisoned(), loader()), 1)
    assert "in step 3, on rank 0 (first in 'body.weight')" in outcome.error


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_skip_leaves_the_step_out_and_says_so_once(transport):
    def train():
        with notices() as texts:
            return fitted(Poisoned(), loader(), {"transport": transport, "on_nonfinite": "skip"}, max_epochs=2), texts

    results = run_ranks(train)
    assert_all_equal([result[0] for result in results], plain(Poisoned(), [range(4), range(8, 11)] * 2))
    assert ["rank 1" in text for text in results[0][1]] == [True]


def test_skip_reaches_every_optimizer_that_one_backward_served():
    class Model(Poisoned):
        def build(self):
            self.automatic_optimization = False

        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters(), lr=0.1) for part in (self.body, self.head)]

        def training_step(self, ids, index):
            self.zero_grad()
            self.manual_backward(self.loss(ids))
            for optimizer in self.optimizers():
                optimizer.step()

    results = run_ranks(lambda: fitted(Model(), loader(), {"on_nonfinite": "skip"}))
    assert_all_equal(results, plain(Poisoned(), [range(4), range(8, 11)]))


def test_skip_reaches_the_optimizer_in_a_wrapper_that_runs_no_hooks():
    class Model(Poisoned):
        def configure_optimizers(self):
            return Bare(super().configure_optimizers())

    results = run_ranks(lambda: fitted(Model(), loader(), {"on_nonfinite": "skip"}))
    assert_all_equal(results, plain(Poisoned(), [range(4), range(8, 11)]))


def test_skip_is_refused_where_no_update_can_be_reached():
    class Model(Toy):
        def configure_optimizers(self):
            return Handmade(self.parameters())

    def train():
        found = fitted(Model(), loader(4))
        with pytest.raises(ConfigurationError, match=r"on_nonfinite='skip' cannot .* Handmade"):
            fitted(Model(), loader(), {"on_nonfinite": "skip"})
        return found

    first, second = run_ranks(train)
    assert torch.equal(first, second) and not torch.equal(first, weights(Toy()))


@pytest.mark.parametrize("runs_step_hooks", [True, False])
def test_an_error_that_is_put_off_spoils_the_weights_of_an_optimizer_without_hooks(runs_step_hooks):
    world = SimpleNamespace(defers_collectives=False, failed=False)
    agreement = SimpleNamespace(world=world, exchange=lambda name, value: [value])
    guard = NonFiniteGuard("raise", agreement, Notices(), lossy=False, raises_late=True)
    if not runs_step_hooks:
        guard.note_unguarded(object())
    assert not guard.has_spoiled_weights()
    guard.reject(step=0, findings=["weight"])
    assert guard.has_spoiled_weights() == (not runs_step_hooks)


def test_ignore_lets_it_through():
    assert run_ranks(lambda: fitted(Poisoned(), loader(), {"on_nonfinite": "ignore"}))[0].isnan().all()


def test_large_finite_gradients_are_no_error():
    class Steep(Toy):
        def loss(self, ids):
            return self.body.weight.sum() * 1e308

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    assert run_ranks(lambda: fitted(Steep(), loader(8)))[0].isfinite().all()


class RankDependentRate(Toy):
    def configure_optimizers(self):
        return torch.optim.Adam(
            [{"params": self.body.parameters()}, {"params": [self.head.weight], "lr": 0.1 + rank()}]
        )


class EditsOneWeight(Toy):
    def on_train_batch_end(self, outputs, batch, index):
        if (self.global_rank, index) == (1, 3):
            self.head.weight.data[0, 3] += 1e-9
        if index == 3 and hasattr(self, "path"):
            self.trainer.save_checkpoint(self.path)


@pytest.mark.parametrize(
    ("model", "shard", "when"),
    [
        (RankDependentRate, "auto", "the start of update 2 of this fit"),
        (RankDependentRate, False, "the start of update 2 of this fit"),
        (EditsOneWeight, "auto", "the optimizer step"),
        (EditsOneWeight, False, "the end of epoch 0"),
    ],
)
def test_drift_is_caught_at_the_next_comparison(model, shard, when):
    def train():
        built = model()
        built.body.requires_grad_(False)
        fitted(built, loader(20), {"shard_optimizer": shard})

    for outcome in try_ranks(train):
        assert f"{when}: parameter 'head.weight'" in outcome.error


def test_drift_is_caught_before_a_checkpoint(tmp_path):
    def train():
        model = EditsOneWeight()
        model.path = tmp_path / "drifted.ckpt"
        trainer().fit(model, loader(20))

    assert all("drifted apart, as found at save_checkpoint" in outcome.error for outcome in try_ranks(train))
    assert not list(tmp_path.iterdir())
