"""A call is split only if that gives one device's result, and finding out leaves no trace."""

import copy
import random
from collections import defaultdict

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from lightning_lockstep import LockstepWarning
from lightning_lockstep.data_parallel.isolation import process_left_alone
from tests.data_parallel.helpers import Calls, assert_as_one_device, splitting, unproven
from tests.toys import notices

pytestmark = pytest.mark.filterwarnings("error::lightning_lockstep.LockstepWarning")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def around_a_layer(function):
    model = Calls(function)
    model.net = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    return model


def rows_seen_by(layer):
    rows = []
    layer.register_forward_hook(lambda _, args, output: rows.append(len(output)))
    return rows


COMBINING = {
    "two views": lambda self, x: self.net(torch.cat([x, x + 1])),
    "views from the step": lambda self, x: torch.cat(self.net(x).chunk(2)[::-1]),
    "similarities": lambda self, x: self.net(x) @ self.net(x).T,
    "centring": lambda self, x: self.net(x) - self.net(x).mean(0),
    "softmax over samples": lambda self, x: self.net(x).softmax(0),
    "neighbours": lambda self, x: self.net(x).roll(1, 0),
    "row numbers": lambda self, x: (self.net(x), (x > 0).nonzero()),
    "positions": lambda self, x: self.net(x) * torch.arange(len(x))[:, None],
    "batch size": lambda self, x: self.net(x) / len(x),
    "sum": lambda self, x: self.net(x).sum(),
    "maximum": lambda self, x: self.net(x).max(),
    "masked mean": lambda self, x: self.net(x)[x > 0].mean(),
    "fixed size": lambda self, x: self.net(x).view(4, -1),
    "faint": lambda self, x: 1 + 1e-3 * self.net(torch.cat([x, -x])),
    "masked": lambda self, x: self.net(torch.cat([x, -x])).index_fill(1, torch.tensor(0), -1e9),
    "jvp inside": lambda self, x: torch.func.jvp(lambda x: x.sin(), (self.net(x),), (x,))[1],
}


@pytest.mark.parametrize("samples", [4, 12])
@pytest.mark.parametrize("name", COMBINING)
def test_a_forward_that_combines_samples_gives_one_devices_result(name, samples):
    with pytest.warns(LockstepWarning, match="'self' cannot be split.*submodules are split") as caught:
        assert_as_one_device(around_a_layer(COMBINING[name]), torch.randn(samples, 3))
    assert sum(warning.category is LockstepWarning for warning in caught) == 1


@pytest.mark.parametrize("parallelize", [None, ["self"]])
def test_the_submodules_are_split_instead_and_the_user_is_told_once(parallelize):
    model = around_a_layer(COMBINING["two views"])
    rows = rows_seen_by(model.net[0])
    with notices() as told, splitting(model, parallelize=parallelize):
        model(torch.randn(7, 3))
        model(torch.randn(6, 3))
    assert (rows, len(told)) == ([7, 7, 6, 6], 1)


def test_only_the_module_at_fault_is_named():
    model = nn.Sequential(around_a_layer(COMBINING["centring"]), nn.Linear(3, 3))
    with notices() as told:
        assert_as_one_device(model, torch.randn(7, 3))
    assert [str(notice).split(":")[0] for notice in told] == ["The call to '0' cannot be split"]


def deep(norm):
    return nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(64, 64), norm(64), nn.ReLU())))


def test_rounding_in_a_deep_network_neither_raises_an_alarm_nor_hides_a_fault():
    model, x = deep(nn.BatchNorm1d), torch.randn(8, 64)
    rows = rows_seen_by(model[0])
    with splitting(model):
        model(x)
    assert rows == [4, 4]

    model = Calls(COMBINING["two views"])
    model.net = deep(nn.Identity)
    with pytest.warns(LockstepWarning, match="cannot be split"), torch.autocast("cpu"), splitting(model):
        model(x)


def test_a_module_that_differentiates_inside_is_split():
    def slope(self, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(self.net(x).sum(), x, create_graph=True)[0]

    assert_as_one_device(around_a_layer(slope), torch.randn(7, 3))


def test_a_module_that_needs_autocast_is_split():
    model = nn.Sequential(nn.Linear(3, 3))
    rows = rows_seen_by(model[0])
    with torch.autocast("cpu"), splitting(model):
        model(torch.randn(8, 3).bfloat16())
    assert rows == [4, 4]


def test_each_kind_of_call_is_proved_once():
    rows = []
    model = around_a_layer(lambda self, x, views: rows.append(len(x)) or self.net(x.repeat(views, 1)))
    x = torch.randn(8, 3)
    expected = model(x, 2)
    rows.clear()
    with pytest.warns(LockstepWarning, match="cannot be split"), splitting(model):
        model(x, 1)
        model(x, 1)
        assert rows == [5, 3, 2, 4, 4, 4, 4]
        torch.testing.assert_close(model(x, 2), expected)


def test_a_last_layer_of_zeros_hides_nothing():
    model = around_a_layer(COMBINING["two views"])
    for parameter in model.net.parameters():
        nn.init.zeros_(parameter)
    with pytest.warns(LockstepWarning, match="cannot be split"):
        assert_as_one_device(model, torch.randn(8, 3))


def noisy_layers():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.5), nn.RReLU(), nn.AlphaDropout(0.2))


@pytest.mark.parametrize("function", [COMBINING["two views"], lambda self, x: self.net(x + x[torch.randperm(len(x))])])
def test_chance_and_batch_norm_hide_nothing(function):
    model = Calls(function)
    model.net = noisy_layers()
    with pytest.warns(LockstepWarning, match="'self' cannot be split") as caught, splitting(model):
        model(torch.randn(8, 3))
    assert len(caught) == 1


def draws_until_content(self, x):
    while torch.rand(()) > 0.5:
        pass
    return x


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_chance_and_batch_norm_raise_no_false_alarm(mode):
    def forward(self, x):
        x = self.net(x) + torch.randn_like(x) + torch.normal(x, 2.0) + random.random() + np.random.rand()
        x = x.float() * (torch.rand(len(x), 1) + 0.9).floor() + torch.randint(3, x.shape)
        return self.recurrent(self.attention(self.untracked(x)[:, None].repeat(1, 2, 1)))[0]

    model = Calls(forward)
    model.net, model.untracked = noisy_layers(), nn.BatchNorm1d(3, affine=False, track_running_stats=False)
    model.attention = nn.TransformerEncoderLayer(3, 1, 4, dropout=0.5, batch_first=True)
    model.recurrent = nn.RNN(3, 3, 2, dropout=0.5, batch_first=True)
    rows = rows_seen_by(model.net)
    with mode(), splitting(model):
        model(torch.randn(8, 3))
    assert rows == [4, 4]


def test_a_loop_that_draws_until_it_is_content_ends():
    model, x = Calls(draws_until_content), torch.randn(2, 3)
    with splitting(model):
        torch.testing.assert_close(model(x), x)


class Meter:
    def __init__(self):
        self.count = 0


def test_the_proof_leaves_no_trace(tmp_path):
    def forward(self, x, sizes):
        self.sizes["all"].append(len(x))
        sizes.append(len(x))
        self.meter.count += len(x)
        self.total.update(x)
        with self.path.open("a") as file:
            file.write("a line\n")
        noise = torch.rand((), generator=self.generator) + self.rng.random() + random.random() + np.random.rand()
        return self.net(x) + 0 * noise

    def traces(name):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model, x, sizes, calls = Calls(forward), torch.randn(8, 3, requires_grad=True), [], []
        model.net = nn.Sequential(nn.utils.spectral_norm(nn.Linear(3, 3)), noisy_layers())
        model.sizes, model.meter, model.total = defaultdict(list, all=[]), Meter(), torchmetrics.SumMetric()
        model.path, model.generator, model.rng = tmp_path / name, torch.Generator(), np.random.default_rng(0)
        rows = rows_seen_by(model.net[0])
        with nn.modules.module.register_module_forward_hook(lambda *_: calls.append(1)), splitting(model):
            model(x, sizes).sum().backward()
        draws = [torch.rand(1), torch.rand(1, generator=model.generator), model.rng.random(), random.random()]
        counts = [rows, sizes, model.sizes["all"], model.meter.count, len(calls), len(model.path.read_text())]
        gradients = [x.grad, *(parameter.grad for parameter in model.net.parameters())]
        return [model.state_dict(), model.total.compute(), np.random.rand(), draws, counts, gradients]

    with unproven():
        expected = traces("without")
    torch.testing.assert_close(traces("with"), expected)


def test_cached_parametrizations_keep_their_gradients():
    model, x = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))), torch.randn(8, 3)
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    with splitting(model), parametrize.cached():
        torch.testing.assert_close(torch.autograd.grad(model(x).sum(), list(model.parameters())), expected)


EFFECTS = {
    "attribute": lambda self, x, extras: setattr(self, "penalty", x.square().mean()),
    "plain tensor": lambda self, x, extras: self.penalty.add_(1),
    "list": lambda self, x, extras: self.features.append(x),
    "argument": lambda self, x, extras: extras.update(code=x),
    "buffer": lambda self, x, extras: self.average.lerp_(x.detach().mean(0), 0.1),
    "buffer's data": lambda self, x, extras: self.average.data.add_(x.detach().sum(0)),
    "weight's data": lambda self, x, extras: self.weight.data.mul_(0.5),
    "metric": lambda self, x, extras: self.total.update(x.detach().sum()),
}


@pytest.mark.parametrize("name", EFFECTS)
def test_a_side_effect_that_replicas_would_lose_is_one_devices(name):
    def effects(model):
        extras = {"x": x}
        output = model(x, extras), model(x, extras)
        return output, extras, model.penalty, model.features, model.state_dict(), model.total.sum_value

    model = around_a_layer(lambda self, x, extras: (EFFECTS[name](self, self.net(x), extras), x)[1])
    model.penalty, model.features, model.total = torch.zeros(()), [], torchmetrics.SumMetric()
    model.register_buffer("average", torch.zeros(3))
    x = torch.randn(7, 3)
    expected = effects(copy.deepcopy(model))
    with pytest.warns(LockstepWarning, match="'self' cannot be split"), splitting(model):
        torch.testing.assert_close(effects(model), expected)


def test_a_cache_that_only_the_first_call_fills_does_not_stop_the_split():
    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(3)
        return self.net(x + self.table)

    model = around_a_layer(forward)
    model.table, rows = None, rows_seen_by(model.net)
    with pytest.warns(LockstepWarning, match=r"A replica set 'self\.table'"), splitting(model):
        model(torch.randn(8, 3))
    assert rows == [4, 4]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_call_that_cannot_be_split_may_be_checkpointed(reentrant):
    model, x = around_a_layer(COMBINING["centring"]), torch.randn(7, 3, requires_grad=True)
    (expected,) = torch.autograd.grad(model(x).sin().sum(), x)
    with pytest.warns(LockstepWarning, match="cannot be split"), splitting(model):
        checkpoint(model, x, use_reentrant=reentrant).sin().sum().backward()
    torch.testing.assert_close(x.grad, expected)


def with_dual_numbers(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


def gradients_by_sample(model, x):
    def loss(weights, sample):
        return torch.func.functional_call(model, weights, sample).sum()

    return torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x.view(2, 4, 3))["0.bias"]


@pytest.mark.parametrize(
    "transform",
    [
        lambda model, x: torch.func.jvp(model, (x,), (torch.ones_like(x),))[1],
        lambda model, x: torch.func.grad(lambda x: model(x).sum())(x),
        lambda model, x: torch.func.vjp(model, x)[1](torch.ones(8, 2))[0],
        lambda model, x: torch.func.jacrev(model)(x),
        lambda model, x: torch.func.hessian(lambda x: model(x).sum())(x),
        lambda model, x: torch.func.vmap(model)(x.view(2, 4, 3)),
        gradients_by_sample,
        with_dual_numbers,
    ],
)
def test_a_call_inside_a_function_transform_runs_on_the_root(transform):
    def results():
        found = transform(model, x)
        return found, torch.autograd.grad(found.square().sum() + model(x).sum(), list(model.parameters()))

    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(8, 3)
    expected = results()
    with pytest.warns(LockstepWarning, match="ran whole on cpu: it is inside torch.func"), splitting(model):
        torch.testing.assert_close(results(), expected)


def test_a_file_that_was_opened_in_a_trial_works_after_it(tmp_path):
    with process_left_alone(torch.device("cpu")):
        log = (tmp_path / "log").open("a")
        print("in the trial", file=log)
    with log:
        print("after it", file=log)
    assert (tmp_path / "log").read_text() == "after it\n"
