import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from lightning_lockstep import ParameterServerStrategy
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.parameter_server.selection import select
from tests.parameter_server.models import Rnn, loader, served

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


@pytest.mark.parametrize("remote", [[], None, [""], [3]])
def test_remote_must_name_something(remote):
    with pytest.raises(ConfigurationError, match="names no submodule"):
        ParameterServerStrategy(remote)


def test_a_module_inside_another_is_named_once():
    model = nn.Sequential(nn.Sequential(nn.Linear(1, 1)), nn.Linear(1, 1))
    assert list(select(model, ["0.0", "0"])) == ["0"]


def _tie(model):
    model.decoder.weight = model.embedding.weight


def _tie_data(model):
    model.decoder.weight.data = model.embedding.weight.data


def _hook(model):
    model.embedding.weight.register_hook(lambda gradient: gradient * 0)


def _alias(model):
    model.alias = model.embedding


def _half_meta(model):
    model.embedding.extra = nn.Parameter(torch.empty(1, device="meta"))


def _manual(model):
    model.automatic_optimization = False


def _own_backward(model):
    model.__class__ = type("Own", (Rnn,), {"backward": lambda self, loss: loss.backward()})


def _lbfgs(model):
    model.configure_optimizers = lambda: torch.optim.LBFGS(model.parameters())


@pytest.mark.parametrize(
    ("remote", "change", "options", "message"),
    [
        ("embeding", None, {}, "Did you mean 'embedding'"),
        ("decoder.weight", None, {}, "which is a parameter"),
        ("embedding", _tie, {}, "'embedding.weight'.*tied to 'decoder.weight'.*Add 'decoder' to remote"),
        ("embedding", _tie_data, {}, "tied to 'decoder.weight'"),
        ("embedding decoder", _tie_data, {}, "share their memory.*assigning the Parameter itself"),
        ("embedding", _hook, {}, "gradient hook on 'embedding.weight' would never run"),
        ("embedding", _alias, {}, "tied to 'alias.weight'"),
        ("embedding", _half_meta, {}, "cannot initialise"),
        ("embedding", _manual, {}, "manual optimization"),
        ("embedding", _own_backward, {}, "overrides `backward`"),
        ("embedding", _lbfgs, {}, "LBFGS"),
        ("embedding", None, {"plugins": [pl.plugins.MixedPrecision("16-mixed", "cpu")]}, "bf16-mixed"),
        ("embedding", None, {"callbacks": [pl.callbacks.StochasticWeightAveraging(0.1)]}, "StochasticWeightAveraging"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(remote, change, options, message):
    model = Rnn()
    if change:
        change(model)
    before = model.embedding.weight.clone()
    trainer = served(remote.split(), **options)
    with pytest.raises(ConfigurationError, match=message):
        trainer.fit(model, loader())
    assert trainer.global_step == 0
    assert torch.equal(model.embedding.weight, before)


def test_a_sharded_optimizer_is_refused():
    with pytest.raises(ConfigurationError, match="shard_optimizer=True"):
        ParameterServerStrategy(["embedding"], shard_optimizer=True)
