import sys

import pytest
import torch
from lightning.pytorch.accelerators import MPSAccelerator

from lightning_lockstep import devices
from lightning_lockstep.errors import ConfigurationError
from tests.ranks import run_ranks
from tests.toys import Toy, assert_all_equal, fitted, loader, notices, plain, trainer

CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize(("backend", "defers"), [("nccl", True), ("cpu:gloo,cuda:nccl", True), ("gloo", False)])
def test_whether_collectives_are_deferred_depends_on_the_devices_own_backend(backend, defers):
    assert devices.defers_collectives(backend, CUDA) is defers
    assert not devices.defers_collectives(backend, torch.device("cpu"))


@pytest.mark.parametrize("accelerator", ["mps", "auto"])
def test_mps_is_refused_with_the_way_out(monkeypatch, accelerator):
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr("lightning.fabric.accelerators.mps.MPSAccelerator.is_available", staticmethod(lambda: True))
    with pytest.raises(ConfigurationError, match=r"MPS.*accelerator='cpu'"):
        trainer("lockstep", accelerator=accelerator, devices=1)


def test_macos_gets_no_warning_about_shared_memory():
    def work():
        sys.platform = "darwin"
        with notices() as said:
            return fitted(Toy(), loader(8)), said

    by_rank = run_ranks(work)
    assert [said for _, said in by_rank] == [[], []]
    assert_all_equal([weights for weights, _ in by_rank], plain(Toy(), [range(4), range(4, 8)]))
