"""Choosing the strategy, checkpoints, faults and teardown."""

import gc
import os
import signal
import threading
import weakref

import lightning as L
import lightning_fabric
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import lightning_lockstep
from lightning_lockstep.errors import ConfigurationError, LockstepError
from lightning_lockstep.fabric import LockstepStrategy
from tests.fabric.loops import Net, alone, launched, on_ranks, set_up, step, train
from tests.ranks import run_ranks, try_ranks
from tests.toys import TRANSPORTS, assert_all_equal, loader, notices, rank, weights


def test_the_name_works_in_both_namespaces():
    def work():
        results = []
        for kind in (lightning_fabric.Fabric, L.Fabric):
            fabric = kind(strategy="lockstep", accelerator="cpu", devices=2)
            results.append(fabric.launch(train, 2))
            assert lightning_fabric.is_wrapped(fabric.setup_dataloaders(loader())) == (kind is not L.Fabric)
        return results

    assert_all_equal([found for results in run_ranks(work) for found in results], alone(train, 4))


def test_the_wrong_class_is_told_the_right_one():
    with pytest.raises(ValueError, match=r"from lightning_lockstep\.lightning_fabric import LockstepStrategy"):
        lightning_fabric.Fabric(strategy=LockstepStrategy())
    with pytest.raises(ValueError, match=r"Fabric the class in lightning_lockstep\.fabric"):
        L.Fabric(strategy=lightning_lockstep.LockstepStrategy())


def test_bad_options_are_refused():
    with pytest.raises(ConfigurationError, match="did you mean `last_batch`"):
        LockstepStrategy(last_batches="pad")
    with pytest.raises(ConfigurationError, match="cannot be used with Fabric"):
        LockstepStrategy(shard_optimizer=True)
    with pytest.raises(ConfigurationError, match="has no option `gather_predictions`"):
        LockstepStrategy(gather_predictions=False)
    with pytest.raises(ConfigurationError, match=r"call `fabric\.launch\(train\)`"):
        L.Fabric(strategy="lockstep", accelerator="cpu", devices=2).launch()


def with_adam(fabric):
    net = Net()
    return fabric.setup(net, torch.optim.Adam(net.parameters(), lr=0.1))


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_checkpoint_resumes_on_the_ranks_and_in_one_process(transport, tmp_path):
    def epoch(fabric, batch_size, load=None, save=None):
        model, optimizer = with_adam(fabric)
        state = {"model": model, "optimizer": optimizer, "epochs": 0}
        if load:
            fabric.load(tmp_path / load, state)
        for ids in fabric.setup_dataloaders(loader(13, batch_size)):
            step(fabric, model, optimizer, ids)
        state["epochs"] += 1
        if save:
            fabric.save(tmp_path / save, state)
        return torch.cat([weights(model), torch.tensor([state["epochs"]])])

    def work():
        epoch(launched(transport=transport), 2, save="ranks.ckpt")
        return epoch(launched(transport=transport), 2, load="ranks.ckpt")

    alone(lambda *args: epoch(*args, save="alone.ckpt"), 6)
    expected = alone(lambda *args: epoch(*args, load="alone.ckpt"), 6)
    assert_all_equal(run_ranks(work, 3), expected)
    assert_all_equal([alone(lambda *args: epoch(*args, load="ranks.ckpt"), 6)], expected)


def raising(fabric, model):
    raise ValueError("a bad sample")


def skipping_backward(fabric, model):
    return None


def saving_alone(fabric, model):
    fabric.save("never.ckpt", {"model": model})


def dying(fabric, model):
    os.kill(os.getpid(), signal.SIGKILL)


def overflowing(fabric, model):
    return model(torch.tensor([float("nan")])).mean()


def drifting(fabric, model):
    model.head.bias.data += 1
    return model(torch.tensor([1])).mean()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (raising, "ValueError: a bad sample"),
        (skipping_backward, "The ranks parted ways"),
        (saving_alone, "fabric.save"),
        (dying, "Rank 1"),
        (overflowing, "on rank 1 (first in"),
        (drifting, "parameter 'head.bias' differs"),
    ],
)
def test_a_fault_on_one_rank_ends_all_with_its_cause(fault, message):
    def loop(fabric):
        model, optimizer = set_up(fabric)
        for index, ids in enumerate(fabric.setup_dataloaders(loader(23))):
            loss = fault(fabric, model) if (index, rank()) == (4, 1) else model(ids).mean()
            if loss is not None:
                optimizer.zero_grad()
                fabric.backward(loss)
                optimizer.step()

    first, second = try_ranks(lambda: L.Fabric(strategy="lockstep", accelerator="cpu", devices=2).launch(loop))
    assert first.exit_code and second.exit_code
    assert message in first.error


@pytest.mark.parametrize("when", ["before the step", "before the update", "after the step"])
def test_saving_in_a_ragged_batch_gets_no_notice(when, tmp_path):
    def loop(fabric, batch_size):
        model, optimizer = set_up(fabric)

        def reach(place):
            if place == when:
                fabric.save(tmp_path / "model.ckpt", {"model": model})

        with notices() as told:
            for ids in fabric.setup_dataloaders(loader(13, batch_size)):
                reach("before the step")
                optimizer.zero_grad()
                fabric.backward(model(ids).mean())
                reach("before the update")
                optimizer.step()
                reach("after the step")
        return told

    assert on_ranks(loop) == [[]] * 3


def test_the_survivor_can_save_the_last_whole_step(tmp_path):
    def loop(fabric, batch_size, steps=None):
        model, optimizer = with_adam(fabric)
        try:
            for index, ids in enumerate(fabric.setup_dataloaders(loader(steps or 23, batch_size))):
                if (index, fabric.global_rank) == (3, 1):
                    os.kill(os.getpid(), signal.SIGKILL)
                step(fabric, model, optimizer, ids)
        except LockstepError:
            fabric.save(tmp_path / "rescued.ckpt", {"model": model, "optimizer": optimizer})
        return weights(model)

    try_ranks(lambda: loop(launched(), 2))
    (net := Net()).load_state_dict(torch.load(tmp_path / "rescued.ckpt")["model"])
    assert_all_equal([weights(net)], alone(lambda *args: loop(*args, steps=12), 4))


def test_a_loader_with_a_sampler_refuses_a_state():
    class Stateful(DataLoader):
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    def loop(fabric, _):
        state = {"loader": fabric.setup_dataloaders(Stateful(range(5)))}
        fabric.save("loader.ckpt", state)
        with pytest.raises(ConfigurationError, match="cannot load a state"):
            fabric.load("loader.ckpt", state)

    on_ranks(loop, 2)


def test_a_model_that_the_script_has_dropped_is_let_go():
    def loop(fabric, _):
        models = []
        for _ in range(3):
            net = torch.nn.Linear(2, 1)  # Fabric itself keeps a LightningModule, as a callback
            model, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters()))
            step(fabric, model, optimizer, torch.ones(2))
            models.append(weakref.ref(model.module))
        gc.collect()
        return [each() is not None for each in models], fabric.strategy.unused_parameter_names

    assert on_ranks(loop, 2) == [([False, False, True], [])] * 2


def test_closing_leaves_plain_objects():
    def loop(fabric, batch_size):
        model, optimizer = with_adam(fabric)
        batches = fabric.setup_dataloaders(loader(13, batch_size))
        for ids in batches:
            step(fabric, model, optimizer, ids)
        if fabric.world_size > 1:
            fabric.strategy.close()
            assert not dist.is_initialized()
            assert not [thread for thread in threading.enumerate() if "lockstep" in thread.name]
            assert not any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())
            for use in (optimizer.step, fabric.barrier, lambda: list(batches), lambda: fabric.all_reduce(1)):
                with pytest.raises(LockstepError, match="gone"):
                    use()
        optimizer.optimizer.step()  # with the whole state, of which each rank held a part
        return weights(model)

    assert_all_equal(on_ranks(loop), alone(loop, 6))
