"""A rank's device holds no more than under `ddp` with `gradient_as_bucket_view=True`."""

import gc
import time
from functools import partial

import lightning as L
import pytest
import torch

from tests.gpu.models import Deep
from tests.toys import loader

pytestmark = pytest.mark.timeout(360)  # one job runs many fits

# For the few numbers of a step's record.
SCALARS_BYTES = 16 << 10


class Stopwatch(L.Callback):
    def __init__(self, hardware, first):
        self.hardware, self.first = hardware, first

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == self.first:
            self.hardware.synchronize()
            self.started = time.perf_counter()

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if trainer.is_last_batch:
            self.hardware.synchronize()
            self.step_s = (time.perf_counter() - self.started) / (index + 1 - self.first)


def measure(hardware, make_trainer, optimizer, callbacks=(), **how):
    """A fit's seconds a step, and its peak in bytes from start to end."""
    width, steps, batch_size = (256, 4, 2) if hardware.is_simulated else (4096, 9 if hardware.cards == 1 else 30, 64)
    gc.collect()
    hardware.reset_peak()
    trainer = make_trainer(callbacks=[watch := Stopwatch(hardware, steps // 3), *callbacks])
    trainer.fit(Deep(width, optimizer), loader(steps * batch_size * hardware.size, batch_size), **how)
    return watch.step_s, hardware.peak_bytes()


@pytest.fixture(scope="module")
def figures(hardware, tmp_path_factory):
    path = tmp_path_factory.mktemp("memory") / "sharded.ckpt"
    buckets = {"bucket_cap_mb": 0.25} if hardware.is_simulated else {}  # in proportion to the model

    class Saver(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            if index == 1:
                trainer.save_checkpoint(path)

    class BeforeTheEnd(L.Callback):
        def on_train_end(self, trainer, module):
            found["sharded, before the end"] = (None, hardware.peak_bytes())

    def sharded(**options):
        return hardware.trainer({"shard_optimizer": True, **buckets}, **options)

    def work():
        for optimizer in (torch.optim.SGD, torch.optim.Adam):
            for name, make_trainer in (("lockstep", hardware.trainer), ("ddp", hardware.ddp_trainer)):
                found[f"{name}, {optimizer.__name__}"] = measure(hardware, partial(make_trainer, buckets), optimizer)
        found["sharded, Adam"] = measure(hardware, sharded, torch.optim.Adam, [BeforeTheEnd()])
        found["sharded, saving"] = (None, measure(hardware, sharded, torch.optim.Adam, [Saver()])[1])
        resumed = sharded(max_epochs=2)
        gc.collect()
        hardware.reset_peak()
        width = 256 if hardware.is_simulated else 4096
        resumed.fit(model := Deep(width, torch.optim.Adam), loader(8 * hardware.size), ckpt_path=path)
        found["sharded, resuming"] = (None, hardware.peak_bytes())
        return found, sum(parameter.nbytes for parameter in model.parameters())

    found = {}
    return hardware.run(work, timeout_s=340)


@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
def test_no_more_than_ddp(figures, optimizer, record_property):
    for name in ("ddp", "lockstep", "sharded"):
        if (key := f"{name}, {optimizer}") in figures[0][0]:
            record_property("fit", (key, *figures[0][0][key]))
    for found, _ in figures:
        assert found[f"lockstep, {optimizer}"][1] <= found[f"ddp, {optimizer}"][1] + SCALARS_BYTES


@pytest.mark.parametrize("when", ["Adam", "saving", "resuming"])
def test_a_sharded_state_is_never_whole_on_the_device(hardware, figures, when):
    for found, weights_bytes in figures:
        steps_bytes = found["sharded, before the end"][1]
        assert steps_bytes < found["lockstep, Adam"][1] - weights_bytes * (1 - 1 / hardware.size)
        assert found[f"sharded, {when}"][1] < steps_bytes + weights_bytes / 4


def test_gradients_exist_once(hardware, figures):
    libraries_bytes = 0 if hardware.is_simulated else 128 << 20  # cuBLAS takes its workspace from torch's allocator
    for found, weights_bytes in figures:
        assert found["lockstep, SGD"][1] < 2.25 * weights_bytes + libraries_bytes
