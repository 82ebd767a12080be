"""Where the ranks' shared memory comes from."""

import shutil
import sys

import lightning as L
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_lockstep import LockstepStrategy
from lightning_lockstep.comm.segments import SharedMemoryError, share_memory
from tests.chaos import segments
from tests.launch.jobs import trainer
from tests.ranks import run_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has our shared memory")


class NineMegabytes(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1500, 1500)

    def training_step(self, batch, index):
        return self.layer(batch[:, :1500]).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def on_train_end(self):
        self.used_bytes = shutil.disk_usage(segments.FOLDER).used


def test_a_containers_small_shared_memory_folder_is_left_to_the_loaders_workers():
    def work():
        if not segments.isolate("64m"):
            return None
        assert shutil.disk_usage(segments.FOLDER).total == 64 << 20
        batches_of_16_mb = DataLoader(torch.ones(12, 2 << 20), batch_size=2, num_workers=1)
        fitted = trainer(strategy=LockstepStrategy(transport="shared_memory"), max_epochs=1)
        fitted.fit(model := NineMegabytes(), batches_of_16_mb)
        return fitted.global_step, model.used_bytes

    results = run_ranks(work)  # Each rank has a folder of its own, and rank 0 makes all of the segments.
    if None in results:
        pytest.skip("needs the privilege to mount")
    for steps, used_bytes in results:
        assert steps == 3 and used_bytes < 17 << 20  # Only the last batch is still there.


def test_more_than_the_free_memory_is_refused_before_it_is_reserved(monkeypatch):
    scarce = psutil.virtual_memory()._replace(available=1 << 20)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: scarce)
    with pytest.raises(SharedMemoryError, match=r"2\.0 MiB.*too little memory"):
        share_memory(lambda name, record: [record], 0, [0], 2 << 20)
