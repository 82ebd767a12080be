"""The features that meet a GPU in code of their own, each in one short job."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Subset

from lightning_lockstep import LockstepStrategy, verify
from tests.fabric.loops import alone, train
from tests.gpu.conftest import only_cuda
from tests.gpu.models import Logged, state_of
from tests.launch.jobs import run_python
from tests.sequences import BALANCED, Sequences
from tests.toys import assert_all_equal, loader, plain, weights


def one_process(hardware, count):
    return plain(Logged(), torch.arange(count).split(2 * hardware.size))


@only_cuda
@pytest.mark.parametrize("what", ["a layer", "the module"])
def test_compiled_code(hardware, what):
    count = 6 * hardware.size + 1

    def work():
        model = Logged()
        if what == "a layer":
            model.body.compile()
        hardware.trainer().fit(torch.compile(model) if what == "the module" else model, loader(count))
        return state_of(model)

    assert_all_equal(hardware.run(work), one_process(hardware, count), 1e-9)


@only_cuda
def test_batches_stay_pinned(hardware):
    count = 6 * hardware.size + 1

    class Model(Logged):
        def on_before_batch_transfer(self, ids, _):
            self.seen.append(ids.is_pinned())
            return ids

    def work():
        for workers in (0, 2):
            hardware.trainer().fit(model := Model(), loader(count, pin_memory=True, num_workers=workers))
            assert model.seen == [True] * 4
        return state_of(model)

    assert_all_equal(hardware.run(work), one_process(hardware, count), 1e-9)


SCRIPT = """
import torch
from tests.gpu.hardware import Hardware
from tests.gpu.models import Logged, state_of
from tests.toys import loader, rank

hardware = {hardware}
hardware.prepare_process()
hardware.trainer().fit(model := Logged(), loader(11))
torch.save(state_of(model), f"{{rank()}}.pt")
"""


@pytest.mark.interpreters
def test_a_script_starts_its_own_ranks(hardware, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT.format(hardware=hardware))
    code, output = run_python(tmp_path, "train.py")
    assert code == 0, output
    assert_all_equal([torch.load(tmp_path / f"{rank}.pt") for rank in range(hardware.size)], one_process(hardware, 11))


def test_fabric(hardware):
    class Net(Logged):
        def forward(self, ids):
            return self.errors(ids)

    def loop(fabric, batch_size):
        return train(fabric, batch_size, net=Net()).cpu()

    assert_all_equal(hardware.run(lambda: loop(hardware.fabric(), 2)), alone(loop, 2 * hardware.size))


def test_verify_compares_without_tf32(hardware):
    class Model(Logged):
        def setup(self, stage):
            torch.set_float32_matmul_precision("high")

    def work():
        # A card that the ranks share needs gloo here, since `verify` gives all its processes one environment.
        backend = "gloo" if hardware.cards < hardware.size else None
        strategy = LockstepStrategy(parallel_devices=hardware.devices, process_group_backend=backend)
        model = Model().float()
        model.place = hardware.place()  # The module is unpickled first, and so brings the simulator.
        return verify(model, loader(11), strategy=strategy, **hardware.place())

    (verdict,) = replace(hardware, size=1).run(work)
    assert verdict.ok and verdict.max_difference < 1e-6, verdict


def test_a_split_whose_indices_are_on_the_device(hardware):
    def work():
        found, indices = [], torch.arange(11, device=hardware.device)
        for data, strategy in (
            (DataLoader(Subset(Sequences(24), list(indices)), 2), {}),
            (DataLoader(Subset(Sequences(24), indices), 2), BALANCED),
            (DataLoader(Sequences(24), 2, sampler=indices), BALANCED),
        ):
            hardware.trainer(strategy).fit(model := Logged(), data)
            found.append(weights(model).cpu())
        return torch.stack(found)

    assert_all_equal(hardware.run(work), one_process(hardware, 11).expand(3, -1))


def test_a_collective_in_backward_has_its_shapes_checked(hardware):
    class Model(Logged):
        def hidden(self, ids):
            (hidden := super().hidden(ids)).register_hook(lambda gradient: dist.all_reduce(gradient.clone()))
            return hidden

    outcomes = hardware.attempt(lambda: hardware.trainer().fit(Model(), loader(4 * hardware.size - 1)), timeout_s=60)
    assert all("allreduce with shapes that differ" in str(outcome.error) for outcome in outcomes), outcomes
