"""DataParallelStrategy through a Trainer."""

import pickle
import threading

import pytest
import torch
import torchmetrics
from torch import nn

from lightning_lockstep import DataParallelStrategy, LockstepError, LockstepWarning
from tests.data_parallel.helpers import Contrastive, fitted, loader, trainer

pytestmark = pytest.mark.filterwarnings("error::lightning_lockstep.LockstepWarning")
STRATEGIES = ["lockstep_dp", "lockstep_dp_output"]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("devices", [2, 3, 4, 5])
def test_weights_equal_one_devices(strategy, devices):
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
    torch.testing.assert_close(fitted(Contrastive(), strategy, devices, **options), fitted(Contrastive(), **options))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("entry", ["validate", "test", "predict"])
def test_evaluation_equals_one_devices(strategy, entry):
    found, expected = (getattr(run, entry)(Contrastive(), loader()) for run in (trainer(strategy, 3), trainer()))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_manual_optimization_with_two_optimizers(strategy):
    class Manual(Contrastive):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                self.toggle_optimizer(optimizer)
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch))
                optimizer.step()
                self.untoggle_optimizer(optimizer)

        def configure_optimizers(self):
            return [torch.optim.SGD(self.encoder[index].parameters(), lr=0.05) for index in (0, 2)]

    torch.testing.assert_close(fitted(Manual(), strategy, 3), fitted(Manual()))


def test_logging_inside_forward_and_the_transfer_hook_see_the_whole_batch():
    class Logging(Contrastive):
        def __init__(self):
            super().__init__()
            self.largest = torchmetrics.MaxMetric()
            self.moved = []

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            self.moved.append(len(batch[0]))
            return batch

        def forward(self, x):
            self.largest.update(x)
            self.log("largest", self.largest)
            self.log_dict({"mean": x.mean(), "rows": 1.0}, sync_dist=True, batch_size=len(x))
            return super().forward(x)

    model = Logging()
    with pytest.warns(LockstepWarning, match="gave a scalar"):
        found = trainer("lockstep_dp", 3).test(model, loader())
    torch.testing.assert_close(found, trainer().test(Logging(), loader()))
    assert model.moved == [7, 7, 7, 2]


def test_mixed_precision_and_a_checkpoint_that_one_device_resumes(tmp_path):
    first = trainer("lockstep_dp_output", 3, max_epochs=1)
    first.fit(Contrastive(), loader())
    first.save_checkpoint(tmp_path / "half.ckpt")
    resumed, whole = Contrastive(), Contrastive()
    trainer().fit(resumed, loader(), ckpt_path=tmp_path / "half.ckpt")
    trainer().fit(whole, loader())
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())

    dtypes = set()
    whole.encoder[2].register_forward_hook(lambda module, args, output: dtypes.add(output.dtype))
    trainer("lockstep_dp", 2, precision="bf16-mixed").fit(whole, loader())
    assert dtypes == {torch.bfloat16}


def test_a_step_that_splits_nothing_says_why():
    class Functional(Contrastive):
        def loss(self, batch):
            return nn.functional.linear(batch[0], self.encoder[0].weight).square().mean()

    with pytest.warns(LockstepWarning, match="Nothing was split in training_step.*neither") as caught:
        trainer("lockstep_dp", 2).fit(Functional(), loader())
    assert sum(warning.category is LockstepWarning for warning in caught) == 1
    with pytest.warns(LockstepWarning, match=r"none of parallelize=\['unused'\]"):
        trainer(DataParallelStrategy(parallelize=["unused"]), 2).fit(Contrastive(), loader())


@pytest.mark.parametrize(
    ("strategy", "options", "message"),
    [
        ({"output_device": -1}, {"devices": 1}, "at least 2 devices.*has 1"),
        ({"output_device": 3}, {"devices": 3}, "3 is out of range for 3 devices"),
        ({"output_device": -4}, {"devices": 3}, "from -3 to 2"),
        ({"output_device": "cuda:1"}, {}, "not a position"),
        ({"parallelize": ["decoder"]}, {}, "'decoder'.*'encoder'"),
        ({"parallelize": "encoder"}, {}, "not a list of names"),
        ({"parallelize": []}, {}, "would split nothing"),
        ({"batch_dim": -1}, {}, "not a dimension"),
        ({"batch_dim": {"x": 0}, "unbatched": ["x"]}, {}, "in both"),
        ({}, {"num_nodes": 2}, "num_nodes=2"),
    ],
)
def test_bad_settings_are_refused(strategy, options, message):
    with pytest.raises(LockstepError, match=message):
        trainer(DataParallelStrategy(**strategy), **{"devices": 2, **options}).fit(Contrastive(), loader())


def test_a_compiled_lightning_module_is_refused():
    with pytest.raises(RuntimeError, match="compiled"):
        trainer("lockstep_dp", 2).fit(torch.compile(Contrastive(), backend="eager"), loader())


def test_nothing_is_left_behind_after_success_or_failure():
    model, run = Contrastive(), trainer("lockstep_dp", 2)
    run.fit(model, loader())
    with pytest.raises(RuntimeError, match="same dtype"):
        run.predict(model.double(), loader())
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("lockstep-replica")]
    assert not [module for module in model.modules() if "forward" in vars(module)]
    assert isinstance(pickle.loads(pickle.dumps(run.strategy)), DataParallelStrategy)


def test_busy_seconds_has_an_entry_for_every_device_that_worked():
    strategy = DataParallelStrategy(output_device=1, measure_busy=True)
    trainer(strategy, 4).fit(Contrastive(), loader(8, 4))
    assert [seconds > 0 for seconds in strategy.busy_seconds] == [True, True, True, False]
    strategy.reset_busy()
    assert strategy.busy_seconds == [0.0] * 4
    with pytest.raises(LockstepError, match="measure_busy=True"):
        _ = DataParallelStrategy().busy_seconds
