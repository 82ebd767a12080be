"""A Trainer with a server, against the same Trainer in one process."""

import gc
import math
from itertools import islice

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.distributed import rpc
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lightning_lockstep import gather
from lightning_lockstep.errors import ConfigurationError, LockstepWarning, NonFiniteGradientError
from lightning_lockstep.experiments.benchmark import rpc_loop
from tests.parameter_server.models import WORDS, Rnn, alone, loader, served
from tests.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
EXACT = {"rtol": 0, "atol": 0}


def fit_both(kind, remote=("embedding", "decoder"), devices=1, tolerance=None, samples=11, **options):
    expected, model = kind(), kind()
    torch.manual_seed(1)
    reference = alone(**options)
    reference.fit(expected, loader(2 * devices, samples))
    torch.manual_seed(1)
    trainer = served(remote, devices=devices, **options)
    trainer.fit(model, loader(2, samples))
    assert_close(model.state_dict(), expected.state_dict(), **tolerance or {})
    assert_close(
        trainer.optimizers[0].state_dict()["state"], reference.optimizers[0].state_dict()["state"], **tolerance or {}
    )
    return model


class Contrastive(Rnn):
    """It gathers a remote module's output and a local one's, and calls a remote module on gathered rows."""

    def loss(self, batch):
        gather(self.embedding(batch[0]))  # which the loss does not use
        left = gather(self.embedding(batch[1][:, 0]))
        right = gather(self.lstm(self.embedding(batch[0]))[0][:, -1])
        similarities = self.decoder(left) @ self.decoder(right).T
        return nn.functional.cross_entropy(similarities, torch.arange(len(left)))


class SumsGathered(Rnn):
    """The loss is a sum over a remote module's output, which has a row for each token of all ranks."""

    def loss(self, batch):
        states = gather(self.lstm(self.embedding(batch[0]))[0])
        tokens = states.flatten(0, 1)
        return (self.decoder(tokens) * self.decoder(tokens.tanh())).sum() / 100


@pytest.mark.parametrize("kind", [Contrastive, SumsGathered])
def test_a_loss_over_gathered_rows_equals_one_processs(kind, recwarn):
    fit_both(kind, devices=2, precision="64-true", max_epochs=1, samples=9)
    assert not [str(each.message) for each in recwarn if each.category is LockstepWarning]


def test_one_trainer_equals_one_process_bit_for_bit():
    fit_both(Rnn, tolerance=EXACT)
    assert not rpc.api._is_current_rpc_agent_set()


@pytest.mark.parametrize(
    ("devices", "options"),
    [
        (2, {}),
        (3, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05}),
        (1, {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value", "precision": "64-true"}),
        (1, {"precision": "bf16-mixed"}),
    ],
)
def test_trainers_equal_one_process_at_their_joint_batch(devices, options):
    kind = NoRecurrence if "bf16" in options.get("precision", "") else Rnn  # not every CPU has an LSTM in bf16
    model = fit_both(kind, devices=devices, **options)
    (batch,) = loader(11)
    assert model.loss(batch) < kind().loss(batch)


class NoRecurrence(Rnn):
    def build(self):
        self.lstm = None

    def forward(self, tokens):
        return self.decoder(self.embedding(tokens))


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare = nn.Linear(6, WORDS), nn.Linear(6, 2)

    def forward(self, states, *, ignored):
        return {"scores": self.used(states), "spare": self.spare(states)}


class LooseEnds(Rnn):
    """Each of these leaves Distributed Autograd waiting for a gradient that never comes."""

    def build(self):
        self.decoder, self.aside = Heads(), nn.Linear(6, 6)

    def forward(self, tokens):
        states, _ = self.lstm(self.embedding(tokens).mul_(2))
        self.embedding(tokens).sum().item()
        with torch.no_grad():
            self.decoder(states, ignored=states)
        return self.decoder(states, ignored=self.aside(states))["scores"]

    def training_step(self, batch, index):
        loss = self.loss(batch)
        return None if index == 1 else loss


@pytest.mark.filterwarnings("ignore::lightning_lockstep.errors.LockstepWarning", "ignore:.*returned `None`")
def test_unused_outputs_and_inputs_neither_hang_nor_decay():
    model = fit_both(LooseEnds, ["embedding", "lstm", "decoder"], tolerance=EXACT)
    assert torch.equal(model.decoder.spare.weight, LooseEnds().decoder.spare.weight)


class Stateful(Rnn):
    def build(self):
        layers = nn.Dropout(0.3), nn.BatchNorm1d(4), nn.utils.parametrizations.weight_norm(nn.Linear(6, WORDS))
        self.decoder = nn.Sequential(*layers)
        self.embedding.weight.requires_grad_(False)

    def forward(self, tokens):
        return self.decoder(nn.functional.dropout(self.lstm(self.embedding(tokens))[0], 0.2, self.training))

    def on_train_epoch_end(self):
        self.decoder[0].p = 0.1
        self.embedding.requires_grad_(True)


@pytest.mark.filterwarnings("ignore::lightning_lockstep.errors.LockstepWarning")
def test_modes_randomness_buffers_attributes_and_freezing_reach_the_server():
    model = fit_both(Stateful, tolerance=EXACT)
    assert served().validate(model, loader(), verbose=False) == alone().validate(model, loader(), verbose=False)


class Tied(Rnn):
    """Ties within the server, a weight used outside its module, recomputation, and an optimizer with early state."""

    def build(self):
        self.decoder.weight = self.embedding.weight

    def forward(self, tokens):
        return checkpoint(super().forward, tokens, use_reentrant=False)

    def training_step(self, batch, index):
        assert next(self.parameters()).new_zeros(1).device == self.device
        return self.loss(batch) + 0.1 * self.decoder.bias.pow(2).sum()

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), lr=0.1, initial_accumulator_value=0.2)


def test_ties_direct_use_and_recomputation():
    model = fit_both(Tied, devices=2)
    assert model.decoder.weight is model.embedding.weight


def test_an_optimizer_that_outlives_the_call_keeps_its_state():
    models = Rnn(), Rnn()
    for model, new_trainer in zip(models, (alone, served), strict=True):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
        model.configure_optimizers = lambda optimizer=optimizer: optimizer
        for _ in range(2):
            new_trainer(max_epochs=1).fit(model, loader())
    assert_close(*(model.state_dict() for model in models), **EXACT)


class Sparse(Rnn):
    def __init__(self):
        super().__init__(sparse=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3)


def test_sparse_gradients():
    fit_both(Sparse, devices=2)


def test_evaluation_and_prediction_on_two_trainers():
    model, trainer = Rnn(), served(devices=2)
    trainer.fit(model, loader(2), loader(2))
    (expected,) = alone().test(model, loader(), verbose=False)
    assert trainer.callback_metrics["loss"].item() == pytest.approx(expected["loss"])
    assert trainer.test(model, loader(2), verbose=False) == [pytest.approx(expected)]
    assert_close(torch.cat(trainer.predict(model, loader(2))), torch.cat(alone().predict(model, loader())))


class Deferred(Rnn):
    """Its table is larger than one piece of a transfer."""

    def __init__(self, device="meta"):
        super().__init__()
        self.embedding = nn.Embedding(200_000, 6, device=device)

    def on_train_batch_end(self, *_):
        if self.embedding.weight.is_meta:
            held = [t for t in gc.get_objects() if type(t) in (torch.Tensor, nn.Parameter) and not t.is_meta]
            self.largest = max(t.numel() for t in held if id(t) not in self.older)


def test_checkpoints_are_plain_and_resume_either_way(tmp_path):
    expected = Deferred("cpu")
    alone(max_epochs=3).fit(expected, loader())
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "served")
    first = Deferred("cpu")
    first.older = ()
    served(max_epochs=1, devices=2, enable_checkpointing=True, callbacks=[saver]).fit(first, loader(2))
    middle = alone(max_epochs=2)
    middle.fit(Deferred("cpu"), loader(), ckpt_path=tmp_path / "served.ckpt")
    middle.save_checkpoint(tmp_path / "plain.ckpt")
    last, trainer = Deferred(), served(max_epochs=3)
    last.older = ()
    trainer.fit(last, loader(), ckpt_path=tmp_path / "plain.ckpt")
    assert_close(last.state_dict(), expected.state_dict())
    trainer.save_checkpoint(tmp_path / "after.ckpt")
    saved = torch.load(tmp_path / "after.ckpt", weights_only=True)
    assert_close(saved["state_dict"], expected.state_dict())
    assert len(saved["optimizer_states"][0]["state"]) == len(list(expected.parameters()))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_trainer_holds_neither_the_table_nor_its_optimizer_state(device):
    gc.collect()
    older = [t for t in gc.get_objects() if type(t) in (torch.Tensor, nn.Parameter)]
    model = Deferred(device)
    model.older = {id(t) for t in older}
    served(max_steps=2).fit(model, loader())
    assert model.largest < 10_000  # a random generator's state is the largest
    assert model.embedding.weight.std().item() == pytest.approx(1, abs=0.05)


class Spoiled(Rnn):
    """Only the server sees the infinity: it comes from the decoder's bias."""

    def training_step(self, batch, index):
        spoil = math.inf if index == 1 and self.global_rank == self.trainer.world_size - 1 else 0.0
        return self.loss(batch) + (self.decoder.bias * spoil).sum()


class Skipping(Rnn):
    def training_step(self, batch, index):
        return None if index == 1 else self.loss(batch)


@pytest.mark.filterwarnings("ignore:.*returned `None`")
def test_a_gradient_that_is_not_finite_on_the_server_stops_or_skips_both_sides():
    with pytest.raises(NonFiniteGradientError, match=r"rank 1 \(first in 'decoder.bias'\)"):
        served(devices=2).fit(Spoiled(), loader(2))
    model, expected = Spoiled(), Skipping()
    with pytest.warns(LockstepWarning, match="skipped"):
        served(devices=2, strategy={"on_nonfinite": "skip"}).fit(model, loader(2))
    alone().fit(expected, loader(4))
    assert_close(model.state_dict(), expected.state_dict())


def test_an_optimizer_that_evaluates_the_loss_twice_is_refused():
    class Twice(torch.optim.SGD):
        def step(self, closure=None):
            if closure is not None:  # the server's twin has none
                closure()
                closure()

    model = Rnn()
    model.configure_optimizers = lambda: Twice(model.parameters(), lr=0.1)
    with pytest.raises(ConfigurationError, match="Twice evaluates the loss several times a step"):
        served().fit(model, loader())


def test_clipping_by_hand_is_reported_and_an_edit_in_place_refused():
    class ByHand(Rnn):
        def on_before_optimizer_step(self, optimizer):
            nn.utils.clip_grad_norm_(self.parameters(), 1.0)

        def on_train_batch_end(self, *_):
            self.decoder.weight.data.clamp_(-1, 1)

    with (
        pytest.warns(LockstepWarning, match="covers only the trainers' parameters"),
        pytest.raises(ConfigurationError, match=r"'decoder\.weight' is on the parameter server.*edit in place"),
    ):
        served().fit(ByHand(), loader())


def test_a_checkpoint_between_the_batches_of_one_update_resumes(tmp_path):
    class Saving(Rnn):
        def on_train_batch_end(self, outputs, batch, index):
            if (self.current_epoch, index) == (1, 0):
                self.trainer.save_checkpoint(tmp_path / "half.ckpt")

    expected, model = Saving(), Rnn()
    served(devices=2, accumulate_grad_batches=2).fit(expected, loader(2))
    served(devices=2, accumulate_grad_batches=2).fit(model, loader(2), ckpt_path=tmp_path / "half.ckpt")
    assert_close(model.state_dict(), expected.state_dict())


def test_one_trainer_equals_a_distributed_optimizer_loop():
    size = rpc_loop.Size(rows=20, words=11, width=4, batch=3, context=5)
    model = rpc_loop.Model(size)
    expected, _ = run_ranks(lambda: rpc_loop.plain_loop(model, islice(size.loader(), 8), lambda: True))
    before = model.embedding.weight.clone()
    served(max_steps=8).fit(model, size.loader())
    assert not torch.equal(model.embedding.weight, before)
    assert_close(model.state_dict(), expected)
