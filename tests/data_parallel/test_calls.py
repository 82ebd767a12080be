"""What a replica sees while it runs, and what is left afterwards."""

import copy
import threading
import traceback
import warnings

import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_lockstep import LockstepError, LockstepWarning
from tests.data_parallel.helpers import Calls, assert_as_one_device, splitting, unproven

pytestmark = pytest.mark.filterwarnings("error::lightning_lockstep.LockstepWarning")


def test_replicas_run_at_once_and_divide_the_cores():
    together, before = threading.Barrier(3, timeout=20), torch.get_num_threads()
    model = Calls(lambda _, x: (together.wait(), x * torch.get_num_threads())[1])
    torch.set_num_threads(7)
    try:
        with unproven(), splitting(model, 3):
            assert model(torch.ones(6)).tolist() == [3, 3, 2, 2, 2, 2]
        assert torch.get_num_threads() == 7
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, torch.enable_grad, lambda: torch.autocast("cpu", torch.float16)]
)
def test_the_callers_modes_reach_the_threads(mode):
    model = Calls(
        lambda self, x: (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), (x @ self.weight[:, None]).dtype)
    )
    with mode():
        expected = model(torch.ones(4, 3))
        with splitting(model):
            assert model(torch.ones(4, 3)) == expected


@pytest.mark.parametrize("draw", [nn.functional.dropout, torch.rand_like, lambda x: torch.randn(x.shape)])
def test_random_numbers_differ_by_replica_and_call_and_repeat_from_a_seed(draw):
    model = Calls(lambda _, x: torch.cat([draw(x) for _ in range(20)], 1))

    def run(seed):
        torch.manual_seed(seed)
        with splitting(model, 3):
            return torch.cat([model(torch.ones(6, 50)), model(torch.ones(6, 50))])

    first = run(0)
    assert len(first.unique(dim=0)) == 12
    assert torch.equal(first, run(0))
    assert not torch.equal(first, run(1))


def test_a_model_without_randomness_leaves_the_generator_alone():
    model, x = nn.TransformerEncoderLayer(4, 2, 8, dropout=0), torch.ones(3, 4, 4)
    before = torch.get_rng_state()
    with splitting(model):
        model(x)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_activation_checkpointing_repeats_each_replicas_dropout(reentrant, inside):
    def work(self, x):
        return nn.functional.dropout(x * self.weight[0]).square()

    model = Calls((lambda self, x: checkpoint(work, self, x, use_reentrant=reentrant)) if inside else work)
    x = torch.ones(4, 50, requires_grad=True)
    with splitting(model):
        output = model(x) if inside else checkpoint(lambda x: model(x).abs(), x, use_reentrant=reentrant)
        output.sum().backward()
    torch.testing.assert_close(x.grad, 2 * output)


def test_a_checkpointed_transformer_layer():
    model = Calls(lambda self, x: checkpoint(self.layer, x, use_reentrant=False))
    model.layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True).double()
    assert_as_one_device(model, torch.randn(7, 5, 4).double())


def test_gradients_of_gradients():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), torch.randn(7, 3, requires_grad=True)

    def penalty():
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model[0].weight)

    expected = penalty()
    with splitting(model, 3):
        torch.testing.assert_close(penalty(), expected)


def test_an_attribute_that_a_chosen_module_loses_is_named_once():
    model = nn.Sequential(Calls(lambda self, x: setattr(self, "last_input", x) or x))
    with warnings.catch_warnings(record=True) as caught, splitting(model, parallelize=["self"]):
        warnings.simplefilter("always")
        model(model(torch.ones(4)))
    assert ["0.last_input" in str(warning.message) for warning in caught] == [True]
    assert not hasattr(model[0], "last_input")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda self, x: self.calls.add_(1), r"changed 'self\.calls' in place"),
        (lambda self, x: self.weight.detach().mul_(0.5), r"changed 'self\.weight' in place"),
        (lambda self, x: x.unsqueeze_(1), "changed the argument '0' of 'self' in place"),
        (lambda self, x: self.features.append({"x": x}), r"put tensors in 'self\.features'"),
        (lambda self, x: self.latest.update(x=x), r"put tensors in 'self\.latest'"),
    ],
)
def test_a_change_in_place_that_one_device_would_make_differently_is_named(change, message):
    model = Calls(lambda self, x: (change(self, x), x)[1])
    model.calls, model.features, model.latest = torch.zeros(()), [], {}
    with pytest.warns(LockstepWarning, match=message) as caught, splitting(model, 3, parallelize=["self"]):
        model(model(torch.ones(7)))
    assert len(caught) == 1


def test_the_step_sees_what_replicas_did_to_its_tensor_in_place():
    block = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 3))
    model = Calls(lambda self, x: (hidden := self.first(x), self.block(hidden) + hidden)[1])
    model.first, model.block, x = nn.Linear(3, 3), block, torch.randn(7, 3)
    assert_as_one_device(model, x, options={"parallelize": ["first", "block"]})
    with torch.inference_mode():
        expected = model(x)
        with splitting(model, 3, parallelize=["block"]):
            torch.testing.assert_close(model(x), expected)


def test_bags_with_offsets_run_whole():
    model, words, offsets = nn.EmbeddingBag(10, 2), torch.arange(8), torch.tensor([0, 0, 0, 6])
    expected = model(words, offsets)
    with pytest.warns(LockstepWarning, match="offsets point into"), splitting(model, batch=offsets):
        torch.testing.assert_close(model(words, offsets), expected)


def test_a_chosen_module_keeps_the_first_replicas_buffers():
    x = torch.randn(7, 3)
    counter = Calls(lambda self, x: (self.seen.add_(len(x)), x)[1])
    counter.register_buffer("seen", torch.zeros(()))
    with pytest.warns(LockstepWarning, match=r"buffer 'self\.seen'"), splitting(counter, parallelize=["self"]):
        counter(x)
    assert counter.seen == 4


class Sizes(torchmetrics.Metric):
    full_state_update = False

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.add_state("sizes", [], "cat")

    def update(self, x):
        self.sizes.append(torch.tensor([len(x)]))

    def compute(self):
        return torch.cat(self.sizes)


def test_a_metric_gets_the_whole_batch_from_the_step_and_from_a_replica():
    model = Calls(lambda self, x: (self.metric.update(x), self.metric(x), self.several.update(x), x)[-1])
    model.metric, model.several = Sizes(), torchmetrics.MetricCollection([Sizes()])
    with splitting(model, 3):
        model.metric(model(torch.ones(7)))
    assert model.metric.compute().tolist() == [7, 7, 7]
    assert model.several.compute()["Sizes"].item() == 7


def test_an_error_names_its_replica_and_keeps_type_and_traceback():
    def fail_on_the_second(self, x):
        if x[0] == 2:
            raise ValueError("bad sample")
        self.metric.update(x)  # the others wait here, and must be let go

    model = Calls(fail_on_the_second)
    model.metric = Sizes()
    raises = pytest.raises(ValueError, match="replica 1 of 'self' on cpu: bad sample")
    with raises as caught, unproven(), splitting(model, 3):
        model(torch.arange(6))
    assert "fail_on_the_second" in "".join(traceback.format_tb(caught.tb))
    assert "forward" not in vars(model)


def test_an_error_in_a_metric_releases_the_replicas():
    model = Calls(lambda self, x: self.metric.update(x, "one too many"))
    model.metric = Sizes()
    with pytest.raises(TypeError, match="positional"), splitting(model):
        model(torch.ones(4))


def test_stop_iteration_does_not_pass_for_the_end_of_the_data():
    model = Calls(lambda _, x: next(iter(())))
    with pytest.raises(LockstepError, match="StopIteration was raised in replica 0"), unproven(), splitting(model):
        model(torch.ones(4))


def test_the_outermost_call_wins_and_parallelize_overrides():
    rows = []
    inner = Calls(lambda _, x: rows.append(("inner", len(x))) or x)
    model = Calls(lambda self, x: rows.append(("outer", len(x))) or self.blocks[0](x))
    model.blocks = nn.ModuleList([inner])
    with unproven(), splitting(model):
        model.forward(torch.ones(4))
    assert sorted(rows) == [("inner", 2)] * 2 + [("outer", 2)] * 2
    rows.clear()
    with unproven(), splitting(model, parallelize=["blocks"]):
        model(torch.ones(4))
    assert rows == [("outer", 4), ("inner", 2), ("inner", 2)]


def test_a_copy_made_during_a_step_is_an_ordinary_module():
    model = nn.Linear(2, 1, bias=False)
    with splitting(model):
        twin = copy.deepcopy(model)
        model(torch.ones(2, 2))
    nn.init.ones_(twin.weight)
    assert twin(torch.ones(2)).item() == 2


def test_lazy_parameters_are_made_by_one_whole_call():
    model = nn.Sequential(nn.LazyLinear(2))
    with pytest.warns(LockstepWarning, match="lazy"), splitting(model):
        torch.testing.assert_close(model(torch.ones(4, 3)), model(torch.ones(4, 3)))


def test_compiled_modules_are_refused_unless_left_out():
    in_place = nn.Linear(3, 3)
    in_place.compile(backend="eager")
    for compiled in (torch.compile(nn.Linear(3, 3), backend="eager"), in_place):
        model, x = nn.Sequential(nn.Linear(3, 3), compiled), torch.ones(4, 3)
        with pytest.raises(LockstepError, match="'1': it is compiled"), splitting(model):
            model(x)
        expected = model(x)
        with splitting(model, parallelize=["0"]):
            torch.testing.assert_close(model(x), expected)
